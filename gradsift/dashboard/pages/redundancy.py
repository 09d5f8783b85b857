"""Which layers' backward work is redundant: by step, against its cost, and among heads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dash import html

from gradsift import statistics
from gradsift.advisor.analysis.groups import GROUPINGS, groups
from gradsift.advisor.analysis.layers import by_layer, medians, representative_steps
from gradsift.dashboard.figures import costs, maps
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, column, hint
from gradsift.records import HEADS, label

_COLUMNS = [
    widgets.link_column("layer", "Layer", 2.6),
    column("elements", "Elements", ","),
    column("backward_ms", "Backward (ms)", ".2f", minWidth=124),
    column("progress", "Share of loss decrease", ".1%", minWidth=172),
    column("redundancy", "Redundancy", ".0%", minWidth=112),
    column("grad_norm", "Gradient norm", ".1e", minWidth=124),
    column("cosine", "Cosine", ".2f"),
    column("update_ratio", "Update ratio", ".1e", minWidth=112),
]


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    data, run_id = run.data, run.info.id
    titles = {statistic.name: statistic.labels.title for statistic in statistics.STATISTICS}
    name, pick = builder.select("statistic", "Statistic", titles, "grad_norm", 190)
    grouping, group = builder.select(
        "group", "Group by", {key: key for key in GROUPINGS}, "layer", 110
    )
    wanted, search = builder.search("filter", "Filter by name", "attn")
    columns = data.model.columns_by_layer()
    matching = [layer for layer in columns if wanted.strip().casefold() in label(layer).casefold()]
    members = groups(data.model, matching, grouping)
    series = by_layer(
        data, name, [[n for one in layers for n in columns[one]] for layers in members.values()]
    )
    links = {
        title: builder.links.layer(run_id, layers[0])
        if len(layers) == 1
        else builder.links.run(run_id, "redundancy", statistic=name, filter=f"{title}.")
        for title, layers in members.items()
        if len(layers) == 1 or grouping == "block"
    }
    labels = statistics.named(name).labels
    reading = labels.description
    if (threshold := labels.threshold) is not None:
        reading += (
            f" The bars show how often a layer is {threshold}, which counts as {threshold.meaning}."
        )
    heat = maps.statistic_map(series, list(members), labels, links, f"{name} {grouping} {wanted}")
    table = builder.links.to("api", "runs", run_id, "tables", "gradients.csv")
    return [
        card(
            "Layers in execution order, by step",
            widgets.row(builder.chart("heat-map", heat), kind="hatched"),
            builder.text(
                "heat-hint",
                hint(
                    f"{reading} A cell that covers several steps or layers shows the most "
                    "extreme value.",
                    keys=widgets.HEAT_KEYS,
                ),
            ),
            controls=[pick, group, search],
        ),
        widgets.row(
            _contributions(builder, run, members, links),
            _heads(builder, run, wanted),
            kind="wide-first",
        ),
        card(
            "Layers",
            builder.grid("layers", _COLUMNS, _rows(builder, run, set(matching))),
            hint(
                "These are typical values from the later half of the profile. Redundancy is 0% if "
                "a layer's share of the loss decrease is at least its share of backward time. It "
                "rises to 100% if the layer does not lower the loss at all."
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
        name = builder.link(label(one.name), links[one.name]) if one.name in links else one.name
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


def _heads(builder: PageBuilder, run: CachedRun, wanted: str) -> Any:
    data = run.data
    if not data.series[HEADS[0]].measured.any():
        return None
    means, largest = (
        medians(data.series[name].values[representative_steps(data, data.series[name])])
        for name in HEADS
    )
    similarity = {
        module: (mean, most)
        for module, mean, most in zip(data.model.modules, means, largest, strict=True)
        if mean is not None and most is not None and wanted.strip().casefold() in module.casefold()
    }
    links = {module: builder.links.layer(run.info.id, module) for module in similarity}
    return card(
        "Attention heads",
        builder.chart("heads", costs.heads(similarity, links)),
        hint(
            "Heads whose gradients point the same way (a cosine near 1) are learning much the same "
            "thing, so fewer heads may be enough."
        ),
    )


def _rows(builder: PageBuilder, run: CachedRun, layers: set[str]) -> list[dict[str, Any]]:
    fields = [one["field"] for one in _COLUMNS[1:]]
    return [
        {
            "key": f"/{one.layer}",
            "layer": label(one.layer),
            "href": builder.links.layer(run.info.id, one.layer),
        }
        | {field: _rounded(getattr(one, field)) for field in fields}
        for one in sorted(run.layers, key=lambda one: not one.trains)
        if one.layer in layers
    ]


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.4g}") if isinstance(value, float) else value
