"""Where a step's time goes, and how much each layer contributes for its time."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradsift.advisor.analysis.kernels import Bound
from gradsift.advisor.analysis.layers import ModuleTime
from gradsift.advisor.analysis.step_time import StepTime
from gradsift.dashboard.figures import base
from gradsift.dashboard.figures.base import Figure, numbers
from gradsift.records import ancestors, label
from gradsift.units import milliseconds

PHASES = {
    "forward": ("forward", base.ORANGE),
    "input_grad": ("input gradient", base.BLUE),
    "weight_grad": ("weight gradient", base.SKY),
    "optimizer": ("optimizer", base.GREEN),
}
_PARTS = {
    "data": base.PINK,
    "forward": base.ORANGE,
    "backward": base.BLUE,
    "communication": base.RUST,
    "optimizer": base.GREEN,
}
_BOUNDS = {"compute": base.BLUE, "bandwidth": base.ORANGE, None: base.GREY}
_MODULE, _BACKWARD = "#5c6478", "#1f5fa3"
# A box under this share of the step is too thin to see, even after zooming in once.
_VISIBLE = 0.0005
# From this share, a box has room to show it.
_WIDE = 0.1
_MOST_BOXES = 400


def bars(values: Mapping[str, tuple[float, str, str]], title: str, **axis: Any) -> Figure:
    """By name: the length, the colour, and the text beside it."""
    rows, left = base.name_axis(list(values), len(values))
    lengths, colours, texts = map(list, zip(*values.values(), strict=True))
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": numbers(lengths),
        "y": [base.text(name) for name in values],
        "marker": {"color": colours, "cornerradius": 3},
        "text": texts,
        "textposition": "outside",
        "cliponaxis": False,
        "hovertemplate": "%{y}: %{text}<extra></extra>",
    }
    low, high = min(0, *lengths), max(0, *lengths)
    room = 0.3 * (high - low or 1)
    across = base.axis(title, range=[low - room * (low < 0), high + room], **axis)
    height = 64 + len(values) * (38 if len(values) < 7 else 24)
    return base.figure([trace], height, left=left, xaxis=across, yaxis=rows, bargap=0.35)


def step_parts(time: StepTime | None) -> Figure:
    if time is None or time.step_ms <= 0:
        return base.empty("No step has been stored yet.")
    parts = time.parts()
    rest = "other" if "backward" in parts else "forward and backward"
    parts[rest] = max(0.0, time.step_ms - sum(parts.values()))
    values = {
        name: (ms, _PARTS.get(name, base.GREY), f"{milliseconds(ms)} · {ms / time.step_ms:.0%}")
        for name, ms in parts.items()
    }
    found = bars(values, "ms per step")
    found["layout"]["margin"]["r"] = 60  # On a phone, a bar's text needs more than its share.
    return found


def icicle(times: Mapping[str, ModuleTime], top: str, step_ms: float, *, by_phase: bool) -> Figure:
    """By phase and then module, or by module with each one's own phases last."""
    if not times:
        return base.empty(
            "No module has been timed in this run. The notes on the overview say why."
        )
    totals: dict[tuple[str, ...], float] = defaultdict(float)
    looks: dict[tuple[str, ...], tuple[str, str, str]] = {
        (): (top, top, _MODULE),
        ("/backward",): ("backward", "the backward pass", _BACKWARD),
    }
    for module, time in times.items():
        chain = list(ancestors(module))[-2::-1]
        for phase, (title, colour) in PHASES.items():
            phases = ("/backward", f"/{phase}") if phase.endswith("_grad") else (f"/{phase}",)
            path = (*phases, *chain) if by_phase else (*chain, f"/{phase}")
            for depth in range(len(path) + 1):
                key = path[:depth]
                totals[key] += getattr(time, phase)
                if key not in looks and depth == (len(phases) if by_phase else len(path)):
                    looks[key] = (
                        title,
                        f"{title} of {label(module)}" * (not by_phase) or title,
                        colour,
                    )
                elif key not in looks:
                    above, _, name = key[-1].rpartition(".")
                    short = (
                        f"{above.rpartition('.')[2]}.{name}" if above and name.isdecimal() else name
                    )
                    looks[key] = short, key[-1], colour if by_phase else _MODULE
    shown = [key for key, ms in totals.items() if ms >= _VISIBLE * totals[()]]
    # Each box costs Plotly half a millisecond, so a large model's deepest levels are left out.
    by_depth = itertools.accumulate(n for _, n in sorted(Counter(map(len, shown)).items()))
    levels = sum(count <= _MOST_BOXES for count in by_depth)
    shown = [key for key in shown if len(key) < levels]
    ids = {key: str(number) for number, key in enumerate(totals)}
    trace = {
        "type": "icicle",
        "ids": [ids[key] for key in shown],
        "parents": [ids[key[:-1]] if key else "" for key in shown],
        "labels": [base.text(looks[key][0]) for key in shown],
        "customdata": [
            [base.text(looks[key][1]), milliseconds(totals[key]), f"{totals[key] / step_ms:.0%}"]
            for key in shown
        ],
        # Each a hair larger than its children's sum, which rounding could otherwise exceed.
        "values": [round(totals[key] * (1 - 1e-4 * len(key)), 8) for key in shown],
        "branchvalues": "total",
        "sort": False,
        "tiling": {"orientation": "v", "pad": 1},
        "marker": {"colors": [looks[key][2] for key in shown], "line": {"width": 0}},
        "leaf": {"opacity": 1},
        "outsidetextfont": {"color": "#fff"},
        "pathbar": {"visible": False},
        "texttemplate": [
            "%{label}<br>%{customdata[1]}"
            + " · %{customdata[2]}" * (totals[key] >= _WIDE * step_ms)
            for key in shown
        ],
        "textposition": "middle center",
        "hovertemplate": "%{customdata[0]}<br>%{customdata[1]}, %{customdata[2]} of a step"
        "<extra></extra>",
    }
    return base.figure(
        [trace],
        min(520, 58 * levels),
        (top, by_phase),
        margin=dict.fromkeys("lrtb", 0),
        uniformtext={"minsize": 10, "mode": "hide"},
    )


def kernel_bars(kernels: Sequence[tuple[str, float, Bound | None]], step_ms: float) -> Figure:
    if not kernels:
        return base.empty("No kernel has been timed in this run.")
    values = {
        name: (ms / step_ms, _BOUNDS[bound], f"{ms / step_ms:.1%}") for name, ms, bound in kernels
    }
    found = bars(values, "share of a step", tickformat=".0%")
    across = found["layout"]["xaxis"]
    across["range"][1] = max(across["range"][1], 0.13)
    found["layout"]["shapes"] = [base.dashed_line("x", 0.1, "")]
    return found


class Contribution(NamedTuple):
    """What a layer, or a group of layers, costs and how much it lowers the loss."""

    name: str
    #: Its shares of the backward time and of the loss decrease.
    time_share: float
    loss_share: float


def poor_contributors(points: Sequence[Contribution]) -> list[Contribution]:
    """Those in the slower half whose loss share is under half their time share, worst first."""
    usual = statistics.median(one.time_share for one in points) if points else 0.0
    found = (
        one for one in points if one.time_share >= usual and one.loss_share < one.time_share / 2
    )
    return sorted(found, key=lambda one: one.loss_share - one.time_share)


def contributions(points: Sequence[Contribution], links: Mapping[str, str]) -> Figure:
    if not points:
        return base.empty("This chart needs layer timings, and updates that lowered the loss.")
    poor = poor_contributors(points)
    time_shares = [one.time_share for one in points]
    # Logarithmic axes have no zero, so a share of next to nothing lies along the bottom.
    floor = min(time_shares) / 10

    def dots(
        members: Sequence[Contribution], name: str, colour: str, symbol: str
    ) -> dict[str, Any]:
        symbols = ["triangle-down-open" if one.loss_share < floor else symbol for one in members]
        return {
            "type": "scatter",
            "name": name,
            "mode": "markers",
            "ids": [base.text(one.name) for one in members],
            "x": numbers([one.time_share for one in members], 3),
            "y": numbers([max(one.loss_share, floor) for one in members], 3),
            "customdata": numbers([one.loss_share for one in members], 3),
            "marker": {"color": colour, "size": 9, "opacity": 0.8, "symbol": symbols},
            "hovertemplate": (
                "%{id}<br>%{x:.2%} of the layers' backward time<br>"
                "%{customdata:.2%} of the loss decrease<extra></extra>"
            ),
        }

    ends = numbers(np.geomspace(min(time_shares) / 1.3, max(time_shares) * 1.3, 12))
    even = {
        "type": "scatter",
        "name": "equal shares",
        "mode": "lines",
        "x": ends,
        "y": ends,
        "line": {"color": base.GREY, "width": 1, "dash": "dash"},
        "hoverinfo": "skip",
    }
    flagged = set(poor)
    others = [one for one in points if one not in flagged]
    return base.figure(
        [
            dots(poor, "slow, and contributes little", base.RUST, "diamond"),
            dots(others, "others", base.BLUE, "circle"),
            even,
        ],
        380,
        left=74,
        showlegend=True,
        xaxis=base.axis(
            "share of the layers' backward time",
            tickformat="~%",
            **base.scale(time_shares, ratios=True),
        ),
        yaxis=base.axis(
            "share of the loss decrease",
            tickformat="~%",
            **base.scale([max(one.loss_share, floor) for one in points], ratios=True),
        ),
        meta={"links": {base.text(one.name): links.get(one.name) for one in points}},
    )


def heads(similarity: Mapping[str, tuple[float, float]], links: Mapping[str, str]) -> Figure:
    """By layer: the mean and the largest cosine between two heads' gradients."""
    if not similarity:
        return base.empty("No attention layer's heads have been measured here.")
    rows, left = base.name_axis(list(similarity), 22)
    traces = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": name,
            "x": numbers([pair[part] for pair in similarity.values()], 3),
            "y": [base.text(layer) for layer in similarity],
            "marker": {"color": colour, "size": 9, "symbol": symbol},
            "hovertemplate": f"%{{y}}<br>{name}: %{{x:.2f}}<extra></extra>",
        }
        for part, (name, colour, symbol) in enumerate(
            [
                ("mean over pairs", base.BLUE, "circle"),
                ("most similar pair", base.ORANGE, "diamond"),
            ]
        )
    ]
    lowest = min(0.0, *(mean for mean, _ in similarity.values()))
    return base.figure(
        traces,
        380,
        left=left,
        showlegend=True,
        xaxis=base.axis("cosine between heads' gradients", range=[lowest - 0.05, 1.08]),
        yaxis=rows | {"showgrid": True, "gridcolor": base.FAINT},
        shapes=[base.dashed_line("x", 0.9, "similar", under=True)],
        meta={"links": {base.text(layer): links.get(layer) for layer in similarity}},
    )
