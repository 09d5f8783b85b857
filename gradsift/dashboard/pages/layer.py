"""One layer: its statistics over time, its gradient's distribution, its kernels and its rules."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dash import html

from gradsift import statistics
from gradsift.advisor.analysis.kernels import latest_kernels
from gradsift.advisor.cost.pricing import ANY_LENGTH
from gradsift.advisor.findings import check_of
from gradsift.dashboard.figures import base, lines, maps
from gradsift.dashboard.pages.timing import KERNEL_COLUMNS, kernel_rows
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, hint, shown
from gradsift.errors import UnknownRunError
from gradsift.policy.names import nearest
from gradsift.policy.resolved import ResolvedPolicy
from gradsift.policy.values import show_point
from gradsift.records import HEADS, Series, label
from gradsift.statistics.labels import Labels

_TIME = Labels(title="Own time", unit="ms")
_HEADS = Labels(title="Similarity of heads", unit="cosine", span=(-1, 1))


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    model = run.data.model
    # The root module's name is empty, which a select would take for no choice.
    asked = "" if builder.query.get("name") == " " else builder.query.get("name")
    if asked is not None and asked not in model.modules:
        raise UnknownRunError(
            f"Run {run.info.id} has no layer {asked!r}. "
            f"The nearest names are {nearest(asked, model.modules)}."
        )
    times, layers = run.module_times, list(model.columns_by_layer())
    usual = max(layers, key=lambda one: times[one].backward if one in times else 0.0)
    choices = {one or " ": label(one) for one in (*layers, *([] if asked is None else [asked]))}
    builder.query["name"] = (usual if asked is None else asked) or " "
    name, pick = builder.select("name", "Layer", choices, usual or " ", 340)
    builder.added_query["name"] = name
    name = "" if name == " " else name
    numbers = model.columns_by_layer().get(name, [])
    sizes = {number: model.parameters[number].size for number in numbers}
    kernels = [kernel for kernel in latest_kernels(run.data) if kernel.layer == name]
    return [
        html.Section(
            [
                widgets.row(builder.text("layer-facts", _facts(run, name)), pick, kind="spread"),
                builder.text("treatment", *_treatment(builder, run, name), kind="spaced"),
            ],
            className="card answer",
        ),
        card(
            "Statistics over time",
            builder.chart("statistics", lines.panels(_panels(run, name, numbers), name)),
            hint(
                "Each line is one of the layer's parameters. Dashed lines mark the usual "
                "thresholds, and red bands mark NaN or infinite values. Zooming one chart zooms "
                "them all. The Redundancy page explains each statistic."
            ),
        ),
        widgets.row(
            card(
                "The gradient's distribution",
                builder.chart(
                    "distribution", maps.distribution(run.data.series["histogram"], sizes)
                ),
                hint(
                    "Each column is a histogram of the magnitudes of the gradient's elements at "
                    "one step. A band that moves down means that the gradient is shrinking."
                ),
            ),
            card(
                "Its backward kernels",
                builder.grid("kernels", KERNEL_COLUMNS, kernel_rows(builder, run, kernels), 7),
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
            "Forward": shown(time and time.forward, ".3g", " ms"),
            "Backward": shown(time and time.backward, ".3g", " ms"),
            "Share of the loss decrease": shown(summary.progress if summary else None, ".1%"),
            "Redundancy": shown(summary.redundancy if summary else None, ".0%"),
        }
    )


def _treatment(builder: PageBuilder, run: CachedRun, name: str) -> list[Any]:
    """What the recommended policy does to it, and the findings that name it."""
    report, model = run.report, run.data.model
    own = set(model.columns_by_layer().get(name, ()))
    said = []
    for one in ResolvedPolicy(report.policy, model, ANY_LENGTH).rules if report.policy else ():
        if own & one.affected_parameters or name in one.targets.modules:
            rule = one.rule
            reason = rule.reason and f" The rule's reason covers all of its layers. {rule.reason}"
            title = builder.link(
                f"Rule {one.number}, {rule.kind}", builder.links.run(run.info.id, "policy")
            )
            does = f": {rule.describe()}{_from(rule.after)}."
            said.append(html.P([html.B(title), does, html.Span(reason, className="soft")]))
    if not said:
        why = (
            "The advisor estimates that skipping it would cost more quality than the time is worth."
            if report.policy and report.policy.rules
            else report.verdict
        )
        said.append(html.P([html.B("No recommended rule touches this layer. "), why]))
    return said + [
        html.P(
            [
                widgets.badge(check_of(finding).title, finding.severity),
                f" {finding.evidence} {finding.advice}",
            ]
        )
        for finding in report.findings
        if name in finding.layers
    ]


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
        [("mean over pairs of heads", base.GREEN), ("most similar pair", base.RUST)],
        strict=True,
    )
    found[_HEADS] = [one for key, look in looks for one in _lines(data.series[key], {module: look})]
    return {labels: drawn for labels, drawn in found.items() if drawn}
