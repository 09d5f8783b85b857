"""The answer first: the verdict, where the time goes, the loss, and the findings."""

from __future__ import annotations

from typing import Any

import numpy as np
from dash import html

from gradsift.advisor import Report
from gradsift.advisor.analysis.thresholds import sentence
from gradsift.advisor.findings import check_of
from gradsift.dashboard.figures import base, costs, lines
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, hint, shown
from gradsift.records import Finding, label

_LAYERS_NAMED = 4


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    report = run.report
    times = card(
        "Where a step's time goes",
        builder.chart("step-parts", costs.step_parts(report.time)),
        hint(
            "This is a typical step, without gradsift's own time. A policy saves time mainly in "
            "the backward pass."
        ),
    )
    content: list[Any] = [
        builder.text("verdict", *_verdict(builder, report), kind="card answer"),
        widgets.row(times, _loss_card(builder, run), kind="halves"),
    ]
    if run.info.kind == "profile":
        findings: list[Any] = [_finding(builder, run, finding) for finding in report.findings]
        nothing = html.P("gradsift's checks found no problem in this run.", className="soft")
        content.insert(
            1 if any(f.severity != "info" for f in report.findings) and not builder.live else 2,
            card("Findings", builder.text("findings", *findings or [nothing])),
        )
    notes = list(report.notes)
    if report.thresholds:
        notes.insert(0, sentence(report.thresholds))
    if report.highway is not None and report.highway.along:
        notes.insert(0, report.highway.sentence)
    about = builder.text("about", html.P(_overhead(run)), widgets.bullets(notes), kind="spaced")
    return [*content, card("Overhead and notes", about)]


def _verdict(builder: PageBuilder, report: Report) -> list[Any]:
    info, time, policy = report.run, report.time, report.policy
    predicted = policy.predicted.time_saved if policy and policy.predicted else None
    urgent = [finding for finding in report.findings if finding.severity != "info"]
    figures = {
        "Predicted saving": shown(predicted, ".0%"),
        "Estimated saving": shown(report.time_saved, ".0%"),
        "Time per step": shown(time.step_ms if time else None, ".3g", " ms"),
        "Backward share of a step": shown(time.backward_share if time else None, ".0%"),
        "Evaluation and rollouts": shown(time.evaluation or None if time else None, ".0%"),
        "Warnings and errors": str(len(urgent)) if info.kind == "profile" else None,
        "gradsift's overhead": shown(time.overhead if time else None, ".1%"),
    }
    action = None
    if info.kind == "apply":
        action = builder.link(
            "Compare with a baseline", builder.links.to("compare", b=info.id), "button primary"
        )
    elif policy is not None and policy.rules:
        action = builder.link(
            "Tune and download the policy", builder.links.run(info.id, "policy"), "button primary"
        )
    return [
        *widgets.headline(report.verdict),
        widgets.row(widgets.tiles(figures), action, kind="spread"),
    ]


def _loss_card(builder: PageBuilder, run: CachedRun) -> html.Section:
    logged: dict[str, list[tuple[int, float]]] = {}
    for metric in run.data.metrics:
        logged.setdefault(metric.name, []).append((metric.step, metric.value))
    figure, select = base.empty("Call run.log(loss=loss) in the loop to see the loss here."), None
    if logged:
        usual = max(logged, key=lambda name: ("loss" in name.lower(), len(logged[name])))
        name, select = builder.select("metric", "", {name: name for name in logged}, usual)
        steps, values = map(np.array, zip(*sorted(logged[name]), strict=True))
        figure = lines.curves(
            [lines.Line(name, steps, values, base.BLUE)], "step", name, height=250
        )
    return card(
        "Loss",
        builder.chart("loss", figure),
        hint(
            "These are the values that the loop logged, or else those that it called backward() "
            "on. A long run shows the highest and lowest of each stretch of steps. Red bands mark "
            "NaN or infinite values."
        ),
        controls=[select],
    )


def _finding(builder: PageBuilder, run: CachedRun, finding: Finding) -> html.Div:
    run_id, links = run.info.id, builder.links
    where: list[Any] = []
    for layer in finding.layers[:_LAYERS_NAMED]:
        where += [", " if where else ": ", builder.link(label(layer), links.layer(run_id, layer))]
    if (more := len(finding.layers) - _LAYERS_NAMED) > 0:
        where.append(f" and {more} more")
    saving = (
        f" Fixing this could save at most {finding.time_at_stake:.0%} of training time."
        if finding.time_at_stake
        else ""
    )
    check = check_of(finding)
    evidence = links.run(run_id, "redundancy", statistic=check.statistic)
    text = [
        html.H3([check.title, *where, f", from step {finding.first_step}"]),
        html.P(f"{finding.evidence}{saving}", className="soft"),
        html.P(finding.advice),
    ]
    parts = [
        widgets.badge(finding.severity),
        html.Div(text),
        builder.link("Evidence", evidence, "button"),
    ]
    return widgets.row(*parts, kind="finding")


def _overhead(run: CachedRun) -> str:
    time, steps = run.report.time, run.data.steps
    if time is None:
        return "No step has been stored yet."
    hooks, writing = sum(step.overhead_ms for step in steps) / 1e3, run.info.writer_ms / 1e3
    traced = sum(step.overhead_ms for step in steps if step.traced) / 1e3
    return (
        f"gradsift added {time.overhead:.1%} to the time of these {len(steps):,} steps. It spent "
        f"{traced:.2g} s on the steps that it measured in detail, {hooks - traced:.2g} s on the "
        f"others, and {writing:.2g} s on storing the results."
    )
