"""The loss and the gradient's norm by step, and the layers that led at any one step."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from dash import html

from gradsift.advisor.analysis.loss_trend import loss_curve
from gradsift.advisor.analysis.spikes import Rises, rises_at
from gradsift.advisor.findings.gradients import spike_in_words
from gradsift.dashboard.evidence import findings
from gradsift.dashboard.evidence.layer_choice import only_switch
from gradsift.dashboard.evidence.tables import NameColumn, cell
from gradsift.dashboard.figures import base, thinning
from gradsift.dashboard.figures.lines import Line
from gradsift.dashboard.figures.thinning import Span
from gradsift.dashboard.figures.timeline import Mark, Panel, timeline
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, column, hint, shown
from gradsift.records import Finding, Series, some_of

_MOST_LISTED = 24
_SCALES = {"auto": None, "linear": False, "log": True}
_COLUMNS = [
    column("role", "At this step", minWidth=150),
    column("norm", "Gradient norm", ".2e", minWidth=124),
    column("usual", "Usual norm", ".2e", minWidth=110),
    column("rise", "Times the usual", ",.1f", minWidth=130),
]


def scale_control(builder: PageBuilder) -> tuple[bool | None, Any]:
    """Whether the scale is to be logarithmic. None leaves that to the values."""
    scale, select = builder.select("scale", "Scale", {key: key for key in _SCALES}, "auto", 90)
    return _SCALES[scale], select


def marks_of(run: CachedRun, span: Span | None) -> list[Mark]:
    """The spikes, and the first step of each stretch in which a value is NaN or infinite."""
    low, high = span or (-math.inf, math.inf)
    broken = [one.steps[one.nonfinite()[:, 0]] for one in (loss_curve(run.data), run.total_norms)]
    events = [one.step for one in run.data.events if one.kind == "nonfinite"]
    steps = np.concatenate([*broken, np.array(events, np.int64)])
    known = np.union1d(run.total_norms.steps, steps)
    known = known[thinning.within(known, span)]
    stretches = thinning.stretches(known, np.isin(known, steps))
    marks = [Mark(int(known[first]), "NaN or infinite") for first, _ in stretches]
    marks += [Mark(one.step, "spike") for one in run.report.spikes]
    return sorted(one for one in marks if low <= one.step <= high)


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    finding, span = findings.asked_for(builder, run), builder.zoom("timeline")
    log, scale = scale_control(builder)
    in_view = marks_of(run, span)
    step = _chosen_step(builder, run, finding, in_view)
    figure = base.empty("No step has been stored yet.")
    if run.data.steps:
        figure = timeline(_panels(run, log), in_view, span, step)
        figure["layout"]["meta"]["picks"] = "step"
    listed = [
        builder.changes(f"{one.kind} at {one.step:,}", "pill", step=one.step)
        for one in in_view[:_MOST_LISTED]
    ]
    if len(in_view) > _MOST_LISTED:
        listed.append(html.Span(f"These are the first of {len(in_view):,}. Zoom in for others."))
    content = [
        *findings.repeated(builder, run),
        card(
            "Loss and gradient norm",
            builder.chart("timeline", figure),
            builder.text("marks", *listed, kind="controls"),
            hint(
                "Click a step to see which layers led. A long run shows the highest and lowest of "
                "each stretch of steps, and zooming in shows more. The loss is the number that "
                "`backward()` was called on."
            ),
            controls=[scale],
        ),
    ]
    if builder.offline and step is None:
        return content
    return [*content, _step_card(builder, run, step, finding)]


def _chosen_step(
    builder: PageBuilder, run: CachedRun, finding: Finding | None, marks: Sequence[Mark]
) -> int | None:
    """The stored step that is nearest to the one in the address, or else the first that is odd."""
    steps = run.data.steps
    try:
        wanted = int(builder.query["step"])
    except (KeyError, ValueError):
        if finding is None and not marks:
            return None
        wanted = finding.first_step if finding else marks[0].step
    row = bisect.bisect(steps, wanted, key=lambda one: one.step)
    near = (one.step for one in steps[max(0, row - 1) : row + 1])
    return min(near, key=lambda step: abs(step - wanted), default=None)


def _panels(run: CachedRun, log: bool | None) -> dict[str, Panel]:
    def line(name: str, series: Series, colour: str) -> Line:
        rows = series.measured[:, 0]
        return Line(name, series.steps[rows], series.values[rows, 0], colour)

    data, panels = run.data, {}
    if len((losses := loss_curve(data)).steps):
        panels["loss"] = Panel([line("loss", losses, base.BLUE)], 150, log)
    norms = [line("gradient norm", run.total_norms, base.ORANGE)]
    if len(data.series["grad_norm_before_clip"].steps):
        after = line("after clipping", run.clipped_norms, base.GREEN)
        norms = [norms[0]._replace(name="before clipping"), after]
    panels["gradient norm"] = Panel(norms, 150, log)
    if len((rates := run.step_column("lr")).steps):
        panels["learning rate"] = Panel(
            [line("learning rate", rates, base.GREY)], 76, log=False, from_zero=True
        )
    return panels


def _step_card(
    builder: PageBuilder, run: CachedRun, step: int | None, finding: Finding | None
) -> Any:
    names = NameColumn("layer", "Layer", run.data.model.layers)
    only, switch = only_switch(builder, finding)
    rises = None if step is None else rises_at(run.data, step)
    said: list[Any] = [html.P("Click a step in the chart above.", className="soft")]
    rows = []
    if step is not None and rises is not None:
        said = [_figures(builder, run, step), html.P(_in_words(run, step, rises))]
        flagged = finding.layers if finding else ()
        key = findings.key_of(run, finding) if finding else None
        rows = [
            row
            | names.cells(layer)
            | {"href": builder.links.layer(run.info.id, layer, finding=key)}
            for layer, row in _rows(rises, flagged).items()
            if not only or layer in flagged
        ]
    return card(
        "The layers at one step",
        builder.text("step", *said, kind="spaced"),
        # A click changes its rows, but not its height.
        builder.grid(
            "leaders",
            [names.links, *_COLUMNS],
            rows,
            8,
            fewest_rows=min(8, len(run.data.model.layers)),
        ),
        hint(
            "The norms are from before any clipping. A layer's usual norm is its median over the "
            "16 steps before. A layer leads if its norm is among the largest, and has at least "
            "doubled."
        ),
        controls=[switch],
    )


def _figures(builder: PageBuilder, run: CachedRun, step: int) -> Any:
    def value(series: Series) -> str | None:
        at = series.at(np.array([step]))
        return shown(at.values.item(), ".3g") if at.measured.item() else None

    steps = run.total_norms.steps
    neighbours = {"Previous step": steps[steps < step][-1:], "Next step": steps[steps > step][:1]}
    moves = [
        builder.changes(k, "button", step=to.item()) for k, to in neighbours.items() if len(to)
    ]
    figures = {
        "Step": f"{step:,}",
        "Loss": value(loss_curve(run.data)),
        "Gradient norm": value(run.total_norms),
    }
    return widgets.row(widgets.tiles(figures), widgets.row(*moves), kind="spread")


def _in_words(run: CachedRun, step: int, rises: Rises) -> str:
    if broken := rises.broken():
        return (
            f"The gradient is NaN or infinite in {len(broken):,} of {len(rises.layers):,} layers. "
            f"The one nearest to the loss is {some_of(broken[:1])}."
        )
    for spike in run.report.spikes:
        if spike.step <= step < (spike.recovered_at or spike.step + 1):
            none = "" if spike.layers else " No layer's gradient rose with it."
            return spike_in_words(spike) + none
    leaders = rises.leaders()
    return (
        f"No spike begins here. {some_of(leaders)} rose most."
        if leaders
        else "No spike begins here, and no layer leads."
    )


def _rows(rises: Rises, flagged: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The layers with something to say first, and then the largest norms."""
    roles = dict.fromkeys(flagged, "in the finding")
    roles |= dict.fromkeys(rises.leaders(), "leads") | dict.fromkeys(
        rises.broken(), "NaN or infinite"
    )
    rows: dict[str, dict[str, Any]] = {
        layer: {"key": f"/{layer}", "role": role, "norm": None, "usual": None, "rise": None}
        for layer, role in roles.items()
    }
    for n in np.argsort(-rises.now.values, kind="stable").tolist():
        layer, now, usual = rises.layers[n], float(rises.now.values[n]), float(rises.usual[n])
        if rises.now.measured[n]:
            rows[layer] = rows.get(layer, {"key": f"/{layer}", "role": ""}) | {
                "norm": cell(now),
                "usual": cell(usual) or None,
                "rise": cell(now / usual) if usual and np.isfinite(now) else None,
            }
    return rows
