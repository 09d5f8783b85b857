"""Statistics for layers rather than parameters, and how redundant each layer's backward work is."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradsift import statistics
from gradsift.records import TIMINGS, Flags, Floats, RunData, Series


@dataclass(frozen=True)
class LayerSummary:
    """One layer's row in a report: its typical values over the later half of a profile.

    A value is None where nothing was measured.
    """

    layer: str
    elements: int
    forward_ms: float | None
    backward_ms: float | None
    grad_norm: float | None
    cosine: float | None
    update_ratio: float | None
    density: float | None
    snr: float | None
    #: Its share of all layers' first-order loss decrease.
    progress: float | None
    #: The part of its share of backward time that its `progress` does not match, 0 to 1.
    redundancy: float | None


def by_layer(data: RunData, statistic: str, groups: list[list[int]] | None = None) -> Series:
    """A statistic with a column for each group of parameters, by default each layer's."""
    if groups is None:
        groups = list(data.model.columns_by_layer().values())
    return statistics.named(statistic).by_group(data, groups)


def representative_steps(data: RunData, series: Series, later: float = 0.5) -> Flags:
    """The rows of a series that say most about the rest of the run.

    They are the `later` part of those with at least half the peak learning rate: in a warm-up, or
    at the end of a decay, every layer looks idle.
    """
    rates = {step.step: step.lr or 0.0 for step in data.steps}
    peak = max(rates.values(), default=0.0)
    working = np.array([rates.get(step, peak) >= peak / 2 for step in series.steps.tolist()], bool)
    if not working.any():
        return working
    first, last = series.steps[working][[0, -1]]
    return working & (series.steps >= last - later * (last - first))


def medians(values: Floats) -> list[float | None]:
    """Each column's median over its finite values."""
    finite = np.isfinite(values)
    counts, ordered = finite.sum(axis=0), np.sort(np.where(finite, values, np.nan), axis=0)
    if not len(values):
        return [None] * values.shape[1]
    low, high = np.take_along_axis(ordered, np.stack([(counts - 1) // 2, counts // 2]), axis=0)
    middles = (low / 2 + high / 2).tolist()
    return [median if count else None for median, count in zip(middles, counts, strict=True)]


class ModuleTime(NamedTuple):
    """A module's own milliseconds in a typical step, in the order of `TIMINGS`."""

    forward: float
    backward: float
    input_grad: float
    weight_grad: float
    optimizer: float


def module_times(data: RunData) -> dict[str, ModuleTime]:
    columns = zip(*(medians(data.series[name].values) for name in TIMINGS), strict=True)
    return {
        name: ModuleTime(*(ms or 0.0 for ms in parts))
        for name, parts in zip(data.model.modules, columns, strict=True)
        if parts[0] is not None
    }


def rate_still_rising(data: RunData) -> bool:
    rates = [step.lr or 0.0 for step in data.steps]
    return len(rates) > 2 and rates[-1] > max(rates[:-2])


def summarize(data: RunData) -> list[LayerSummary]:
    def later(statistic: str) -> Floats:
        series = by_layer(data, statistic)
        return series.values[representative_steps(data, series)]

    columns = data.model.columns_by_layer()
    times = module_times(data)
    all_backward = sum(times[layer].backward for layer in columns if layer in times)
    decreases = [
        max(0.0, float(column[np.isfinite(column)].sum())) if np.isfinite(column).any() else None
        for column in later("loss_decrease").T
    ]
    total_decrease = math.fsum(value for value in decreases if value is not None)
    usual = {
        name: medians(later(name))
        for name in ("grad_norm", "cosine", "update_ratio", "density", "snr")
    }

    summaries = []
    for index, (layer, parameters) in enumerate(columns.items()):
        forward, backward = times[layer][:2] if layer in times else (None, None)
        own = decreases[index]
        progress = own / total_decrease if own is not None and total_decrease else None
        redundancy = None
        if progress is not None and backward:
            redundancy = max(0.0, 1 - progress / (backward / all_backward))
        summaries.append(
            LayerSummary(
                layer=layer,
                elements=sum(data.model.parameters[number].size for number in parameters),
                forward_ms=forward,
                backward_ms=backward,
                progress=progress,
                redundancy=redundancy,
                **{name: values[index] for name, values in usual.items()},
            )
        )
    return summaries
