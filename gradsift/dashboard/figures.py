"""Pure functions from a run's records to Plotly figures."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go

from gradsift.advisor.layers import by_layer, module_times
from gradsift.records import Floats, Integers, RunData, label

_MOST_COLUMNS = 400
_MOST_CELLS = 60_000
_MOST_BARS = 20
_MOST_POINTS = 2000
_MOST_METRICS = 6
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_BLUE, _SKY, _ORANGE, _GREEN, _RED = "#0072B2", "#56B4E9", "#E69F00", "#009E73", "#D55E00"
_LINES = (_BLUE, _ORANGE, _GREEN, "#CC79A7", _SKY, _RED)
_PARTS = {
    "input_grad": "input grad.",
    "weight_grad": "weight grad.",
    "forward": "forward",
    "optimizer": "optimizer",
}


@dataclass(frozen=True)
class Statistic:
    title: str
    reading: str
    #: The ends of a linear scale. None for a logarithmic one.
    span: tuple[float, float] | None = None
    colours: str = "Viridis"


STATISTICS = {
    "grad_norm": Statistic(
        "Gradient norm", "Dark rows get little gradient; a bright stripe is a spike."
    ),
    "update_ratio": Statistic(
        "Update ratio", "A step's change over the weights' norm. Under 1e-4 a layer hardly learns."
    ),
    "cosine": Statistic(
        "Cosine",
        "With the step before. Above 0.9 a gradient repeats the last; near −1 it oscillates.",
        (-1, 1),
        "RdBu",
    ),
    "density": Statistic(
        "Density", "The share of the gradient's elements that are not zero.", (0, 1)
    ),
    "snr": Statistic("Signal to noise", "Under 1, a batch's gradient is mostly noise."),
    "fisher": Statistic("Fisher information", "The average squared gradient of an element."),
    "repeated": Statistic(
        "Repeated elements", "The share of elements within 1% of their last gradient.", (0, 1)
    ),
    "grad_norm_ema": Statistic(
        "Norm's average", "The gradient norm, smoothed over about 100 steps."
    ),
}


def _text(name: str) -> str:
    """Plotly reads tags and entities in labels."""
    return html.escape(label(name), quote=False)


def _figure(traces: Sequence[Any], height: int, **layout: Any) -> go.Figure:
    figure = go.Figure(list(traces))
    figure.update_layout(
        template="plotly_white",
        height=height,
        margin={"l": 8, "r": 8, "t": 8, "b": 8},
        font={"family": "system-ui, sans-serif", "size": 12},
        legend={"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"},
        xaxis_automargin=True,
        yaxis_automargin=True,
    )
    return figure.update_layout(**layout)


def _empty(message: str) -> go.Figure:
    note = {"text": message, "showarrow": False, "font": {"size": 14, "color": "#666"}}
    return _figure([], 120, annotations=[note], xaxis_visible=False, yaxis_visible=False)


def _layer_axis(count: int) -> dict[str, Any]:
    # Categories, or layers named "0" and "1" would be taken for numbers.
    axis = {"type": "category", "autorange": "reversed", "showgrid": False, "ticksuffix": " "}
    return axis | ({"dtick": 1, "tickfont": {"size": 11}} if count <= 64 else {})


def _heat_map(traces: Sequence[Any], rows: int, view: str) -> go.Figure:
    return _figure(
        traces,
        height=min(900, max(220, 70 + 13 * rows)),
        xaxis={"title": "step", "showgrid": False, "zeroline": False},
        yaxis=_layer_axis(rows),
        plot_bgcolor="#e9ecef",
        uirevision=view,
    )


def _bin_starts(rows: int, most: int) -> Integers:
    return np.arange(0, rows, math.ceil(rows / most))


def _extremes(values: Floats, starts: Integers) -> Floats:
    """Each bin's value furthest from zero, so that thinning hides no spike."""
    high, low = np.fmax.reduceat(values, starts), np.fmin.reduceat(values, starts)
    return np.where(np.abs(low) > np.abs(high), low, high)


def statistic_map(data: RunData, name: str) -> go.Figure:
    series, statistic = by_layer(data, name), STATISTICS[name]
    if not series.measured.any():
        return _empty(f"{statistic.title} has not been measured in this run.")
    layers = [_text(layer) for layer in data.model.columns_by_layer()]
    starts = _bin_starts(len(series.steps), max(20, min(_MOST_COLUMNS, _MOST_CELLS // len(layers))))
    nonfinite = series.nonfinite()
    values = _extremes(np.where(nonfinite, np.nan, series.values), starts).T
    broken = np.logical_or.reduceat(nonfinite, starts).T

    bar: dict[str, Any] = {
        "thickness": 12,
        "outlinewidth": 0,
        "lenmode": "pixels",
        "len": 180,
        "y": 1,
        "yanchor": "top",
    }
    shades, (low, high) = values, statistic.span or (-1.0, 0.0)
    if statistic.span is None:
        if (positive := values[values > 0]).size:
            # A few vanishing values would otherwise use up the whole scale.
            low, high = np.log10(np.percentile(positive, [1, 100]))
            low = min(low, high - 1)
        shades = np.log10(np.maximum(values, 10.0**low))
        powers = range(math.ceil(low), math.floor(high) + 1, 1 + int(high - low) // 8)
        bar |= {"tickvals": list(powers), "ticktext": [f"{10.0**power:g}" for power in powers]}
    grid = {"x": series.steps[starts], "y": layers, "hoverongaps": False}
    traces = [
        go.Heatmap(
            z=shades.astype(np.float32),
            customdata=values.astype(np.float32),
            zmin=low,
            zmax=high,
            colorscale=statistic.colours,
            colorbar=bar,
            hovertemplate="%{y}<br>step %{x}: %{customdata:.3g}<extra></extra>",
            **grid,
        )
    ]
    if broken.any():
        traces.append(
            go.Heatmap(
                z=np.where(broken, 1, np.nan).astype(np.float32),
                colorscale=[_RED, _RED],
                showscale=False,
                hovertemplate="%{y}<br>step %{x}: not finite<extra></extra>",
                **grid,
            )
        )
    return _heat_map(traces, len(layers), f"{data.info.id}/{name}")


def skip_map(data: RunData) -> go.Figure:
    if not data.skips:
        return _empty("Nothing has been skipped in this run.")
    steps = np.array([step.step for step in data.steps])
    ever = np.logical_or.reduce([skip.modules for skip in data.skips])
    skipped = np.zeros((len(steps), int(ever.sum())), dtype=bool)
    for skip in data.skips:
        skipped[np.searchsorted(steps, skip.step)] |= skip.modules[ever]
    starts = _bin_starts(len(steps), _MOST_COLUMNS // 4)
    shares = np.add.reduceat(skipped, starts, dtype=float) / np.diff([*starts, len(steps)])[:, None]
    trace = go.Heatmap(
        x=steps[starts],
        y=[_text(data.model.modules[number]) for number in np.flatnonzero(ever)],
        z=shares.T.astype(np.float32),
        zmin=0,
        zmax=1,
        colorscale="Blues",
        colorbar={"thickness": 12, "outlinewidth": 0, "tickformat": ".0%"},
        hovertemplate="%{y}<br>from step %{x}: skipped in %{z:.0%}<extra></extra>",
    )
    return _heat_map([trace], skipped.shape[1], f"{data.info.id}/skips")


def layer_times(data: RunData) -> go.Figure:
    times = sorted(module_times(data).items(), key=lambda item: -item[1].forward - item[1].backward)
    if not times:
        return _empty("No layer has been timed in this run.")
    times = times[:_MOST_BARS]
    names = [_text(layer) for layer, _ in times]
    parts = [
        (title, names, [getattr(time, part) for _, time in times], colour)
        for (part, title), colour in zip(
            _PARTS.items(), (_BLUE, _SKY, _ORANGE, _GREEN), strict=True
        )
    ]
    unplaced = np.median([step.unplaced_ms for step in data.steps if step.unplaced_ms is not None])
    parts.append(("backward in no module", [label(None)], [unplaced], "#999"))
    bars = [
        go.Bar(
            name=title,
            y=layers,
            x=ms,
            orientation="h",
            marker_color=colour,
            showlegend=layers is names,
            hovertemplate=f"%{{y}}<br>{title}: %{{x:.3g}} ms<extra></extra>",
        )
        for title, layers, ms, colour in parts
    ]
    return _figure(
        bars,
        height=max(200, 110 + 17 * len(times)),
        barmode="stack",
        xaxis_title="ms in a step",
        yaxis=_layer_axis(len(times)),
        uirevision=data.info.id,
    )


def metrics(data: RunData) -> go.Figure:
    by_name: dict[str, list[tuple[int, float]]] = {}
    for metric in data.metrics:
        by_name.setdefault(metric.name, []).append((metric.step, metric.value))
    if not by_name:
        return _empty("Call run.log(loss=loss) in the loop to see the loss here.")
    traces = []
    for position, (name, points) in enumerate(by_name.items()):
        steps, values = np.array(points).T
        starts = _bin_starts(len(steps), _MOST_POINTS)
        traces.append(
            go.Scatter(
                name=_text(name),
                x=steps[starts],
                y=_extremes(values, starts),
                mode="lines" if len(steps) > 20 else "lines+markers",
                line={"color": _LINES[position % len(_LINES)], "width": 1.5},
                visible=position < _MOST_METRICS or "legendonly",
            )
        )
    return _figure(traces, 430, showlegend=True, xaxis_title="step", uirevision=data.info.id)
