"""The kinds of statistic. A statistic's base class says when it is computed, and from what."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from gradsift.records import Flags, Floats, Integers, RunData, Series
from gradsift.statistics.combining import Combination, ParameterGroups
from gradsift.statistics.inputs import GradientPair, Norms, Update
from gradsift.statistics.labels import Labels

#: Each group's indices in `Model.parameters`.
Groups = Sequence[Sequence[int]]


class Measurement(NamedTuple):
    """A statistic's value for each of the parameters that its formula was given."""

    values: Floats
    #: False where the statistic has no meaning, as a zero vector's cosine has none.
    defined: Flags | bool = True


class Statistic(ABC):
    """A quantity that a profile has for each parameter and step."""

    #: Its column in the `gradients` table, and its key in the database.
    name: ClassVar[str]
    labels: ClassVar[Labels]

    @classmethod
    @abstractmethod
    def by_group(cls, data: RunData, groups: Groups) -> Series:
        """Its values in a run, with a column for each group of parameters."""


class MeasuredStatistic(Statistic):
    """A statistic that the profiler computes during training, and stores.

    Each run makes its own instance, which may keep state from step to step. State that is kept
    for each parameter needs a `restart`.
    """

    combine: ClassVar[Combination]

    def __init__(self, parameter_count: int) -> None:
        self.parameter_count = parameter_count

    def restart(self, parameter_count: int, parameters: Integers) -> None:
        """The model has changed: it may have more parameters, and these are now other tensors."""
        self.parameter_count = parameter_count

    def track(self, norms: Norms) -> None:
        """Called at every step before `measure`, for state that must not miss a step."""

    @classmethod
    def by_group(cls, data: RunData, groups: Groups) -> Series:
        series = data.series[cls.name]
        if not len(series.steps) or not groups:
            return Series.empty(len(groups))
        grouped = ParameterGroups(data, series, groups)
        with np.errstate(all="ignore"):
            combined = cls.combine(series.values, grouped)
        measured = grouped.measured()
        return Series(series.steps, np.where(measured, combined, np.nan), measured)


class NormStatistic(MeasuredStatistic):
    """A statistic of the gradient norms alone. It is cheap, so every step has it."""

    @abstractmethod
    def measure(self, norms: Norms) -> Measurement: ...


class UpdateStatistic(MeasuredStatistic):
    """A statistic of the elements of one step's gradient and weights.

    The profile's `detail` decides at which steps it is computed, and whether from a sample.
    """

    @abstractmethod
    def measure(self, update: Update) -> Measurement: ...


class PairStatistic(MeasuredStatistic):
    """A statistic that compares a step's gradient with that of the step before.

    It is computed at the same steps as an `UpdateStatistic`, except at the first.
    """

    @abstractmethod
    def measure(self, pair: GradientPair) -> Measurement: ...


class DerivedStatistic(Statistic):
    """A statistic that `by_group` works out from stored ones. It has no column of its own."""
