"""The colours, axes and layout that all figures share."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradsift.dashboard.figures.names import shortened
from gradsift.records import label

Figure = dict[str, Any]

# Plotly would otherwise offer a button that uploads the chart.
CONFIG: Any = {
    "displaylogo": False,
    "showSendToCloud": False,
    "modeBarButtonsToRemove": ["select2d", "lasso2d", "resetScale2d"],
    # A reset would go back to the zoom that the page opened with.
    "doubleClick": "autosize",
    # They would cover the axes' labels, which are links.
    "showAxisDragHandles": False,
}
# After Okabe and Ito, whose colours colour-blind readers can tell apart. They suit both themes.
BLUE, SKY, ORANGE, GREEN, PINK, RUST = (
    "#2b7fd4",
    "#7cc4f0",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#d55e00",
)
GREY, FAINT, CLEAR = "#8a91a0", "rgba(138,145,160,0.2)", "rgba(0,0,0,0)"
#: For NaN and infinity, and nothing else.
BROKEN = "#e6194b"
LINES = (BLUE, ORANGE, GREEN, PINK, SKY, RUST)
_LONGEST = 38


def text(name: str | None) -> str:
    """A user's name as a label. Plotly reads tags and entities in those."""
    return html.escape(label(name), quote=False)


def short(name: str) -> str:
    """The same, as short as an axis needs it."""
    return text(shortened([name], _LONGEST)[name])


def numbers(values: ArrayLike, digits: int = 4) -> Any:
    """Lists of short numbers, with None for what is not finite."""
    given = np.asarray(values, dtype=float)
    finite = np.isfinite(given)
    with np.errstate(all="ignore"):
        powers = digits - 1 - np.floor(np.log10(np.abs(given)))
        scales = 10.0 ** np.nan_to_num(powers, posinf=0, neginf=0).clip(0, 300)
        rounded = (np.round(given * scales) / scales).astype(object)
    rounded[~finite] = None
    return rounded.tolist()


def axis(title: str | None = None, **options: Any) -> dict[str, Any]:
    counts = title in ("step", "ms", "ms per step") or "matches" in options
    return {
        "title": {"text": title or "", "standoff": 8, "font": {"size": 12}},
        "gridcolor": FAINT,
        "zeroline": False,
        "ticks": "",
        "ticklabelstandoff": 4,
        "exponentformat": "none" if counts else "e",
        **options,
    }


def scale(values: ArrayLike, *, ratios: bool = False, log: bool | None = None) -> dict[str, Any]:
    """Unless `log` says: logarithmic from two decades, or one for `ratios`, if no value is lost."""
    finite = np.asarray(values, dtype=float)[np.isfinite(values)]
    positive = finite[finite > 0]
    decades = np.ptp(np.log10(positive)) if len(positive) else 0
    if log is None:
        log = len(positive) == len(finite) and decades >= (1 if ratios else 2)
    if not log:
        return {"type": "linear", "nticks": 6}
    if decades < 1:  # Plotly's own ticks, as the range may hold no 1, 2 or 5.
        return {"type": "log"}
    ticks = "D2" if decades < 2 else 1 + int(decades // 6)
    return {"type": "log", "dtick": ticks, "minorloglabels": "complete"}


def name_axis(names: Sequence[str], most: int) -> tuple[dict[str, Any], int]:
    """For `y` values of `text(name)`, the first on top. Also the margin that its labels need."""
    shown, cut = names[:: -(-len(names) // most)], shortened(names, _LONGEST)
    found = {
        # Or layers named "0" and "1" would be taken for numbers.
        "type": "category",
        "autorange": "reversed",
        "showgrid": False,
        "ticks": "",
        "tickvals": [text(name) for name in shown],
        "ticktext": [text(cut[name]) for name in shown],
        "tickfont": {"size": 11},
        "ticklabelstandoff": 6,
    }
    return found, 18 + round(6.3 * min(2 * _LONGEST, max(len(label(cut[name])) for name in shown)))


def figure(
    traces: Sequence[dict[str, Any]],
    height: int,
    zoom_key: object = "",
    left: int = 62,
    **layout: Any,
) -> Figure:
    """Zoom is kept for as long as `zoom_key` stays the same."""
    legend = layout.get("showlegend", False)
    return {
        "data": list(traces),
        "layout": {
            "height": height,
            "uirevision": f"view {zoom_key}",
            "margin": {"l": left, "r": 14, "t": 34 if legend else 14, "b": 44},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": GREY},
            "paper_bgcolor": CLEAR,
            "plot_bgcolor": CLEAR,
            "showlegend": False,
            "legend": {
                "orientation": "h",
                "x": 0,
                "y": 1,
                "yanchor": "bottom",
                "traceorder": "normal",
            },
            "hoverlabel": {"bgcolor": "#22262e", "bordercolor": GREY, "font": {"color": "#fff"}},
            "modebar": {"color": GREY, "activecolor": BLUE},
            **layout,
        },
    }


def empty(message: str) -> Figure:
    note = {"text": message, "showarrow": False, "font": {"size": 13}}
    hidden = {"visible": False}
    return figure([], 130, "empty", 14, annotations=[note], xaxis=hidden, yaxis=hidden)


def dashed_line(along: str, at: float, title: str, *, under: bool = False) -> dict[str, Any]:
    """A dashed line across a plot, at a value of the axis `along`.

    The title is on the side of higher values, or of lower ones if `under`.
    """
    here, across = ("x", "y") if along.startswith("x") else ("y", "x")
    return {
        "type": "line",
        f"{here}ref": along,
        f"{across}ref": f"{across}{along[1:]} domain",
        f"{here}0": at,
        f"{here}1": at,
        f"{across}0": 0,
        f"{across}1": 1,
        "line": {"color": GREY, "width": 1, "dash": "dash"},
        "label": {
            "text": title,
            "textposition": "end" if here == "x" else "start",
            "textangle": 0,
            "xanchor": "right" if here == "x" and under else "left",
            "yanchor": "top" if here == "x" or under else "bottom",
            "font": {"size": 11, "color": GREY},
        },
    }
