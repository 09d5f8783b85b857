"""Values over steps or seconds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsift.dashboard.figures import base, thinning
from gradsift.dashboard.figures.base import Figure, numbers
from gradsift.dashboard.figures.thinning import Span
from gradsift.records import Floats, Integers
from gradsift.statistics.labels import Labels

_MOST_POINTS, _MOST_IN_PANEL = 1024, 256
_ACROSS, _PANEL_PX = 3, 190


class Line(NamedTuple):
    """One line of a chart, before it is thinned and drawn."""

    name: str
    steps: Integers
    values: Floats
    colour: str
    #: What to draw it against, if not its steps.
    seconds: Floats | None = None
    faint: bool = False

    def within(self, span: Span | None) -> Line:
        rows = thinning.within(self.steps if self.seconds is None else self.seconds, span)
        seconds = None if self.seconds is None else self.seconds[rows]
        return self._replace(steps=self.steps[rows], values=self.values[rows], seconds=seconds)


def _drawn(line: Line, most: int, panel: str = "") -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Its trace, and a band wherever it is not finite."""
    x = line.steps if line.seconds is None else line.seconds.round(3)
    rows = thinning.kept(line.steps, line.values, most)
    trace = {
        "type": "scatter",
        "name": base.text(line.name),
        "legendgroup": line.name,
        "x": x[rows].tolist(),
        "y": numbers(line.values[rows]),
        "xaxis": f"x{panel}",
        "yaxis": f"y{panel}",
        "mode": "lines" if np.isfinite(line.values).sum() > 12 else "lines+markers",
        "marker": {"size": 5},
        "line": {"color": line.colour, "width": 1 if line.faint else 1.6},
        "opacity": 0.35 if line.faint else 1,
        "showlegend": not line.faint,
        "hovertemplate": "%{x}: %{y:.4g}",
        "hoverlabel": {"namelength": -1},
    }
    bands = [
        {
            "type": "rect",
            "xref": f"x{panel}",
            "yref": f"y{panel} domain",
            "x0": x[first].item(),
            "x1": x[last].item(),
            "y0": 0,
            "y1": 1,
            "fillcolor": base.BROKEN,
            "opacity": 0.3,
            "line": {"color": base.BROKEN, "width": 3},
        }
        for first, last in thinning.stretches(line.steps, ~np.isfinite(line.values))
    ]
    return trace, bands


def _scale(lines: Sequence[Line], log: bool | None = None) -> dict[str, Any]:
    return base.scale(np.concatenate([line.values for line in lines]), log=log)


def curves(
    lines: Sequence[Line],
    x_title: str,
    y_title: str,
    target: float | None = None,
    height: int = 300,
    *,
    span: Span | None = None,
    log: bool | None = None,
) -> Figure:
    """Only `span` is drawn, in as much detail as the whole. `log` overrides the choice of scale."""
    drawn = [_drawn(line.within(span), _MOST_POINTS) for line in lines]
    shapes = [band for _, bands in drawn for band in bands]
    if target is not None:
        shapes.append(base.dashed_line("y", target, "target"))
    return base.figure(
        [trace for trace, _ in drawn],
        height,
        (y_title, x_title),
        showlegend=len(lines) > 1,
        xaxis=base.axis(x_title),
        yaxis=base.axis(base.short(y_title), **_scale(lines, log)),
        shapes=shapes,
    )


def panels(
    shown: Mapping[Labels, Sequence[Line]], zoom_key: str, span: Span | None = None
) -> Figure:
    """A small chart for each statistic. They zoom together."""
    if not shown:
        return base.empty("Nothing has been measured for this module.")
    down = math.ceil(len(shown) / _ACROSS)
    traces: list[dict[str, Any]] = []
    layout: dict[str, Any] = {"shapes": [], "annotations": []}
    named: set[str] = set()
    for number, (labels, lines) in enumerate(shown.items()):
        panel, (row, column) = str(number + 1) if number else "", divmod(number, _ACROSS)
        left, top = column / (_ACROSS - 0.2), 1 - (row + 0.16) / down
        lowest = number + _ACROSS >= len(shown)
        across = {"domain": [left, min(1, left + 0.8 / (_ACROSS - 0.2))], "anchor": f"y{panel}"}
        layout[f"xaxis{panel}"] = base.axis(
            "step" if lowest else None, **across, **({"matches": "x"} if number else {})
        )
        bottom = max(0.0, top - (0.84 if row == down - 1 else 0.68) / down)
        up: dict[str, Any] = {"domain": [bottom, top], "anchor": f"x{panel}"}
        if labels.span:
            up["range"] = [labels.span[0] - 0.04, labels.span[1] + 0.04]
        else:
            up |= _scale(lines)
        layout[f"yaxis{panel}"] = base.axis(**up)
        layout["annotations"].append(
            {
                "text": f"<b>{labels.title}</b>"
                + f", {labels.unit}" * (labels.unit not in labels.title.lower()),
                "xref": "paper",
                "yref": "paper",
                "x": left,
                "y": top,
                "yshift": 6,
                "xanchor": "left",
                "yanchor": "bottom",
                "showarrow": False,
            }
        )
        if (threshold := labels.threshold) is not None:
            # A line at the top of its panel has no room for a label above it.
            at_top = not labels.span and not any((o.values > threshold.value).any() for o in lines)
            under = at_top or threshold.side == "over"
            layout["shapes"].append(
                base.dashed_line(f"y{panel}", threshold.value, threshold.meaning, under=under)
            )
        for line in lines:
            trace, bands = _drawn(line.within(span), _MOST_IN_PANEL, panel)
            traces.append(trace | {"showlegend": line.name not in named})
            named.add(line.name)
            layout["shapes"] += bands
    return base.figure(traces, 80 + _PANEL_PX * down, zoom_key, 52, showlegend=True, **layout)
