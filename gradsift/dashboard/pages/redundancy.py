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
from gradsift.dashboard.ui.canvas import Canvas
from gradsift.dashboard.ui.widgets import card, column, hint
from gradsift.records import HEADS, label

_COLUMNS = [
    widgets.link_column("layer", "Layer", 2.6),
    column("elements", "Elements", ","),
    column("backward_ms", "Backward, ms", ".2f", minWidth=120),
    column("progress", "Loss decrease", ".1%", minWidth=120),
    column("redundancy", "Redundancy", ".0%", minWidth=112),
    column("grad_norm", "Norm", ".1e"),
    column("cosine", "Cosine", ".2f"),
    column("update_ratio", "Update ratio", ".1e", minWidth=112),
]


def draw(canvas: Canvas, view: CachedRun) -> list[Any]:
    data, run = view.data, view.info.id
    titles = {statistic.name: statistic.labels.title for statistic in statistics.STATISTICS}
    name, pick = canvas.select("statistic", "Statistic", titles, "grad_norm", 190)
    grouping, group = canvas.select(
        "group", "Group by", {key: key for key in GROUPINGS}, "layer", 110
    )
    wanted, search = canvas.search("filter", "Filter by name", "attn")
    columns = data.model.columns_by_layer()
    matching = [layer for layer in columns if wanted.strip().casefold() in label(layer).casefold()]
    members = groups(data.model, matching, grouping)
    series = by_layer(
        data, name, [[n for one in layers for n in columns[one]] for layers in members.values()]
    )
    links = {
        title: canvas.links.layer(run, layers[0])
        if len(layers) == 1
        else canvas.links.run(run, "redundancy", statistic=name, filter=f"{title}.")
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
    table = canvas.links.to("api", "runs", run, "tables", "gradients.csv")
    return [
        card(
            "Layers in execution order, by step",
            widgets.row(canvas.chart("heat-map", heat), kind="hatched"),
            canvas.text(
                "heat-hint",
                hint(f"{reading} A cell shows its most extreme value.", keys=widgets.HEAT_KEYS),
            ),
            controls=[pick, group, search],
        ),
        widgets.row(
            _worth(canvas, view, members, links), _heads(canvas, view, wanted), kind="wide-first"
        ),
        card(
            "Layers",
            canvas.grid("layers", _COLUMNS, _rows(canvas, view, set(matching))),
            hint(
                "Typical values in the later half of the profile. Redundancy is the part of a "
                "layer's share of backward time that its share of the loss decrease does not match."
            ),
            controls=[canvas.link("Every step as CSV", table, "button", download="")],
        ),
    ]


def _worth(
    canvas: Canvas, view: CachedRun, members: Mapping[str, list[str]], links: Mapping[str, str]
) -> Any:
    known = {one.layer: one for one in view.layers if one.backward_ms and one.progress is not None}
    total = sum(one.backward_ms or 0.0 for one in view.layers)
    points = [
        costs.Worth(
            title,
            sum(one.backward_ms or 0.0 for one in found) / total,
            sum(one.progress or 0.0 for one in found),
        )
        for title, layers in members.items()
        if (found := [known[layer] for layer in layers if layer in known])
    ]
    named: list[Any] = []
    for one in costs.costly_and_idle(points)[:3]:
        name = canvas.link(label(one.name), links[one.name]) if one.name in links else one.name
        named += [", " if named else " The most wasteful: ", name]
    reading = "Low and to the right is costly and idle; ▽ lies lower still."
    return card(
        "Cost against contribution",
        canvas.chart("worth", costs.worth(points, links)),
        canvas.text("worth-hint", html.P([reading, *named]), kind="hint"),
    )


def _heads(canvas: Canvas, view: CachedRun, wanted: str) -> Any:
    data = view.data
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
    links = {module: canvas.links.layer(view.info.id, module) for module in similarity}
    return card(
        "Attention heads",
        canvas.chart("heads", costs.heads(similarity, links)),
        hint("Heads whose gradients point the same way learn the same thing; fewer may do."),
    )


def _rows(canvas: Canvas, view: CachedRun, layers: set[str]) -> list[dict[str, Any]]:
    fields = [one["field"] for one in _COLUMNS[1:]]
    return [
        {
            "key": f"/{one.layer}",
            "layer": label(one.layer),
            "href": canvas.links.layer(view.info.id, one.layer),
        }
        | {field: _brief(getattr(one, field)) for field in fields}
        for one in view.layers
        if one.layer in layers
    ]


def _brief(value: float | None) -> float | None:
    return float(f"{value:.4g}") if isinstance(value, float) else value
