"""The loss, the gradient's norm and the learning rate by step, with what went wrong marked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsift.dashboard.figures import base, lines
from gradsift.dashboard.figures.base import Figure
from gradsift.dashboard.figures.thinning import Span

_STRIP_PX, _GAP_PX, _MARGINS_PX = 24, 22, 78
_LOOKS = {"spike": (base.RUST, "triangle-down"), "NaN or infinite": (base.BROKEN, "x")}


class Mark(NamedTuple):
    """The first step of a spike, or of a stretch of steps that are NaN or infinite."""

    step: int
    kind: str
    #: Where a click on it leads. None to pick its step on the same page.
    href: str | None = None


class Panel(NamedTuple):
    """One of the charts that share a timeline's steps."""

    lines: Sequence[lines.Line]
    height: int
    log: bool | None = None
    #: For a value that may never change, for which Plotly would make up a range of ±1.
    from_zero: bool = False


def timeline(
    panels: Mapping[str, Panel],
    marks: Sequence[Mark],
    span: Span | None,
    chosen: int | None = None,
) -> Figure:
    """One panel under another, by title, with the marks in a strip above them."""
    strip = _STRIP_PX if marks else 0
    height = strip + sum(one.height for one in panels.values()) + _GAP_PX * (len(panels) - 1)
    traces: list[dict[str, Any]] = []
    layout: dict[str, Any] = {"shapes": []}
    top, axis = height - strip, ""
    for number, (title, panel) in enumerate(panels.items()):
        axis = str(number + 1) if number else ""
        alone = lines.curves(panel.lines, "step", title, span=span, log=panel.log)
        traces += [
            one | {"yaxis": f"y{axis}", "showlegend": len(panel.lines) > 1} for one in alone["data"]
        ]
        layout["shapes"] += [one | {"yref": f"y{axis} domain"} for one in alone["layout"]["shapes"]]
        domain = [(top - panel.height) / height, top / height]
        layout[f"yaxis{axis}"] = alone["layout"]["yaxis"] | {"domain": domain}
        if panel.from_zero:
            highest = max(float(np.nan_to_num(one.values, posinf=0).max()) for one in panel.lines)
            layout[f"yaxis{axis}"] |= {"range": [0, 1.1 * highest or 1], "nticks": 3}
        top -= panel.height + _GAP_PX
    if marks:
        above = len(panels) + 1
        layout[f"yaxis{above}"] = {"domain": [1 - strip / height, 1], "visible": False}
        layout[f"yaxis{above}"] |= {"fixedrange": True, "range": [-1, 1]}
        traces += [_marked(marks, kind) | {"yaxis": f"y{above}"} for kind in _LOOKS]
    if chosen is not None:
        layout["shapes"].append(step_line(chosen))
    return base.figure(
        traces,
        height + _MARGINS_PX,
        list(panels),
        showlegend=any(one["showlegend"] for one in traces),
        xaxis=base.axis("step", anchor=f"y{axis}"),
        # A click anywhere goes to the nearest point, so a spike's peak is easy to hit.
        hovermode="closest",
        hoverdistance=-1,
        meta={"links": {f"{one.kind} {one.step}": one.href for one in marks if one.href}},
        **layout,
    )


def step_line(step: int, panel: str | None = None) -> dict[str, Any]:
    """Marks the step that a page is about, across the whole figure or in one panel of it."""
    line = base.dashed_line(f"x{panel or ''}", step, f" step {step:,}" if panel is None else "")
    line["line"] = {"color": base.PINK, "width": 2, "dash": "dot"}
    return line | {"name": "step", **({"yref": "paper"} if panel is None else {})}


def _marked(marks: Sequence[Mark], kind: str) -> dict[str, Any]:
    steps, (colour, symbol) = [one.step for one in marks if one.kind == kind], _LOOKS[kind]
    return {
        "type": "scatter",
        "mode": "markers",
        "name": kind,
        "showlegend": bool(steps),
        "ids": [f"{kind} {step}" for step in steps],
        "x": steps,
        "y": [0] * len(steps),
        "marker": {"color": colour, "symbol": symbol, "size": 12},
        "cliponaxis": False,
        "hovertemplate": f"{kind} at step %{{x}}<extra></extra>",
    }
