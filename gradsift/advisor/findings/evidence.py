"""A run's statistics by layer, and the two ways in which a condition can be said to last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import final

import numpy as np

from gradsift.advisor.analysis.layers import by_layer, telling_steps, typical
from gradsift.records import Finding, Flags, Floats, Parameter, RunData, Series, Severity

#: A zero-initialised branch or a warm-up takes a few steps to get going.
FEWEST_STEPS = 10


@final
@dataclass(frozen=True)
class Hits:
    """The layers that meet a condition."""

    layers: tuple[str, ...]
    first_step: int
    #: A telling value for each of them.
    values: tuple[float, ...]

    def finding(self, kind: str, severity: Severity, evidence: str, advice: str) -> Finding:
        return Finding(kind, severity, self.layers, evidence, advice, self.first_step)


class Evidence:
    def __init__(self, data: RunData) -> None:
        self.data = data
        self.first_step = data.steps[0].step
        self._columns = data.model.columns_by_layer()
        self.layers = list(self._columns)
        self._series: dict[str, Series] = {}
        #: For each parameter, whether an optimizer ever saw a gradient for it.
        self.reached: Flags = np.asarray(data.series["grad_norm"].measured.any(axis=0))

    def series(self, statistic: str) -> Series:
        if statistic not in self._series:
            self._series[statistic] = by_layer(self.data, statistic)
        return self._series[statistic]

    def trained(self, layer: str) -> list[Parameter]:
        return [self.data.model.parameters[n] for n in self._columns[layer] if self.reached[n]]

    def where(self, test: Callable[[list[Parameter]], bool]) -> Flags:
        """For each layer, whether its trained parameters pass a test."""
        return np.array([test(self.trained(layer)) for layer in self.layers])

    def hits(self, series: Series, flags: Flags, names: Sequence[str] | None = None) -> Hits | None:
        """The columns with any flag set, each with its first flagged value."""
        columns = np.flatnonzero(flags.any(axis=0)).tolist()
        if not columns:
            return None
        rows = flags.argmax(axis=0)[columns]
        return Hits(
            layers=tuple((names or self.layers)[column] for column in columns),
            first_step=int(series.steps[rows.min()]),
            values=tuple(series.values[rows, columns].tolist()),
        )

    def usually(
        self, series: Series, test: Callable[[Floats], Flags], names: Sequence[str] | None = None
    ) -> Hits | None:
        """The columns whose median over the telling steps passes a test."""
        if len(self.data.steps) < FEWEST_STEPS:
            return None
        medians = np.array(typical(series.values[telling_steps(self.data, series)]), dtype=float)
        flags = test(series.values) & test(medians)
        found = self.hits(series, flags, names)
        return found and Hits(found.layers, found.first_step, tuple(medians[flags.any(axis=0)]))

    def to_the_end(self, series: Series, flags: Flags) -> Hits | None:
        """The layers that are flagged at every step from some step on, and for long enough."""
        unbroken = np.logical_and.accumulate((flags | ~series.measured)[::-1])[::-1] & flags
        return self.hits(series, unbroken & (unbroken.sum(axis=0) >= FEWEST_STEPS))
