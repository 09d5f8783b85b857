"""A chart's zoom, which is kept in the address, so that it can be shared and drawn in detail.

`zoom.loss.x=10_20` is the range of the axis `x` of the chart `loss`, in the units of the data.
`zoom.loss.of` says what the chart showed then: its other ranges mean nothing for other content.
"""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Mapping

from gradsift.dashboard.figures.base import Figure
from gradsift.dashboard.figures.thinning import Span


def parameter(chart: str, span: Span) -> dict[str, str]:
    """The query that opens a chart zoomed in on these steps."""
    return {f"zoom.{chart}.x": f"{span[0]}_{span[1]}"}


def ranges(query: Mapping[str, str], chart: str) -> dict[str, Span]:
    """The range of each zoomed axis. One that is not a range is ignored."""
    found = {}
    for key, text in query.items():
        if axis := re.fullmatch(rf"zoom\.{re.escape(chart)}\.([xy]\d*)", key):
            try:
                start, end = map(float, text.split("_"))
            except ValueError:
                continue
            if math.isfinite(start - end) and start != end:
                found[axis[1]] = (start, end)
    return found


def content_key(figure: Figure) -> str:
    return f"{zlib.crc32(figure['layout']['uirevision'].encode(errors='replace')):x}"


def zoomed(figure: Figure, spans: Mapping[str, Span]) -> Figure:
    layout, content = dict(figure["layout"]), content_key(figure)
    for name, axis in figure["layout"].items():
        if not re.fullmatch(r"[xy]axis\d*", name):
            continue
        span = spans.get(axis.get("matches") or name.replace("axis", ""))
        if span and axis.get("type") == "log":
            # Plotly wants powers of ten here. A range that reaches zero starts at the lowest value.
            ends = [math.log10(end) if end > 0 else None for end in span]
            open_ended = "min" if ends[1] is not None else True
            layout[name] = axis | {
                "range": ends,
                "autorange": open_ended if None in ends else False,
            }
        elif span:
            layout[name] = axis | {"range": list(span), "autorange": False}
        # Or Plotly would keep a linear axis's range as powers of ten when the scale changes.
        layout["uirevision"] += f" {axis.get('type')} {span}"
    # Hidden lines and the chosen tool outlive a zoom.
    for name in ("legend", "modebar"):
        layout[name] = layout[name] | {"uirevision": content}
    layout["meta"] = layout.get("meta", {}) | {"content": content}
    return figure | {"layout": layout}
