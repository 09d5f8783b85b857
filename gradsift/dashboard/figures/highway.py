"""Highway-BP's agreement with the true gradient, and its speed, against k."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradsift.advisor.recommendation.highway import cosine_at
from gradsift.dashboard.figures import base, maps
from gradsift.dashboard.figures.base import Figure, numbers
from gradsift.records import SCOPES, Floats, Probe

_K = "k"
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x")
# Exact up to rounding. A logarithmic axis has no zero.
_EXACT = 1e-6


def _line(number: int, name: str, x: Sequence[Any], y: Any) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": name,
        "x": list(x),
        "y": numbers(y, 6),
        "line": {"color": base.LINES[number % len(base.LINES)], "width": 1.6},
        "marker": {"size": 7, "symbol": _SYMBOLS[number % len(_SYMBOLS)]},
        "hovertemplate": "%{x}: %{y:.5g}",
    }


def _at(probe: Probe, gamma: float, values: Floats) -> tuple[list[int | None], Floats]:
    rows = [row for row, level in enumerate(probe.levels) if level.gamma == gamma]
    return [probe.levels[row].k for row in rows], values[rows]


def _chart(
    traces: list[dict[str, Any]], x_title: str, up: dict[str, Any], *shapes: dict[str, Any]
) -> Figure:
    widest = max((max(trace["x"], default=0) for trace in traces), default=0)
    across = base.axis(x_title, dtick=max(1, widest // 10))
    return base.figure(
        traces, 310, left=82, showlegend=True, xaxis=across, yaxis=up, shapes=list(shapes)
    )


def _by_gamma(probe: Probe, values: Floats) -> list[dict[str, Any]]:
    gammas = sorted({level.gamma for level in probe.levels})
    return [
        _line(n, f"γ = {gamma:g}", *_at(probe, gamma, values)) for n, gamma in enumerate(gammas)
    ]


def _nines(cosines: Any) -> Floats:
    """0.9 gives 1, and 0.999 gives 3. On an even scale, every useful k would lie on one line."""
    found: Floats = -np.log10(np.maximum(1 - np.asarray(cosines, float), _EXACT))
    return found


def _cosine_chart(
    lines: Mapping[str, Mapping[int, float]], title: str, wanted: float, k: int | None
) -> Figure:
    traces = [
        _line(number, name, list(points), _nines(list(points.values())))
        | {"customdata": numbers(list(points.values()), 7), "hovertemplate": "%{x}: %{customdata}"}
        for number, (name, points) in enumerate(lines.items())
    ]
    ticks = ["0", *(f"0.{'9' * count}" for count in range(1, 6)), "1"]
    up = base.axis(title, tickvals=list(range(len(ticks))), ticktext=ticks)
    shapes = [base.dashed_line("y", float(_nines(wanted)), f"{wanted:g}")]
    if k is not None:
        shapes.append(base.dashed_line("x", k, f"k = {k}", under=k > 0))
    return _chart(traces, _K, up, *shapes)


def cosines(probes: Sequence[Probe], wanted: float, k: int | None) -> Figure:
    """Each level's lowest cosine in these probes, with the chosen `k` marked."""
    lines: dict[str, dict[int, float]] = {}
    levels = {level for probe in probes for level in probe.levels}
    for level in sorted(levels, key=lambda one: (one.gamma, one.k)):
        lowest = min(cosine_at(probe, level) for probe in probes)
        lines.setdefault(f"γ = {level.gamma:g}", {})[level.k or 0] = lowest
    return _cosine_chart(lines, "cosine to the true gradient", wanted, k)


def errors(probe: Probe, scope: int) -> Figure:
    values = probe.relative_error[:, scope].clip(min=_EXACT)
    up = base.axis("relative error", **base.scale(values, ratios=True))
    return _chart(_by_gamma(probe, values), _K, up)


def over_training(probes: Sequence[Probe], gamma: float, wanted: float, k: int | None) -> Figure:
    lines = {
        f"step {probe.step}": {
            level.k or 0: cosine_at(probe, level) for level in probe.levels if level.gamma == gamma
        }
        for probe in probes
    }
    return _cosine_chart(lines, f"cosine at γ = {gamma:g}", wanted, k)


def speeds(lines: Mapping[str, Mapping[int, float]], x_title: str, y_title: str) -> Figure:
    traces = [
        _line(number, name, list(points), list(points.values()))
        for number, (name, points) in enumerate(lines.items())
    ]
    up = base.axis(y_title, rangemode="tozero", ticksuffix="×")
    return _chart(traces, x_title, up, base.dashed_line("y", 1, ""))


def by_layer(probe: Probe, gamma: float, links: Mapping[str, str]) -> Figure:
    ks, values = _at(probe, gamma, probe.relative_error[:, len(SCOPES) :])
    rows, shown = maps.merged_rows(probe.layers)
    labels = [base.text(name) for name in shown]
    trace = {
        "type": "heatmap",
        "x": [str(k) for k in ks],
        "y": labels,
        "z": numbers(np.maximum.reduceat(values.T, rows), 3),
        "zmin": 0,
        "zmax": float(np.nan_to_num(values).max().clip(0.1, 1)),
        "xgap": 1,
        "colorscale": maps.SHARES,
        "colorbar": maps.colour_bar("relative error"),
        "hovertemplate": "%{y}<br>k = %{x}: %{z:.3f}<extra></extra>",
    }
    across = base.axis(_K, type="category", showgrid=False)
    return maps.heat_map(
        [trace], shown, "layers", maps.row_links(probe.layers, links), xaxis=across
    )
