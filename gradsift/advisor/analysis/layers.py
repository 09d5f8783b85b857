"""Statistics for layers rather than parameters, and how redundant each layer's backward work is."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from gradsift import statistics
from gradsift.advisor.analysis.groups import groups
from gradsift.records import TIMINGS, ZERO_ROWS, Flags, Floats, Integers, RunData, Series, Step

_PIECE = 1 << 17
_MOST_SAMPLED = 2000


@dataclass(frozen=True)
class LayerSummary:
    """One module's row in a report: its typical values over the later half of a profile.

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
    #: Whether an optimizer trains any of its own parameters.
    trains: bool
    #: What its forward pass saves for the backward pass.
    saved_bytes: int | None
    #: For a linear layer: the share of its gradient's rows that are all zero.
    zero_rows: float | None = None


def by_layer(data: RunData, statistic: str, columns: list[list[int]] | None = None) -> Series:
    """A statistic with a column for each group of parameters, by default each layer's."""
    if columns is None:
        columns = list(data.model.columns_by_layer().values())
    combine = statistics.named(statistic).by_group
    return _in_pieces(data, statistic, lambda piece: combine(piece, columns))


def _in_pieces(data: RunData, name: str, compute: Callable[[RunData], Series]) -> Series:
    """Works through a long run's series piece by piece, which keeps temporary arrays in cache."""
    series = data.series.get(name, data.series["grad_norm"])
    rows = max(1, _PIECE // max(1, series.values.shape[1]))
    if len(series.steps) <= 4 * rows:
        return compute(data)
    edges = [*series.steps[::rows].tolist(), int(series.steps[-1]) + 1]

    def between(ends: tuple[int, int]) -> Series:
        return compute(with_series_rows(data, lambda steps: slice(*steps.searchsorted(ends))))

    pieces = [(one.steps, one.values, one.measured) for one in map(between, pairwise(edges))]
    return Series(*map(np.concatenate, zip(*pieces, strict=True)))


def later_values(data: RunData, statistic: str, columns: list[list[int]] | None = None) -> Floats:
    """The rows of `by_layer` at the representative steps. Of a long run, a fixed sample of them."""
    series = data.series.get(statistic, data.series["grad_norm"])
    steps = series.steps[representative_steps(data, series)]
    if len(steps) > _MOST_SAMPLED:  # At random, as a loop may take turns between two kinds of step.
        steps = np.sort(np.random.default_rng(0).choice(steps, _MOST_SAMPLED, replace=False))
    needed = {statistic, "grad_norm", "grad_norm_ema"} & data.series.keys()
    sampled = {**data.series, **{name: data.series[name].at(steps) for name in needed}}
    return by_layer(dataclasses.replace(data, series=sampled), statistic, columns).values


def with_series_rows(data: RunData, rows: Callable[[Integers], slice]) -> RunData:
    """The run with each series cut to the rows that `rows` picks from its steps. It copies none."""

    def cut(series: Series) -> Series:
        kept = rows(series.steps)
        return Series(series.steps[kept], series.values[kept], series.measured[kept])

    return dataclasses.replace(data, series={name: cut(one) for name, one in data.series.items()})


def _unclipped(data: RunData) -> Series:
    after, before = data.series["grad_norm"], data.series["grad_norm_before_clip"]
    if not len(before.steps):
        return after
    if not np.array_equal(before.steps, after.steps):
        before = before.at(after.steps)
    return Series(
        after.steps, np.where(before.measured, before.values, after.values), after.measured
    )


def norms_before_clipping(data: RunData) -> Series:
    """Each layer's gradient norm as the backward pass left it, whether or not it was clipped."""
    series = {**data.series, "grad_norm": _unclipped(data)}
    return by_layer(dataclasses.replace(data, series=series), "grad_norm")


def total_norms(data: RunData, *, before_clipping: bool = True) -> Series:
    """The norm of the whole gradient, as a series with one column."""

    def of(piece: RunData) -> Series:
        norms = _unclipped(piece) if before_clipping else piece.series["grad_norm"]
        measured = np.any(norms.measured, axis=1, keepdims=True)
        return Series(norms.steps, total_norm(norms)[:, None], measured)

    return _in_pieces(data, "grad_norm", of)


def total_norm(norms: Series) -> Floats:
    values = norms.values if norms.measured.all() else np.where(norms.measured, norms.values, 0.0)
    return np.sqrt(np.einsum("ij,ij->i", values, values))


def step_column(steps: Sequence[Step], name: str) -> Series:
    """A field of `Step` as a series with one column, at the steps that have it."""
    place = Step._fields.index(name)
    known = [step for step in steps if step[place] is not None]
    values = np.fromiter(map(itemgetter(place), known), float)[:, None]
    return Series(
        np.fromiter(map(itemgetter(0), known), np.int64), values, np.ones_like(values, bool)
    )


def representative_steps(data: RunData, series: Series, later: float = 0.5) -> Flags:
    """The rows of a series that say most about the rest of the run.

    They are the `later` part of those with at least half the peak learning rate: in a warm-up, or
    at the end of a decay, every layer looks idle.
    """
    rates = [step.lr or 0.0 for step in data.steps]
    peak = max(rates, default=0.0)
    idle = [data.steps[row].step for row in np.flatnonzero(~(np.array(rates) >= peak / 2)).tolist()]
    working = ~np.isin(series.steps, idle)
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


def summarize(
    data: RunData, times: Mapping[str, ModuleTime], *, grouped: bool = False
) -> list[LayerSummary]:
    """The layers in order, then the timed modules that have no parameter of their own.

    If `grouped`, the copies of a module in repeated blocks or experts share one row.
    """
    model, columns = data.model, data.model.columns_by_layer()
    timed_modules = filter(times.__contains__, model.modules)
    members = groups(
        model, dict.fromkeys([*columns, *timed_modules]), "role" if grouped else "layer"
    )
    parameters = {
        name: [n for one in modules for n in columns.get(one, ())]
        for name, modules in members.items()
    }
    weighted = [name for name in members if parameters[name]]

    def later(statistic: str) -> Floats:
        return later_values(data, statistic, [parameters[name] for name in weighted])

    all_backward = sum(times[layer].backward for layer in columns if layer in times)
    decreases = {
        name: max(0.0, float(column[np.isfinite(column)].sum()))
        for name, column in zip(weighted, later("loss_decrease").T, strict=True)
        if np.isfinite(column).any()
    }
    total_decrease = math.fsum(decreases.values())
    usual = {
        name: dict(zip(weighted, medians(later(name)), strict=True))
        for name in ("grad_norm", "cosine", "update_ratio", "density", "snr")
    }
    saved = dict(zip(model.modules, medians(data.series["saved_bytes"].values), strict=True))

    counted = data.series[ZERO_ROWS]
    zero_rows = {
        name: float(values[measured].mean())
        for name, values, measured in zip(
            model.modules, counted.values.T, counted.measured.T, strict=True
        )
        if measured.any()
    }

    summaries = []
    for name, modules in members.items():
        timed = [times[one] for one in modules if one in times]
        backward = sum(one.backward for one in timed) if timed else None
        if not parameters[name] and not backward:  # It only holds other modules.
            continue
        progress = (
            decreases[name] / total_decrease if name in decreases and total_decrease else None
        )
        redundancy = None
        if progress is not None and backward:
            redundancy = max(0.0, 1 - progress / (backward / all_backward))
        sizes = [size for one in modules if (size := saved.get(one)) is not None]
        shares = [zero_rows[one] for one in modules if one in zero_rows]
        own = [model.parameters[number] for number in parameters[name]]
        summaries.append(
            LayerSummary(
                layer=name,
                elements=sum(parameter.size for parameter in own),
                forward_ms=sum(one.forward for one in timed) if timed else None,
                backward_ms=backward,
                progress=progress,
                redundancy=redundancy,
                trains=any(parameter.trainable for parameter in own),
                saved_bytes=int(sum(sizes)) if sizes else None,
                zero_rows=sum(shares) / len(shares) if shares else None,
                **{statistic: values.get(name) for statistic, values in usual.items()},
            )
        )
    return summaries
