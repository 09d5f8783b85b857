"""The answer first: what is wrong or what would be saved, the time, the loss, and the findings."""

from __future__ import annotations

from typing import Any

from dash import html

from gradsift.advisor import Report
from gradsift.advisor.analysis.thresholds import sentence
from gradsift.advisor.findings import headline
from gradsift.advisor.findings.causes import Worst, worst_of
from gradsift.advisor.recommendation.choice import saving_sentence
from gradsift.dashboard.evidence import findings
from gradsift.dashboard.figures import base, costs
from gradsift.dashboard.figures.lines import Line
from gradsift.dashboard.figures.timeline import Panel, timeline
from gradsift.dashboard.pages.timeline import marks_of, scale_control
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, hint, prose, shown
from gradsift.records import LOSS
from gradsift.units import milliseconds, seconds


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    report = run.report
    worst = worst_of(report.findings)
    times = card(
        "Where a step's time goes",
        builder.chart("step-parts", costs.step_parts(report.time)),
        hint(
            "This is a typical step, without gradsift's own time. A policy saves time mainly in "
            "the backward pass."
        ),
    )
    content: list[Any] = [
        builder.text("verdict", *_verdict(builder, run, worst), kind="card answer"),
        widgets.row(times, _loss_card(builder, run), kind="halves"),
    ]
    if run.info.kind == "profile":
        others = [one for one in report.findings if one not in (worst or ())]
        rows: list[Any] = [findings.row(builder, run, finding) for finding in others]
        nothing = f"gradsift's checks found no {'other ' * bool(worst)}problem in this run."
        content.insert(
            1 if any(one.severity != "info" for one in others) else 2,
            card(
                "Other findings" if worst else "Findings",
                builder.text("findings", *rows or [html.P(nothing, className="soft")]),
            ),
        )
    if report.is_sick:
        advice = html.P(prose(report.advice)), widgets.row(_next_step(builder, report, "button"))
        content.append(card("Training time", builder.text("advice", *advice, kind="spaced")))
    notes = list(report.notes)
    if report.thresholds:
        notes.insert(0, sentence(report.thresholds))
    if report.highway is not None and report.highway.along:
        notes.insert(0, report.highway.sentence)
    about = builder.text("about", html.P(_overhead(run)), widgets.bullets(notes), kind="spaced")
    return [*content, card("Overhead and notes", about)]


def _verdict(builder: PageBuilder, run: CachedRun, worst: Worst | None) -> list[Any]:
    report, time = run.report, run.report.time
    urgent = sum(finding.severity != "info" for finding in report.findings)
    figures = {
        "A typical step": milliseconds(time.step_ms) if time else None,
        "Backward share of a step": shown(time.backward_share if time else None, ".0%"),
        "Evaluation and rollouts": shown(time.evaluation or None if time else None, ".0%"),
        "Warnings and errors": str(urgent) if run.info.kind == "profile" else None,
        "gradsift's overhead": shown(time.overhead if time else None, ".1%"),
    }
    if worst is not None:
        return [_diagnosis(builder, run, worst), widgets.tiles(figures)]
    said = widgets.headline(report.verdict)
    if report.is_sick:
        return [widgets.row(*said, kind="diverged"), widgets.tiles(figures)]
    policy = report.policy
    predicted = policy.predicted.time_saved if policy and policy.predicted else None
    if predicted and run.info.kind == "profile":
        # The verdict's own first sentence may be long, and name layers.
        plain = saving_sentence(predicted)
        said = widgets.headline(f"{plain} {report.verdict.removeprefix(plain).strip()}")
    savings = {
        "Predicted saving": shown(predicted, ".0%"),
        **_exact_and_lossy(run),
        "Estimated saving": shown(report.time_saved, ".0%"),
    }
    action = _next_step(builder, report, "button primary")
    return [*said, widgets.row(widgets.tiles(savings | figures), action, kind="spread")]


def _exact_and_lossy(run: CachedRun) -> dict[str, str]:
    """The two parts of a profile's predicted saving. Rounded, they add up to the whole."""
    policy = run.report.policy
    if run.info.kind != "profile" or not policy or not policy.rules or not policy.predicted:
        return {}
    whole = round(policy.predicted.time_saved, 2)
    exact = (
        whole
        if all(rule.exact for rule in policy.rules)
        else min(whole, round(run.exact_saving, 2))
    )
    return {"Exact part": f"{exact:.0%}", "Part that may cost quality": f"{whole - exact:.0%}"}


def _diagnosis(builder: PageBuilder, run: CachedRun, worst: Worst) -> html.Div:
    finding, cause = worst
    told = {
        "Where": findings.layers_of(builder, run, finding),
        "What was seen": prose(finding.evidence),
    }
    if cause is not None:
        link = builder.link(headline(cause), findings.address(builder, run, cause))
        layers = findings.layers_of(builder, run, cause)
        where = [" The layers are ", *layers, "."] if layers else []
        told["Likely cause"] = [link, " ", *prose(cause.evidence), *where]
    told["What to do"] = prose(worst.fix)
    if cause is not None:
        told["If it persists"] = prose(finding.advice)
    pairs = [[html.Dt(title), html.Dd(text)] for title, text in told.items() if text]
    evidence = findings.address(builder, run, finding)
    return widgets.row(
        widgets.row(
            html.Div(
                [
                    widgets.badge(finding.severity),
                    html.Span(headline(finding), className="headline"),
                ]
            ),
            builder.link("See the evidence", evidence, "button primary"),
            kind="spread",
        ),
        html.Dl([one for pair in pairs for one in pair], className="diagnosis"),
        kind="finding worst",
    )


def _next_step(builder: PageBuilder, report: Report, kind: str) -> Any:
    info, links = report.run, builder.links
    if info.kind == "apply":
        return builder.link("Compare with a baseline", links.to("compare", b=info.id), kind)
    if report.policy is not None and report.policy.rules:
        return builder.link("Tune and download the policy", links.run(info.id, "policy"), kind)
    return None


def _loss_card(builder: PageBuilder, run: CachedRun) -> html.Section:
    logged = dict(run.logged)
    if not any("loss" in name.lower() for name in logged) and len(run.data.series[LOSS].steps):
        logged["loss"] = run.data.series[LOSS]
    figure = base.empty("Call run.log(loss=loss) in the loop to see the loss here.")
    span, controls = builder.zoom("loss"), []
    if logged:
        usual = max(logged, key=lambda name: ("loss" in name.lower(), len(logged[name].steps)))
        name, select = builder.select(
            "metric", "Value", {name: name for name in logged}, usual, 150
        )
        log, scale = scale_control(builder)
        line = Line(name, logged[name].steps, logged[name].values[:, 0], base.BLUE)
        marks = [
            one._replace(href=builder.links.run(run.info.id, "timeline", step=one.step))
            for one in (marks_of(run, span) if run.info.kind == "profile" else ())
        ]
        figure, controls = timeline({name: Panel([line], 172, log)}, marks, span), [select, scale]
    return card(
        "Loss",
        builder.chart("loss", figure),
        hint(
            "These are the values that the loop logged, or else those that it called "
            "`backward()` on. A long run shows the highest and lowest of each stretch of steps. "
            "Red bands mark NaN or infinite values. Click a mark to see which layers led."
        ),
        controls=controls,
    )


def _overhead(run: CachedRun) -> str:
    time, steps = run.report.time, run.data.steps
    if time is None:
        return "No step has been stored yet."
    hooks, writing = sum(step.overhead_ms for step in steps) / 1e3, run.info.writer_ms / 1e3
    traced = sum(step.overhead_ms for step in steps if step.traced) / 1e3
    return (
        f"gradsift added {time.overhead:.1%} to the time of these {len(steps):,} steps. It spent "
        f"{seconds(traced)} on the steps that it measured in detail, {seconds(hooks - traced)} "
        f"on the others, and {seconds(writing)} on storing the results."
    )
