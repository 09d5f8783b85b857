"""One layer: its statistics over time, its gradient's distribution, its kernels and its rules."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dash import html

from gradsift import statistics
from gradsift.advisor.analysis.kernels import latest_kernels
from gradsift.advisor.cost.affected import rules_touching
from gradsift.dashboard.evidence import findings, kernels
from gradsift.dashboard.evidence.quantities import ACTIVATIONS, of_gradients
from gradsift.dashboard.figures import base, lines, maps
from gradsift.dashboard.figures.timeline import step_line
from gradsift.dashboard.pages.model import check_module, path_to
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, hint, shown
from gradsift.policy.values import show_point
from gradsift.records import (
    DEAD_AFTER,
    FP16_RANGE,
    HEADS,
    SATURATED_AFTER,
    ZERO_ROWS,
    Series,
    label,
)
from gradsift.statistics.labels import Labels
from gradsift.units import milliseconds, size

_TIME = Labels(title="Own time", unit="ms")
_OF_THE_MODULE = (ZERO_ROWS, "std", DEAD_AFTER, SATURATED_AFTER, FP16_RANGE)
_HEADS = Labels(title="Similarity of heads", unit="cosine", span=(-1, 1))


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    model = run.data.model
    # The root module's name is empty, which a select would take for no choice.
    asked = "" if builder.query.get("name") == " " else builder.query.get("name")
    if asked is not None:
        check_module(run, asked)
    times, layers = run.module_times, model.columns_by_layer()
    usual = max(layers, key=lambda one: times[one].backward if one in times else 0.0)
    listed = {asked, *(one.layer for one in run.layers)}
    choices = {one or " ": label(one) for one in run.modules_in_order if one in listed}
    builder.query["name"] = (usual if asked is None else asked) or " "
    name, pick = builder.select("name", "Layer", choices, usual or " ", 340)
    builder.added_query["name"] = name
    name = "" if name == " " else name
    numbers = layers.get(name, [])
    sizes = {number: model.parameters[number].size for number in numbers}
    own = [kernel for kernel in latest_kernels(run.data) if kernel.layer == name]
    over_time = lines.panels(_panels(run, name, numbers), name, builder.zoom("statistics"))
    if finding := findings.asked_for(builder, run):
        layout = over_time["layout"]
        panels = [key.removeprefix("xaxis") for key in layout if key.startswith("xaxis")]
        layout.get("shapes", []).extend(step_line(finding.first_step, one) for one in panels)
    histograms = maps.distribution(
        run.data.series["histogram"], sizes, builder.zoom("distribution")
    )
    return [
        html.Section(
            [
                builder.text("path", *path_to(builder, run, name.rpartition(".")[0])),
                widgets.row(builder.text("layer-facts", _facts(run, name)), pick, kind="spread"),
                builder.text("treatment", *_treatment(builder, run, name), kind="spaced"),
                builder.text(
                    "findings",
                    *(
                        findings.row(builder, run, one)
                        for one in run.report.findings
                        if name in one.layers or one is finding
                    ),
                ),
            ],
            className="card answer",
        ),
        card(
            "Statistics over time",
            widgets.wide(builder.chart("statistics", over_time)),
            hint(
                "Each line is one of the layer's parameters, or else the module as a whole. "
                "Dashed lines mark the usual thresholds, and red bands mark NaN or infinite "
                "values. Zooming one chart zooms them all. The Redundancy and Activations pages "
                "explain each statistic."
            ),
        ),
        widgets.row(
            card(
                "The gradient's distribution",
                builder.chart("distribution", histograms),
                hint(
                    "Each column is a histogram of the magnitudes of the gradient's elements at "
                    "one step. A band that moves down means that the gradient is shrinking."
                ),
            ),
            card(
                "Its backward kernels",
                kernels.grid(builder, run, own, by_layer=False),
                hint("These are from the latest step in which kernels were timed."),
            ),
            kind="halves",
        ),
    ]


def _facts(run: CachedRun, name: str) -> Any:
    model, time = run.data.model, run.module_times.get(name)
    summary = next((one for one in run.layers if one.layer == name), None)
    return widgets.tiles(
        {
            "Type": model.type_of(name),
            "Elements": shown(summary.elements if summary else None, ","),
            "Forward": milliseconds(time.forward) if time else None,
            "Backward": milliseconds(time.backward) if time else None,
            "Saved for it": size(summary.saved_bytes) if summary and summary.saved_bytes else None,
            "Share of the loss decrease": shown(summary.progress if summary else None, ".1%"),
            "Zero rows": shown(summary.zero_rows or None if summary else None, ".0%"),
            "Redundancy": shown(summary.redundancy if summary else None, ".0%"),
        }
    )


def _treatment(builder: PageBuilder, run: CachedRun, name: str) -> list[Any]:
    """What the recommended policy does to it."""
    report, model = run.report, run.data.model
    said = []
    for one in rules_touching(report.policy, model, name, run.data.graph) if report.policy else ():
        rule = one.rule
        reason = rule.reason and f" The reason for the whole rule: {rule.reason}"
        title = f"Rule {one.number}, {rule.kind.replace('_', ' ')}"
        link = builder.link(title, builder.links.run(run.info.id, "policy"))
        does = f": {rule.describe()}{_from(rule.after)}. "
        cost = widgets.badge("exact", "pays") if rule.exact else widgets.badge("may cost quality")
        said.append(html.P([html.B(link), does, cost, html.Span(reason, className="soft")]))
    if said:
        return said
    if not report.policy or not report.policy.rules:
        why = "No policy is recommended for this run, and the Overview says why."
    elif any(model.parameters[n].trainable for n in model.columns_by_layer().get(name, ())):
        why = "The advisor found no saving here that would be worth its cost in quality."
    else:
        why = "It trains no weights of its own."
    return [html.P([html.B("No recommended rule touches this layer. "), why])]


def _from(after: int | float | None) -> str:
    if after is None:
        return ""
    return (
        f", from step {after}"
        if isinstance(after, int)
        else f", from {show_point(after)} of the run"
    )


def _lines(series: Series, columns: dict[int, tuple[str, str]]) -> Iterator[lines.Line]:
    for column, (name, colour) in columns.items():
        if (rows := series.measured[:, column]).any():
            yield lines.Line(name, series.steps[rows], series.values[rows, column], colour)


def _panels(run: CachedRun, name: str, numbers: list[int]) -> dict[Labels, list[lines.Line]]:
    data, module = run.data, run.data.model.modules.index(name)
    parameters = {
        number: (
            data.model.parameters[number].name.rpartition(".")[2],
            base.LINES[place % len(base.LINES)],
        )
        for place, number in enumerate(numbers)
    }
    found = {
        statistic.labels: list(_lines(data.series[statistic.name], parameters))
        for statistic in statistics.stored()
    }
    passes = {
        "forward_ms": ("forward pass", base.PINK),
        "backward_ms": ("backward pass", base.GREY),
    }
    found[_TIME] = [
        one for key, look in passes.items() for one in _lines(data.series[key], {module: look})
    ]
    looks = zip(
        HEADS,
        [("mean over pairs of heads", base.SKY), ("most similar pair", base.RUST)],
        strict=True,
    )
    found[_HEADS] = [one for key, look in looks for one in _lines(data.series[key], {module: look})]
    labelled = of_gradients() | ACTIVATIONS
    for key in _OF_THE_MODULE:
        found[labelled[key]] = list(_lines(data.series[key], {module: ("the module", base.GREEN)}))
    return {labels: drawn for labels, drawn in found.items() if drawn}
