"""Which layers' backward work is redundant: by step, against its cost, and among heads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dash import html

from gradsift.advisor.analysis.layers import medians, representative_steps
from gradsift.dashboard.evidence import findings, layer_map, quantities
from gradsift.dashboard.evidence.layer_choice import LayerChoice
from gradsift.dashboard.evidence.tables import NameColumn, cell
from gradsift.dashboard.figures import costs
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, column, hint
from gradsift.records import HEADS, label

_COLUMNS = [
    column("elements", "Elements", ","),
    column("backward_ms", "Backward (ms)", ",.2f", minWidth=124),
    column("progress", "Loss decrease", ".1%", minWidth=120),
    column("redundancy", "Redundancy", ".0%", minWidth=112),
    column("zero_rows", "Zero rows", ".0%"),
    column("grad_norm", "Gradient norm", ".1e", minWidth=124),
    column("cosine", "Cosine", ".2f"),
    column("update_ratio", "Update ratio", ".1e", minWidth=112),
]


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    drawn = quantities.of_gradients()
    titles = {name: labels.title for name, labels in drawn.items()}
    name, pick = builder.select("statistic", "Statistic", titles, "grad_norm", 190)
    choice = LayerChoice(builder, run, "redundancy")
    members = choice.groups(run.data.model.columns_by_layer())
    links = {title: choice.link(layers, title) for title, layers in members.items()}
    names = NameColumn("layer", "Layer", (one.layer for one in run.layers))
    table = builder.links.to("api", "runs", run.info.id, "tables", "gradients.csv")
    return [
        *findings.repeated(builder, run),
        card(
            "Layers in execution order, by step",
            *layer_map.chart(builder, run, choice, name, drawn[name]),
            controls=[pick, *choice.controls],
        ),
        widgets.row(
            _contributions(builder, run, members, links),
            _heads(builder, run, choice),
            kind="wide-first",
        ),
        card(
            "Layers",
            builder.grid("layers", [names.links, *_COLUMNS], _rows(run, choice, names)),
            hint(
                "These are typical values from the later half of the profile. Redundancy is 0% if "
                "a layer's share of the loss decrease is at least its share of backward time. It "
                "rises to 100% if the layer does not lower the loss at all. Modules without "
                "weights of their own, such as attention, come last. Leaving out zero rows is an "
                "exact saving, while skipping a redundant layer may cost quality."
            ),
            controls=[builder.link("Every step as CSV", table, "button", download="")],
        ),
    ]


def _contributions(
    builder: PageBuilder, run: CachedRun, members: Mapping[str, list[str]], links: Mapping[str, str]
) -> Any:
    known = {one.layer: one for one in run.layers if one.backward_ms and one.progress is not None}
    total = sum(one.backward_ms or 0.0 for one in run.layers if one.elements)
    points = [
        costs.Contribution(
            title,
            sum(one.backward_ms or 0.0 for one in found) / total,
            sum(one.progress or 0.0 for one in found),
        )
        for title, layers in members.items()
        if (found := [known[layer] for layer in layers if layer in known])
    ]
    named: list[Any] = []
    for one in costs.poor_contributors(points)[:3]:
        name = builder.link(label(one.name), links[one.name])
        named += [", " if named else " The largest shortfalls are in ", name]
    reading = (
        "A layer below the dashed line has a smaller share of the loss decrease than of the "
        "backward time. A ▽ marks a value too low for the chart."
    )
    return card(
        "Backward time against loss decrease",
        builder.chart("contributions", costs.contributions(points, links)),
        builder.text("contributions-hint", html.P([reading, *named]), kind="hint"),
    )


def _heads(builder: PageBuilder, run: CachedRun, choice: LayerChoice) -> Any:
    data = run.data
    if not data.series[HEADS[0]].measured.any():
        return None
    means, largest = (
        medians(data.series[name].values[representative_steps(data, data.series[name])])
        for name in HEADS
    )
    chosen = set(choice.chosen(data.model.modules))
    similarity = {
        module: (mean, most)
        for module, mean, most in zip(data.model.modules, means, largest, strict=True)
        if mean is not None and most is not None and module in chosen
    }
    links = {module: choice.link([module]) for module in similarity}
    return card(
        "Attention heads",
        widgets.wide(builder.chart("heads", costs.heads(similarity, links))),
        hint(
            "Heads whose gradients point the same way (a cosine near 1) are learning much the same "
            "thing, so fewer heads may be enough."
        ),
    )


def _rows(run: CachedRun, choice: LayerChoice, names: NameColumn) -> list[dict[str, Any]]:
    chosen = set(choice.chosen(one.layer for one in run.layers))
    return [
        {"key": f"/{one.layer}", "href": choice.link([one.layer])}
        | names.cells(one.layer)
        | {column["field"]: cell(getattr(one, column["field"])) for column in _COLUMNS}
        for one in sorted(run.layers, key=lambda one: not one.trains)
        if one.layer in chosen
    ]
