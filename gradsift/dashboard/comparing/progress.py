"""A trial that has no result: how far it has got, and why there is no verdict."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from dash import html

from gradsift.advisor.comparison.outcomes import Curve, curves, final_in_words
from gradsift.dashboard.comparing.catalogue import Unfinished
from gradsift.dashboard.comparing.curves import curve_cards
from gradsift.dashboard.comparing.lists import table
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.records import RunInfo, TrialRun, UnfinishedTrial

# The latest runs whose curves are drawn. They are read again at every poll unless they are cached.
_MOST_DRAWN = 12
_NEEDS = "A verdict needs the baseline, the policy and the control of every seed."


def draw(
    builder: PageBuilder, cache: RunCache, shown: Unfinished, infos: Mapping[int, RunInfo]
) -> list[Any]:
    trial = shown.trial
    # Also for one that has ended, as its command may be given again.
    builder.live = True
    if shown.state == "running":  # One that has ended gives way to the next, unless asked for.
        builder.added_query["trial"] = str(shown.lasting_run)
    logged: dict[str, list[dict[str, Curve]]] = {}
    for one in trial.runs[-_MOST_DRAWN:]:
        if one.role != "profile" and (info := infos.get(one.run or 0)) and info.steps > 2:
            logged.setdefault(one.role, []).append(curves(cache.read(info.id)))
    titles = ["Run", "Steps", "Status", f"Final {trial.metric or 'result'}"]
    rows = [_row(builder, shown, one, infos.get(one.run or 0)) for one in trial.runs]
    # The loss comes first, as a run that has just started has no evaluations to draw.
    has_loss = any("loss" in run for arm in logged.values() for run in arm)
    charts = curve_cards(builder, logged, None if has_loss else trial.metric) if logged else []
    return [
        builder.text("verdict", *widgets.headline(_no_verdict(shown)), kind="card answer"),
        widgets.card("The trial's runs so far", builder.text("trial-runs", table(titles, rows))),
        widgets.row(*charts, kind="halves"),
    ]


def _no_verdict(shown: Unfinished) -> str:
    trial, where = shown.trial, _place(shown.trial)
    again = (
        "To go on from the finished runs, give the same `gradsift trial` command again."
        if trial.script
        else "To start again, call `gradsift.trial` again."
    )
    match shown.state:
        case "running":
            return f"No verdict yet: the trial is running. It is at {where}. {_NEEDS}"
        case "silent":
            minutes = (time.time() - trial.updated) / 60
            return (
                f"No verdict yet: the trial has gone quiet. It reached {where} {minutes:,.0f} "
                "minutes ago, and has stored nothing lately. It may be loading data or evaluating, "
                f"or it may have been killed on {trial.host}."
            )
        case "lost":
            return f"No verdict: the trial was killed. Its process ended at {where}. {again}"
    if not trial.planned_runs:
        return f"No verdict: the trial had nothing to test. {trial.stopped}"
    why = (trial.stopped or "").strip().removesuffix(".")
    return f"No verdict: the trial stopped early. It got as far as {where}. {why}. {again}"


def _place(trial: UnfinishedTrial) -> str:
    last = trial.runs[-1]
    if last.role == "profile":
        return "its profile, from which it recommends a policy"
    number = sum(one.role != "profile" for one in trial.runs)
    return f"run {number} of {trial.planned_runs} ({_name(last)})"


def _name(run: TrialRun) -> str:
    return run.role if run.role == "profile" else f"{run.role}, seed {run.seed}"


def _row(builder: PageBuilder, shown: Unfinished, run: TrialRun, info: RunInfo | None) -> html.Tr:
    if info is None:
        name, steps = _name(run), 0
        waiting = "starting" if shown.state in ("running", "silent") else "not started"
        status = waiting if run.run is None else "deleted"
    else:
        name = builder.link(_name(run), builder.links.run(info.id))
        steps, status = info.steps, info.status
    bar = html.Progress(value=str(steps), max=run.steps)
    done = [bar, f"{steps:,} of {run.steps:,}"]
    cells: list[Any] = [name, done, widgets.badge(status), final_in_words(run.score)]
    return html.Tr([html.Td(cell) for cell in cells])
