"""Values along the forward pass, from the model's first module to its last."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradsift.dashboard.figures import base, thinning
from gradsift.dashboard.figures.base import Figure, numbers
from gradsift.dashboard.figures.names import shortened
from gradsift.records import Floats, Integers
from gradsift.statistics.labels import Labels
from gradsift.units import size

_MOST_POINTS = 400
_MOST_TICKS, _LONGEST_TICK = 6, 20
_ALONG = "modules, in the order of the forward pass"


def by_depth(
    names: Sequence[str],
    readings: Mapping[int, Floats],
    labels: Labels,
    links: Mapping[str, str],
    marked: Sequence[str] = (),
) -> Figure:
    """A line for each step in `readings`. The last stands out, with a ring on `marked` modules."""
    if not names or not readings:
        return base.empty(f"{labels.title} has not been measured here.")
    places, traces = np.arange(len(names)), []
    for number, (step, values) in enumerate(readings.items(), 1):
        known = places[np.isfinite(values)]
        rows = known[thinning.kept(known, values[known], _MOST_POINTS)]
        colour = base.BLUE if number == len(readings) else base.GREY
        traces.append(_points(f"step {step:,}", names, rows, values, colour))
    if len(flagged := known[np.isin(np.array(names)[known], marked)][:_MOST_POINTS]):
        ring = {"color": base.RUST, "size": 11, "symbol": "circle-open", "line": {"width": 2}}
        trace = _points("in the finding", names, flagged, values, base.RUST)
        traces.append(trace | {"mode": "markers", "marker": ring})
    up = (
        {"range": [labels.span[0] - 0.04, labels.span[1] + 0.04]}
        if labels.span
        else base.scale(np.concatenate([one[one != 0] for one in readings.values()]))
    )
    return _figure(traces, base.axis(labels.unit, **up), names, labels.title, links)


def saved_so_far(names: Sequence[str], saved: Floats, links: Mapping[str, str]) -> Figure:
    """The bytes that the forward pass has saved by each module."""
    if not np.nansum(saved):
        return base.empty("No saved tensor has been measured here.")
    own = np.nan_to_num(saved)
    totals = own.cumsum()
    # The largest rises, and the end.
    rows = np.union1d(np.argsort(-own, kind="stable")[:_MOST_POINTS], [len(names) - 1])
    unit, factor = ("GB", 1e9) if totals[-1] >= 1e9 else ("MB", 1e6)
    trace = _points("saved so far", names, rows, totals / factor, base.ORANGE) | {
        "line": {"color": base.ORANGE, "width": 1.4, "shape": "hv"},
        "fill": "tozeroy",
        "fillcolor": "rgba(230,159,0,0.15)",
        "customdata": [[size(own[row]), size(totals[row])] for row in rows],
        "hovertemplate": "%{id}<br>saves %{customdata[0]}, for %{customdata[1]} so far"
        "<extra></extra>",
    }
    return _figure([trace], base.axis(unit, exponentformat="none"), names, unit, links)


def _points(
    title: str, names: Sequence[str], rows: Integers, values: Floats, colour: str
) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": title,
        "ids": [base.text(names[row]) for row in rows],
        "x": (rows + 1).tolist(),
        "y": numbers(values[rows]),
        "line": {"color": colour, "width": 1.4},
        "marker": {"size": 5 if len(rows) < 100 else 3},
        "hovertemplate": f"%{{id}}<br>{title}: %{{y:.3g}}<extra></extra>",
    }


def _figure(
    traces: Sequence[dict[str, Any]],
    up: dict[str, Any],
    names: Sequence[str],
    key: str,
    links: Mapping[str, str],
) -> Figure:
    drawn = {name for trace in traces for name in trace["ids"]}
    ticked = range(0, len(names), math.ceil(len(names) / _MOST_TICKS))
    cut = shortened((names[place] for place in ticked), _LONGEST_TICK)
    ticks = {"tickvals": [n + 1 for n in ticked], "ticktext": [*map(base.text, cut.values())]}
    return base.figure(
        traces,
        300,
        (key, len(names)),
        showlegend=True,
        xaxis=base.axis(_ALONG, tickangle=0, **ticks),
        yaxis=up,
        meta={
            "links": {text: to for one, to in links.items() if (text := base.text(one)) in drawn}
        },
    )
