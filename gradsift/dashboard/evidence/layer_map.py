"""A heat map of one quantity, by layer and step."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradsift.advisor.analysis.layers import with_series_rows
from gradsift.dashboard.evidence import quantities
from gradsift.dashboard.evidence.layer_choice import LayerChoice
from gradsift.dashboard.figures import base, maps, thinning
from gradsift.dashboard.figures.base import Figure
from gradsift.dashboard.figures.thinning import Span
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.statistics.labels import Labels


def rows_of(run: CachedRun, quantity: str) -> list[str]:
    """The modules that can have it, in the order in which they run."""
    model = run.data.model
    if not quantities.is_by_module(quantity):
        return list(model.columns_by_layer())
    measured = dict(zip(model.modules, run.data.series[quantity].measured.sum(axis=0), strict=True))
    return [name for name in run.modules_in_order if measured[name]]


def _figure(
    run: CachedRun, choice: LayerChoice, quantity: str, labels: Labels, span: Span | None
) -> Figure:
    """Only the steps in view are worked out."""
    rows = rows_of(run, quantity)
    members, finding = choice.groups(rows), choice.finding
    if rows and not members:
        return base.empty("No layer's name matches the filter.")
    in_view = with_series_rows(run.data, lambda steps: thinning.within(steps, span))
    series = quantities.by_group(in_view, quantity, list(members.values()))

    def link(titles: Sequence[str]) -> str:
        layers = [layer for title in titles for layer in members[title]]
        return choice.link(layers, titles[0] if len(titles) == 1 else None)

    marks = maps.Marks(finding.first_step, set(choice.flagged(members))) if finding else None
    # A reading stands until the next one, so the last stands to the end of the run.
    end = run.data.steps[-1].step if run.data.steps and quantities.is_by_module(quantity) else 0
    end = min(end, math.ceil(span[1])) if span else end
    key = f"{quantity} {choice.key}"
    return maps.statistic_map(series, list(members), labels, link, key, marks, end)


def chart(
    builder: PageBuilder, run: CachedRun, choice: LayerChoice, quantity: str, labels: Labels
) -> list[Any]:
    """The heat map and the lines around it."""
    span, address = builder.zoom("heat-map"), (quantity, builder.links, *builder.query.items())
    figure = run.remembered(address, lambda: _figure(run, choice, quantity, labels, span))
    reading = labels.description
    if (threshold := labels.threshold) is not None:
        reading += (
            f" The bars show how often a layer is {threshold}, which counts as {threshold.meaning}."
        )
    reading += (
        " A cell that covers several steps or layers shows the most extreme value, and zooming in "
        "divides it. Click a row or its name for its layers."
    )
    if choice.finding and choice.finding.layers:
        reading += " A ▸ marks the finding's layers."
    return [
        choice.note(),
        widgets.wide(builder.chart("heat-map", figure), "hatched"),
        builder.text("heat-hint", widgets.hint(reading, keys=widgets.HEAT_KEYS)),
    ]
