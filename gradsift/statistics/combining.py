"""The ways in which the values of a layer's parameters combine into one value for the layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gradsift.records import Flags, Floats, RunData, Series

# So few that the copies made on the way stay in the processor's cache.
_CELLS_AT_ONCE = 32_000


class ParameterGroups:
    """Adds up arrays of steps by parameters over groups of parameters, such as layers.

    It leaves out the parameters at the steps at which `series` was not measured.
    """

    def __init__(self, data: RunData, series: Series, groups: Sequence[Sequence[int]]) -> None:
        self.data = data
        self.steps = series.steps
        self._measured = series.measured
        self._is_complete = series.measured.all()
        self._order = [column for group in groups for column in group]
        self._starts = np.cumsum([0, *map(len, groups[:-1])])

    def measured(self) -> Flags:
        """Whether any parameter of each group was measured."""
        if self._is_complete:
            return np.ones((len(self.steps), len(self._starts)), bool)
        flags = self._measured.take(self._order, axis=1)
        return np.logical_or.reduceat(flags, self._starts, axis=1)

    def sum(self, values: Floats) -> Floats:
        values = np.broadcast_to(values, self._measured.shape)
        sums = np.empty((len(values), len(self._starts)))
        height = max(1, _CELLS_AT_ONCE // values.shape[1])
        for start in range(0, len(values), height):
            rows = slice(start, start + height)
            part = values[rows]
            if not self._is_complete:
                part = np.where(self._measured[rows], part, 0.0)
            np.add.reduceat(part.take(self._order, axis=1), self._starts, axis=1, out=sums[rows])
        return sums

    def mean(self, values: Floats, weights: Floats) -> Floats:
        return self.sum(values * weights) / self.sum(weights)


class Combination(Protocol):
    """Turns a statistic's values by parameter into its values by group."""

    def __call__(self, values: Floats, groups: ParameterGroups) -> Floats: ...


class Sum:
    """For amounts that add up."""

    def __call__(self, values: Floats, groups: ParameterGroups) -> Floats:
        return groups.sum(values)


class L2Norm:
    """For norms: the result is the norm of all the parameters as one vector."""

    def __call__(self, values: Floats, groups: ParameterGroups) -> Floats:
        return np.sqrt(groups.sum(values**2))


class MeanOverElements:
    """For shares and means of elements: each parameter counts by its size."""

    def __call__(self, values: Floats, groups: ParameterGroups) -> Floats:
        sizes = np.array([parameter.size for parameter in groups.data.model.parameters], float)
        return groups.mean(values, sizes)


@dataclass(frozen=True)
class MeanWeightedBy:
    """For qualities of a vector: each parameter counts by the square of the norm that is named."""

    norm: str

    def __call__(self, values: Floats, groups: ParameterGroups) -> Floats:
        return groups.mean(values, groups.data.series[self.norm].at(groups.steps).values ** 2)


@dataclass(frozen=True)
class RatioTo:
    """For one norm divided by the norm that is named: the result is that ratio for the layer."""

    norm: str

    def __call__(self, values: Floats, groups: ParameterGroups) -> Floats:
        return np.sqrt(MeanWeightedBy(self.norm)(values**2, groups))
