"""A finding on a page: its words, the link to its evidence, and its repetition there."""

from __future__ import annotations

from typing import Any

from dash import html

from gradsift.advisor.findings import check_of
from gradsift.dashboard.evidence.quantities import place_of
from gradsift.dashboard.figures.maps import MOST_ROWS
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets, zoom
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.records import Finding, label

_LAYERS_NAMED = 4
# In a longer run, a late finding's step would be lost among the others, so its link zooms in.
_STEPS_SHOWN = 256
_CHARTS = {"timeline": "timeline", "redundancy": "heat-map"}


def key_of(run: CachedRun, finding: Finding) -> str:
    """What names it in an address. A few checks can make two findings."""
    place = [one for one in run.report.findings if one.kind == finding.kind].index(finding)
    return f"{finding.kind}.{place + 1}" if place else finding.kind


def asked_for(builder: PageBuilder, run: CachedRun) -> Finding | None:
    """The finding whose evidence this page was opened to show."""
    if key := builder.query.get("finding"):
        return next((one for one in run.report.findings if key_of(run, one) == key), None)
    return None


def address(
    builder: PageBuilder,
    run: CachedRun,
    finding: Finding,
    quantity: str = "",
    *,
    only: bool = False,
) -> str:
    """Of the view of its evidence, at its step. With `only`, that shows no other layers."""
    quantity = quantity or check_of(finding).statistic
    page, step, steps = place_of(quantity)[0], finding.first_step, run.data.steps
    query: dict[str, object] = {"statistic": quantity, "finding": key_of(run, finding)}
    # Its layers would share their rows of the heat map with others.
    crowded = page == "redundancy" and len(run.data.model.layers) > MOST_ROWS
    if finding.layers and (only or crowded):
        query["only"] = "true"
    if page in _CHARTS and len(steps) > 4 * _STEPS_SHOWN and step > steps[0].step + _STEPS_SHOWN:
        query |= zoom.parameter(_CHARTS[page], (step - _STEPS_SHOWN // 2, step + _STEPS_SHOWN // 2))
    return builder.links.run(run.info.id, page, **query)


def layers_of(builder: PageBuilder, run: CachedRun, finding: Finding) -> list[Any]:
    """The first few as links to their pages, and one link to all of them."""
    named: list[Any] = []
    for layer in finding.layers[:_LAYERS_NAMED]:
        href = builder.links.layer(run.info.id, layer, finding=key_of(run, finding))
        named += [", "] * bool(named) + [builder.link(label(layer), href)]
    if (more := len(finding.layers) - _LAYERS_NAMED) > 0:
        named += [
            " ",
            builder.link(f"and {more:,} more", address(builder, run, finding, only=True)),
        ]
    return named


def row(builder: PageBuilder, run: CachedRun, finding: Finding, *actions: Any) -> html.Div:
    """All of it, with a button that leads to its evidence unless there are other `actions`."""
    layers = layers_of(builder, run, finding)
    saving = (
        f" Fixing this could save at most {finding.time_at_stake:.0%} of training time."
        if finding.time_at_stake
        else ""
    )
    title = [check_of(finding).title, *[": "] * bool(layers), *layers]
    text = [
        html.H3([*title, f", from step {finding.first_step}"]),
        html.P(widgets.prose(f"{finding.evidence}{saving}"), className="soft"),
        html.P(widgets.prose(finding.advice)),
    ]
    actions = actions or (builder.link("Evidence", address(builder, run, finding), "button"),)
    return widgets.row(
        widgets.badge(finding.severity), html.Div(text), widgets.row(*actions), kind="finding"
    )


def repeated(builder: PageBuilder, run: CachedRun) -> list[Any]:
    """The card that a page opens with, if a finding's link led to it."""
    if not builder.query.get("finding"):
        return []
    close = builder.changes("Close", "button", finding=None, only=None)
    if (finding := asked_for(builder, run)) is None:
        gone = html.P("This link is for a finding that the run does not have, or no longer has.")
        return [builder.text("repeated", widgets.row(gone, close, kind="spread"), kind="card")]
    check = check_of(finding)
    others = [
        builder.link(place_of(name)[1], address(builder, run, finding, name), "button")
        for name in (check.statistic, check.also)
        if name and name != builder.query.get("statistic")
    ]
    shown = row(builder, run, finding, *others, close)
    return [builder.text("repeated", shown, kind="card answer")]
