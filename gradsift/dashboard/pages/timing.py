"""Where the time goes: over the module tree, by module, by kernel and by step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from dash import html

from gradsift.advisor.analysis import ranks
from gradsift.advisor.analysis.layers import ModuleTime
from gradsift.dashboard.evidence import findings, kernels
from gradsift.dashboard.evidence.layer_choice import LayerChoice
from gradsift.dashboard.evidence.quantities import STEP_COLUMNS
from gradsift.dashboard.evidence.tables import NameColumn, cell
from gradsift.dashboard.figures import base, costs, lines
from gradsift.dashboard.figures.base import Figure
from gradsift.dashboard.figures.thinning import Span
from gradsift.dashboard.figures.timeline import step_line
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, column, hint, shown
from gradsift.records import Finding, ancestors
from gradsift.units import milliseconds

_WAITS = {
    "communication": ("communication_ms", base.RUST),
    "wait for the slowest rank": ("lag_ms", base.SKY),
}
_EAGER = (
    "The model is compiled, so its layers were timed in extra eager passes. Their times are scaled "
    "to add up to the compiled forward and backward passes. A layer that the compiler fuses with "
    "its neighbours, such as a norm, takes less time than it shows here. Kernels are not timed."
)
_MODULE_COLUMNS = [
    column("backward", "Backward (ms)", ",.2f", minWidth=124),
    column("share", "Step share", ".1%", minWidth=100),
    column("input_grad", "Input gradient", ",.2f", minWidth=124),
    column("weight_grad", "Weight gradient", ",.2f", minWidth=132),
    column("forward", "Forward", ",.2f"),
    column("optimizer", "Optimizer", ",.2f"),
]


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    choice = LayerChoice(builder, run, "timing")
    cards = {
        "ranks": _ranks(builder, run, choice.finding),
        "tree": [_tree(builder, run)],
        "backward_ms": [_modules(builder, run, choice)],
        # A compiled model's real kernels are not timed, so the cards about those would be empty.
        "kernels": []
        if run.time and run.time.layers_timed_eagerly
        else kernels.cards(builder, run),
        "steps": [_steps(builder, run, choice.finding)],
    }
    # A finding's evidence comes first. The card on ranks does in any case.
    asked = builder.query.get("statistic") if choice.finding else None
    first = cards.pop("steps" if asked in STEP_COLUMNS else asked or "", [])
    builder.redraw_on.append(choice.finding and choice.finding.kind)
    return [
        *findings.repeated(builder, run),
        *first,
        *(one for own in cards.values() for one in own),
    ]


def _tree(builder: PageBuilder, run: CachedRun) -> Any:
    orders = {"phase": "phase, then module", "module": "module, then phase"}
    order, pick = builder.select("order", "Split by", orders, "phase")
    times, time = run.module_times, run.time
    holders = {above: above for name in times for above in list(ancestors(name))[-2:0:-1]}
    top, within = builder.select("within", "Within", {" ": "the whole model"} | holders, " ", 220)
    if top in holders:
        inside = ((name, time) for name, time in times.items() if top in ancestors(name))
        times = {name[len(top) + 1 :]: time for name, time in inside}
    step_ms = time.step_ms if time and time.step_ms > 0 else 1.0
    tree = costs.icicle(times, holders.get(top, run.info.model), step_ms, by_phase=order == "phase")
    reading = (
        "A box's width is its time in a typical step, and its share is of the whole step. Click a "
        "box to zoom in, and click the top box to go back. Freezing a layer saves the time of its "
        "weight gradient. The time of its input gradient is saved only if every layer before it is "
        "frozen too."
    )
    figures = {
        "A typical step": milliseconds(time.step_ms) if time else None,
        "Backward share of a step": shown(time.backward_share if time else None, ".0%"),
    }
    eager = time is not None and time.layers_timed_eagerly
    return card(
        "Time over the module tree" + ", timed eagerly" * eager,
        builder.text("step-time", widgets.tiles(figures)),
        builder.text("eager", html.P(_EAGER), kind="spaced") if eager else None,
        builder.chart("icicle", tree),
        hint(reading, {phase: title for phase, (title, _) in costs.PHASES.items()}),
        controls=[within, pick],
    )


def _modules(builder: PageBuilder, run: CachedRun, choice: LayerChoice) -> Any:
    times, step_ms = run.module_times, run.time.step_ms if run.time else 0.0
    members = choice.groups(filter(times.__contains__, run.data.model.modules))
    names = NameColumn("layer", "Module", dict.fromkeys([*times, *members]))
    rows = []
    for title, modules in members.items():
        time = ModuleTime(*map(sum, zip(*(times[one] for one in modules), strict=True)))
        if time.backward:
            figures = time._asdict() | {"share": time.backward / step_ms if step_ms > 0 else None}
            rows.append(
                {"key": f"/{title}", "href": choice.link(modules, title)}
                | names.cells(title)
                | {name: cell(value) for name, value in figures.items()}
            )
    rows.sort(key=lambda row: -float(row["backward"]))
    return card(
        "Modules by backward time",
        builder.grid("modules", [names.links, *_MODULE_COLUMNS], rows, 8),
        hint(
            "These are each module's own milliseconds in a typical step, without those of the "
            "modules inside it. So attention's row has its scores and its softmax, and its "
            "projections have rows of their own."
        ),
        controls=choice.controls,
    )


def _steps(builder: PageBuilder, run: CachedRun, finding: Finding | None) -> Any:
    titles = {name: title for name, (title, _) in STEP_COLUMNS.items()}
    name, pick = builder.select("statistic", "Value", titles, "wall_ms")
    unit = STEP_COLUMNS[name][1]
    colours = {"wall_ms": base.GREY} if unit == "ms" else {}
    drawn = {titles[one]: (one, colour) for one, colour in (colours | {name: base.BLUE}).items()}
    return card(
        "Step by step",
        builder.chart("steps", _curves(run, drawn, unit, builder.zoom("steps"), finding)),
        hint("The steps that gradsift traced are left out, because tracing slows them."),
        controls=[pick],
    )


def _curves(
    run: CachedRun,
    columns: Mapping[str, tuple[str, str]],
    unit: str,
    span: Span | None,
    finding: Finding | None,
) -> Figure:
    """By each line's name: its column of the `steps` table, and its colour."""
    traced, drawn = run.step_column("traced"), []
    for name, (field, colour) in columns.items():
        series = run.step_column(field)
        if (rows := np.isin(series.steps, traced.steps[traced.values[:, 0] == 0])).any():
            drawn.append(lines.Line(name, series.steps[rows], series.values[rows, 0], colour))
    if not drawn:
        return base.empty("This has not been measured in any step so far.")
    figure = lines.curves(drawn, "step", unit, height=250, span=span, log=False)
    if finding is not None:
        figure["layout"]["shapes"].append(step_line(finding.first_step))
    return figure


def _ranks(builder: PageBuilder, run: CachedRun, finding: Finding | None) -> list[Any]:
    if (said := ranks.describe(run.data)) is None:
        return []
    figure = _curves(run, _WAITS, "ms", builder.zoom("waits"), finding)
    return [
        card(
            "Waiting for other ranks",
            builder.text("ranks", html.P(said), kind="spaced"),
            builder.chart("waits", figure),
            hint(
                "Communication is the time that every rank waits for collective operations. The "
                "faster ranks also wait for the slowest one to arrive."
            ),
        )
    ]
