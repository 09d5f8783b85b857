"""Heat maps of layers by steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence, Set
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gradsift.dashboard.figures import base, thinning
from gradsift.dashboard.figures.base import Figure, numbers
from gradsift.dashboard.figures.thinning import Span
from gradsift.dashboard.figures.timeline import step_line
from gradsift.records import MAGNITUDE_BINS, MAGNITUDE_EDGES, Floats, Integers, Series, label
from gradsift.statistics.labels import Labels
from gradsift.units import size

MOST_ROWS, _MOST_COLUMNS, _MOST_CELLS = 200, 256, 32_000
_DIVERGING = [
    [0, "#08519c"],
    [0.25, "#6baed6"],
    [0.5, "#f1efe9"],
    [0.75, "#e8b04a"],
    [1, "#7f4a00"],
]
SHARES = [[0, "rgba(138,145,160,0.1)"], [1, base.BLUE]]
# The style sheet hatches a plot that has a background.
_HATCHED = "rgba(138,145,160,0.12)"


def colour_bar(title: str, **options: Any) -> dict[str, Any]:
    return {
        "title": {"text": title, "side": "top", "font": {"size": 11}},
        "thickness": 10,
        "outlinewidth": 0,
        "lenmode": "pixels",
        "len": 170,
        "y": 1,
        "yanchor": "top",
        "ypad": 0,
        "tickfont": {"size": 11},
        **options,
    }


def heat_map(
    traces: Sequence[dict[str, Any]],
    names: Sequence[str],
    zoom_key: object,
    links: Mapping[str, str | None],
    tallest: int = 820,
    **layout: Any,
) -> Figure:
    height = min(tallest, max(230, 70 + 14 * len(names)))
    rows, left = base.name_axis(names, (height - 58) // 13)
    layout.setdefault("xaxis", base.axis("step", showgrid=False))
    return base.figure(traces, height, zoom_key, left, yaxis=rows, meta={"links": links}, **layout)


def merged_rows(names: Sequence[str]) -> tuple[Integers, list[str]]:
    """Where there are more rows than pixels, neighbours share one."""
    starts = np.arange(0, len(names), math.ceil(len(names) / MOST_ROWS))
    counts = np.diff(starts, append=len(names)).tolist()
    return starts, [
        names[start] if count == 1 else f"{label(names[start])} +{count - 1}"
        for start, count in zip(starts.tolist(), counts, strict=True)
    ]


def row_links(names: Sequence[str], links: Mapping[str, str]) -> dict[str, str | None]:
    """Where a click on each row leads."""
    rows, shown = merged_rows(names)
    return {base.text(one): links.get(names[row]) for row, one in zip(rows, shown, strict=True)}


def _edges(steps: Integers, starts: Integers, end: int) -> list[float]:
    return [step - 0.5 for step in (*steps[starts].tolist(), int(max(end, steps[-1])) + 1)]


class Marks(NamedTuple):
    """The step and the rows that a finding is about."""

    step: int
    names: Set[str]


def statistic_map(
    series: Series,
    names: Sequence[str],
    labels: Labels,
    link: Callable[[Sequence[str]], str | None],
    zoom_key: str,
    marks: Marks | None = None,
    end: int = 0,
) -> Figure:
    """`link` says where a click on the row of some names leads. The last column reaches `end`."""
    if not names or not len(series.steps):
        return base.empty(f"{labels.title} has not been measured here.")
    rows, shown = merged_rows(names)
    starts = thinning.bins(series.steps, min(_MOST_COLUMNS, _MOST_CELLS // len(shown)))
    nonfinite = series.nonfinite()
    finite = np.where(nonfinite, np.nan, series.values) if nonfinite.any() else series.values
    values = thinning.extremes(thinning.extremes(finite, starts), rows, axis=1).T
    broken = np.logical_or.reduceat(np.logical_or.reduceat(nonfinite, starts), rows, axis=1).T
    row_names = [base.text(name) for name in shown]
    edges = _edges(series.steps, starts, end)
    grid = {
        "type": "heatmap",
        "x": edges,
        "y": row_names,
        "hoverongaps": False,
    }
    traces = [
        grid | _shades(np.where(broken, np.nan, values), labels),
        grid
        | {
            "z": np.where(broken, 1, None).tolist() if broken.any() else [],  # type: ignore[call-overload]
            "colorscale": [[0, base.BROKEN], [1, base.BROKEN]],
            "showscale": False,
            "hovertemplate": "%{y}<br>near step %{x:.0f}: NaN or infinite<extra></extra>",
        },
    ]
    layout: dict[str, Any] = {"plot_bgcolor": _HATCHED, "xaxis": base.axis("step", showgrid=False)}
    if (threshold := labels.threshold) is not None:
        past = (
            finite < threshold.value if threshold.side == "under" else finite > threshold.value
        ).sum(axis=0)
        shares = np.maximum.reduceat(past / np.maximum(series.measured.sum(axis=0), 1), rows)
        traces.append(
            {
                "type": "bar",
                "orientation": "h",
                "xaxis": "x2",
                "x": numbers(shares, 3),
                "y": row_names,
                "marker": {"color": base.RUST},
                "hovertemplate": f"%{{y}}<br>{threshold} in %{{x:.0%}} of steps<extra></extra>",
            }
        )
        layout["xaxis"]["domain"] = [0, 0.86]
        layout["xaxis2"] = base.axis(
            f"steps {threshold}", domain=[0.88, 1], range=[0, 1], tickformat=".0%", dtick=0.5
        )
    members = dict(zip(row_names, (names[a:b] for a, b in pairwise([*rows, None])), strict=True))
    if marks is not None:
        flagged = [row for row, own in members.items() if not marks.names.isdisjoint(own)]
        traces.append(_pointers(marks.step, flagged))
        layout["shapes"] = [step_line(marks.step, "")]
        # Or Plotly would leave room around the markers, which would look like unmeasured steps.
        layout["xaxis"]["range"] = [min(edges[0], marks.step - 0.5), edges[-1]]
    links = {row: link(own) for row, own in members.items()}
    return heat_map(traces, shown, zoom_key, links, **layout)


def _pointers(step: int, rows: Sequence[str]) -> dict[str, Any]:
    outline = {"color": "#000", "width": 1}
    return {
        "type": "scatter",
        "mode": "markers",
        "name": "in the finding",
        "x": [step] * len(rows),
        "y": rows,
        "marker": {"color": "#fff", "symbol": "triangle-right", "size": 12, "line": outline},
        "cliponaxis": False,
        "hoverinfo": "skip",
    }


def _shades(values: Floats, labels: Labels) -> dict[str, Any]:
    threshold = labels.threshold
    if labels.span is not None:
        low, high = labels.span
        found = {"z": numbers(values, 3), "colorscale": _DIVERGING if low else "Viridis"}
        ticks, value = {at: f"{at:g}" for at in (low, (low + high) / 2, high)}, "%{z:.3g}"
        mark = threshold and threshold.value
    else:
        low, high = -1.0, 0.0
        if (positive := values[values > 0]).size:
            # A few vanishing values would use up the scale. Round ends stay put while a run grows.
            low, high = np.log10(np.percentile(positive, [1, 100])).tolist()
        mark = threshold and math.log10(threshold.value)
        if mark is not None:
            low, high = min(low, mark - 0.5), max(high, mark + 0.5)
        low, high = (
            min(math.floor(2 * low) / 2, math.ceil(2 * high) / 2 - 1),
            math.ceil(2 * high) / 2,
        )
        # Zero, and less, lies under the scale.
        shades = np.log10(np.maximum(values, 1e-99)).round(2)
        found = {"z": numbers(shades), "customdata": numbers(values, 3), "colorscale": "Viridis"}
        powers = range(math.ceil(low), math.floor(high) + 1, 1 + int(high - low) // 6)
        ticks, value = {power: _power(power, labels.unit) for power in powers}, "%{customdata:.3g}"
    if threshold is not None and mark is not None:
        ticks = {at: text for at, text in ticks.items() if abs(at - mark) > (high - low) / 12}
        ticks[mark] = f"<b>◂ {threshold.value:g}</b>"
    return found | {
        "zmin": low,
        "zmax": high,
        "colorbar": colour_bar(labels.unit, tickvals=list(ticks), ticktext=list(ticks.values())),
        "hovertemplate": f"%{{y}}<br>near step %{{x:.0f}}: {value}<extra></extra>",
    }


def _power(power: int, unit: str) -> str:
    return size(10.0**power) if unit == "bytes" else f"{10.0**power:g}"


def distribution(series: Series, sizes: Mapping[int, int], span: Span | None = None) -> Figure:
    """The magnitudes of a layer's gradient elements. `sizes` has each of its parameters'."""
    kept = thinning.within(series.steps, span)
    series = Series(series.steps[kept], series.values[kept], series.measured[kept])
    rows = len(series.steps)
    if not rows or not sizes:
        return base.empty("No histogram has been taken of this layer.")
    columns, weights = list(sizes), np.array(list(sizes.values()), float)[:, None]
    shares = series.values.reshape(rows, -1, MAGNITUDE_BINS)[:, columns]
    measured: Any = series.measured.reshape(rows, -1, MAGNITUDE_BINS)[:, columns].any(axis=2)
    if not (taken := measured.any(axis=1)).any():
        return base.empty("No histogram has been taken of this layer.")
    totals = np.maximum(measured @ weights, 1)
    mixed = ((np.nan_to_num(shares) * weights).sum(axis=1) / totals)[taken]
    steps = series.steps[taken]
    used = np.flatnonzero(mixed[:, 1:].any(axis=0)) + 1
    shown = [0, *(range(used[0], used[-1] + 1) if len(used) else ())]
    starts = thinning.bins(steps, _MOST_COLUMNS // 2)
    trace = {
        "type": "heatmap",
        "x": _edges(steps, starts, steps[-1] + max(np.diff(steps[-2:]), default=1) - 1),
        "y": ["zero", *(f"≤ {MAGNITUDE_EDGES[number + 1]:.0e}" for number in shown[1:])],
        "z": numbers(np.maximum.reduceat(mixed, starts)[:, shown].T, 3),
        "zmin": 0,
        "zmax": numbers([mixed.max()], 3)[0],
        "xgap": 1,
        "ygap": 1,
        "colorscale": SHARES,
        "colorbar": colour_bar("share of elements", tickformat=".0%"),
        "hovertemplate": "near step %{x:.0f}: %{z:.1%} of elements are %{y}<extra></extra>",
    }
    return base.figure(
        [trace],
        300,
        left=84,
        xaxis=base.axis("step", showgrid=False, **({"dtick": 1} if len(steps) == 1 else {})),
        yaxis=base.axis("|gradient element|", type="category", showgrid=False),
    )
