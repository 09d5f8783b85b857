"""The modules' outputs and the memory that they save, by depth and by step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from dash import html

from gradsift.dashboard.evidence import findings, layer_map
from gradsift.dashboard.evidence.layer_choice import LayerChoice
from gradsift.dashboard.evidence.quantities import ACTIVATIONS, by_group
from gradsift.dashboard.evidence.tables import NameColumn, cell
from gradsift.dashboard.figures import depth
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, column, hint
from gradsift.records import DEAD_AFTER, RunData
from gradsift.units import size

_COLUMNS = [
    column("mean", "Mean", ".2e"),
    column("std", "Deviation", ".2e"),
    column("abs_max", "Largest", ".2e"),
    column("zero_share", "Zeros", ".0%", minWidth=72),
    column(DEAD_AFTER, "Dead units", ".0%", minWidth=100),
    column("saved_bytes", "Saved (MB)", ",.3f", minWidth=104),
]


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    data, repeated = run.data, findings.repeated(builder, run)
    if not (measured := [name for name in ACTIVATIONS if len(data.series[name].steps)]):
        why = builder.text("why", html.P(widgets.prose(_why_none(data))))
        return [*repeated, widgets.message("No activations", why)]
    titles = {name: ACTIVATIONS[name].title for name in measured}
    quantity, pick = builder.select("statistic", "Statistic", titles, measured[0], 210)
    choice, labels = LayerChoice(builder, run, "activations"), ACTIVATIONS[quantity]
    step, pick_step = _step(builder, data, choice, quantity)
    first = int(data.series[quantity].steps[0])
    members = choice.groups(layer_map.rows_of(run, quantity))
    series = by_group(data, quantity, list(members.values()))
    readings = {one: series.at(np.array([one])).values[0] for one in (first, step)}
    marked = choice.flagged(members)
    along = depth.by_depth(list(members), readings, labels, _links(choice, members), marked)
    return [
        *repeated,
        card(
            "By depth",
            widgets.wide(builder.chart("by-depth", along)),
            builder.text(
                "depth-hint",
                hint(
                    f"{labels.description} A module comes after those inside it, and one without "
                    "weights comes where the model defines it. The grey line is the first reading. "
                    "Click a point for its layer."
                ),
            ),
            controls=[pick, pick_step, *choice.controls],
        ),
        card("By layer and step", *layer_map.chart(builder, run, choice, quantity, labels)),
        _memory(builder, run, choice, step),
        _table(builder, run, choice, step),
    ]


def _why_none(data: RunData) -> str:
    if data.info.detail == "light":
        return 'A light profile reads no activations. Profile with `detail="standard"`.'
    if not data.steps:
        return "No step has been stored yet."
    if data.model.compiled:
        return "gradsift does not read the activations of a compiled or scripted model."
    return "None were read in this run. Version 0.1.0 of gradsift did not store any."


def _step(
    builder: PageBuilder, data: RunData, choice: LayerChoice, quantity: str
) -> tuple[int, Any]:
    """One of the readings: at first, the one that a finding names, or else the latest."""
    steps = [str(step) for step in data.series[quantity].steps.tolist()]
    named = str(choice.finding.first_step) if choice.finding else ""
    choices = {"latest": "latest"} | {step: step for step in steps}
    step, select = builder.select(
        "step", "Step", choices, named if named in steps else "latest", 96
    )
    builder.redraw_on.append(named)
    return int(steps[-1] if step == "latest" else step), select


def _links(choice: LayerChoice, members: Mapping[str, list[str]]) -> dict[str, str]:
    return {title: choice.link(layers, title) for title, layers in members.items()}


def _nearest_reading(data: RunData, step: int) -> int:
    steps = data.series["std"].steps
    return int(steps[np.abs(steps - step).argmin()]) if len(steps) else step


def _memory(builder: PageBuilder, run: CachedRun, choice: LayerChoice, step: int) -> Any:
    report, memory = run.report, run.report.memory
    members = choice.groups(layer_map.rows_of(run, "saved_bytes"))
    series = by_group(run.data, "saved_bytes", list(members.values()))
    saved = series.at(np.array([_nearest_reading(run.data, step)])).values[0]
    so_far = depth.saved_so_far(list(members), saved, _links(choice, members))
    sizes = memory and {
        "Peak": memory.peak,
        "Weights": memory.weights,
        "Gradients": memory.gradients,
        "Optimizer's state": memory.optimizers,
        "Saved for the backward pass": memory.saved,
    }
    figures: dict[str, str | None] = {name: size(count) for name, count in (sizes or {}).items()}
    if report.freed_bytes and not report.is_sick:
        figures["Freed by the recommended policy"] = size(report.freed_bytes)
    return card(
        "Memory",
        builder.text("memory", widgets.tiles(figures)),
        widgets.wide(builder.chart("saved", so_far)),
        hint(
            "The figures are for the whole model, at the step with the highest peak, and without "
            "temporary tensors. The chart adds up what the chosen layers save at the chosen step. "
            "A steep stretch is where gradient checkpointing would free most."
        ),
    )


def _table(builder: PageBuilder, run: CachedRun, choice: LayerChoice, step: int) -> Any:
    data, at = run.data, np.array([_nearest_reading(run.data, step)])
    places = {name: place for place, name in enumerate(data.model.modules)}
    cells = {}
    for field in (one["field"] for one in _COLUMNS):
        row = data.series[field].at(at)
        values = (row.values[0] / (1e6 if field == "saved_bytes" else 1)).tolist()
        cells[field] = [
            cell(v) if m else None for v, m in zip(values, row.measured[0], strict=True)
        ]
    names = NameColumn("layer", "Module", data.model.modules)
    rows = [
        {"key": f"/{name}", "href": choice.link([name])}
        | names.cells(name)
        | {field: values[places[name]] for field, values in cells.items()}
        for name in choice.chosen(layer_map.rows_of(run, "std"))
    ]
    table = builder.links.to("api", "runs", run.info.id, "tables", "activations.csv")
    return card(
        "Each module's output",
        builder.grid("outputs", [names.links, *_COLUMNS], rows),
        hint("These are from the chosen step. Dead units are those of the ReLU after a layer."),
        controls=[builder.link("Every reading as CSV", table, "button", download="")],
    )
