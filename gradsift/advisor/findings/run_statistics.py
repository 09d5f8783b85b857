"""What a check reads: a run's statistics by layer, and ways to pick out layers by them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradsift.advisor.analysis.groups import numbered
from gradsift.advisor.analysis.layers import (
    by_layer,
    medians,
    norms_before_clipping,
    representative_steps,
    total_norms,
    with_series_rows,
)
from gradsift.advisor.cost.estimates import Estimates
from gradsift.records import Flags, Floats, Parameter, RunData, Series

#: A condition counts as lasting from this many steps, as a zero-initialised branch or a warm-up
#: takes a few steps to get going.
MIN_STEPS = 10


@dataclass(frozen=True)
class FlaggedLayers:
    """The layers that meet a condition, and the first step at which any of them did."""

    layers: tuple[str, ...]
    first_step: int
    #: For each layer, a value of the statistic for the evidence to quote.
    values: tuple[float, ...] = ()


class RunStatistics:
    """Gives the checks a run's statistics by layer, and finds the layers that meet a condition.

    A series has a column for each of `layers`. For other columns, pass their `names`.
    """

    def __init__(self, data: RunData, estimates: Estimates) -> None:
        self.data = data
        self.estimates = estimates
        self.first_step = data.steps[0].step
        #: Whether the run is long enough to say that a condition lasts.
        self.long_enough = len(data.steps) >= MIN_STEPS
        self._columns = data.model.columns_by_layer()
        self.layers = list(self._columns)
        self._series: dict[str, Series] = {}
        #: For each parameter, whether an optimizer ever saw a gradient for it.
        self.got_gradient: Flags = np.asarray(data.series["grad_norm"].measured.any(axis=0))

    def series(self, statistic: str) -> Series:
        if statistic not in self._series:
            self._series[statistic] = by_layer(self.data, statistic)
        return self._series[statistic]

    @cached_property
    def total_norms(self) -> Series:
        """The whole gradient's, before clipping."""
        return total_norms(self.data)

    def norms_at(self, step: int) -> Series:
        """Each layer's gradient norm before clipping, at that step alone."""
        ends = (step, step + 1)
        then = with_series_rows(self.data, lambda steps: slice(*steps.searchsorted(ends)))
        return norms_before_clipping(then)

    @cached_property
    def sometimes_used(self) -> set[str]:
        """The `numbered` names of the layers whose gradient comes and goes from step to step."""
        used = self.series("grad_norm").values > 0
        changes = np.count_nonzero(used[1:] != used[:-1], axis=0)
        coming_and_going = (self.layers[column] for column in np.flatnonzero(changes > 2))
        return {pattern for layer in coming_and_going for pattern in numbered(layer)}

    def trained_parameters(self, layer: str) -> list[Parameter]:
        return [self.data.model.parameters[n] for n in self._columns[layer] if self.got_gradient[n]]

    def has_parameter(self, test: Callable[[Parameter], bool]) -> Flags:
        """For each layer, whether any of its trained parameters passes a test."""
        return np.array([any(map(test, self.trained_parameters(layer))) for layer in self.layers])

    def flagged_at_any_step(
        self, series: Series, flags: Flags, names: Sequence[str] | None = None
    ) -> FlaggedLayers | None:
        """The layers with any flag set, each with its first flagged value."""
        columns = np.flatnonzero(flags.any(axis=0)).tolist()
        if not columns:
            return None
        rows = flags.argmax(axis=0)[columns]
        return FlaggedLayers(
            layers=tuple((names or self.layers)[column] for column in columns),
            first_step=int(series.steps[rows.min()]),
            values=tuple(series.values[rows, columns].tolist()),
        )

    def flagged_by_median(
        self, series: Series, test: Callable[[Floats], Flags], names: Sequence[str] | None = None
    ) -> FlaggedLayers | None:
        """The layers whose median over the representative steps passes a test, each with it."""
        if not self.long_enough:
            return None
        later = series.values[representative_steps(self.data, series)]
        usual = np.array(medians(later), dtype=float)
        # A seldom used expert has a reading or two, which may be anything by chance.
        often_read = 2 * np.isfinite(later).sum(axis=0) > len(later)
        flags = test(series.values) & test(usual) & often_read
        found = self.flagged_at_any_step(series, flags, names)
        if found is None:
            return None
        return dataclasses.replace(found, values=tuple(usual[flags.any(axis=0)]))

    def flagged_until_the_end(self, series: Series, flags: Flags) -> FlaggedLayers | None:
        """The layers that are flagged at every step from some step on, and for long enough."""
        if not flags.any():
            return None
        unbroken = np.logical_and.accumulate((flags | ~series.measured)[::-1])[::-1] & flags
        return self.flagged_at_any_step(series, unbroken & (unbroken.sum(axis=0) >= MIN_STEPS))
