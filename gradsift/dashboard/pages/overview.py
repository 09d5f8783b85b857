"""The answer first: the verdict, where the time goes, the loss, and the findings."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from dash import html

from gradsift.advisor import Report
from gradsift.advisor.findings import check_of
from gradsift.dashboard.figures import base, costs, lines
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.canvas import Canvas
from gradsift.dashboard.ui.widgets import card, hint, shown
from gradsift.records import Finding, label

_LAYERS_NAMED = 4


def lead(text: str) -> list[Any]:
    """The first sentence large, and the rest under it."""
    first, *rest = re.split(r"(?<=[^A-Z]\.) (?=[A-Z])", text, maxsplit=1)
    return [html.P(first, className="lead"), *(html.P(more, className="soft") for more in rest)]


def draw(canvas: Canvas, view: CachedRun) -> list[Any]:
    report = view.report
    times = card(
        "Where a step's time goes",
        canvas.chart("step-parts", costs.step_parts(report.time)),
        hint("A typical step, without gradsift's own time. A policy shortens the backward pass."),
    )
    content: list[Any] = [
        canvas.text("verdict", *_answer(canvas, report), kind="card answer"),
        widgets.row(times, _logged(canvas, view), kind="halves"),
    ]
    if view.info.kind == "profile":
        findings: list[Any] = [_finding(canvas, view, finding) for finding in report.findings]
        nothing = html.P("Nothing stands out.", className="soft")
        content.insert(
            1 if any(f.severity != "info" for f in report.findings) and not canvas.live else 2,
            card("Findings", canvas.text("findings", *findings or [nothing])),
        )
    notes = list(report.notes)
    if report.highway is not None and report.highway.along:
        notes.insert(0, report.highway.sentence)
    about = canvas.text("about", html.P(_cost(view)), widgets.bullets(notes), kind="spaced")
    return [*content, card("What gradsift cost, and notes", about)]


def _answer(canvas: Canvas, report: Report) -> list[Any]:
    info, time, policy = report.run, report.time, report.policy
    predicted = policy.predicted.time_saved if policy and policy.predicted else None
    urgent = [finding for finding in report.findings if finding.severity != "info"]
    figures = {
        "Predicted saving": shown(predicted, ".0%"),
        "Saved, by its full steps": shown(report.time_saved, ".0%"),
        "A step": shown(time.step_ms if time else None, ".3g", " ms"),
        "Backward pass": shown(
            time.backward_ms / time.step_ms if time and time.backward_ms else None, ".0%"
        ),
        "Warnings and errors": str(len(urgent)) if info.kind == "profile" else None,
        "gradsift's own time": shown(time.overhead if time else None, ".1%"),
    }
    action = None
    if info.kind == "apply":
        action = canvas.link(
            "Compare with a baseline", canvas.links.to("compare", b=info.id), "button primary"
        )
    elif policy is not None and policy.rules:
        action = canvas.link(
            "Tune and download the policy", canvas.links.run(info.id, "policy"), "button primary"
        )
    return [*lead(report.verdict), widgets.row(widgets.tiles(figures), action, kind="spread")]


def _logged(canvas: Canvas, view: CachedRun) -> html.Section:
    logged: dict[str, list[tuple[int, float]]] = {}
    for metric in view.data.metrics:
        logged.setdefault(metric.name, []).append((metric.step, metric.value))
    figure, select = base.empty("Call run.log(loss=loss) in the loop to see the loss here."), None
    if logged:
        usual = max(logged, key=lambda name: ("loss" in name.lower(), len(logged[name])))
        name, select = canvas.select("metric", "", {name: name for name in logged}, usual)
        steps, values = map(np.array, zip(*sorted(logged[name]), strict=True))
        figure = lines.curves(
            [lines.Line(name, steps, values, base.BLUE)], "step", name, height=250
        )
    return card(
        "Loss",
        canvas.chart("loss", figure),
        hint("As logged. Long runs keep each stretch's highest and lowest; red bands are NaN."),
        controls=[select],
    )


def _finding(canvas: Canvas, view: CachedRun, finding: Finding) -> html.Div:
    run, links = view.info.id, canvas.links
    where: list[Any] = []
    for layer in finding.layers[:_LAYERS_NAMED]:
        where += [", " if where else ": ", canvas.link(label(layer), links.layer(run, layer))]
    if (more := len(finding.layers) - _LAYERS_NAMED) > 0:
        where.append(f" and {more} more")
    stake = (
        f" Up to {finding.time_at_stake:.0%} of the time is at stake."
        if finding.time_at_stake
        else ""
    )
    check = check_of(finding)
    evidence = links.run(
        run, "redundancy" if check.statistic else "timing", statistic=check.statistic
    )
    text = [
        html.H3([check.title, *where, f", from step {finding.first_step}"]),
        html.P(f"{finding.evidence}{stake}", className="soft"),
        html.P(finding.advice),
    ]
    parts = [
        widgets.badge(finding.severity),
        html.Div(text),
        canvas.link("Evidence", evidence, "button"),
    ]
    return widgets.row(*parts, kind="finding")


def _cost(view: CachedRun) -> str:
    time, steps = view.report.time, view.data.steps
    if time is None:
        return "No step has been stored yet."
    hooks, writing = sum(step.overhead_ms for step in steps) / 1e3, view.info.writer_ms / 1e3
    traced = sum(step.overhead_ms for step in steps if step.traced) / 1e3
    return (
        f"gradsift added {time.overhead:.1%} to these {len(steps):,} steps: {traced:.2g} s on the "
        f"steps that it traced or probed, {hooks - traced:.2g} s on the others, and "
        f"{writing:.2g} s of storing them."
    )
