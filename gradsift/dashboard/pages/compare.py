"""A policy beside its baseline and its control, or a trial that has no result yet."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

from dash import html

from gradsift import api, units
from gradsift.advisor import Comparison
from gradsift.advisor.comparison.outcomes import Outcome, curves, final_in_words, is_exact
from gradsift.advisor.comparison.verdicts import NO_SAVING
from gradsift.advisor.cost.preview import skipped
from gradsift.dashboard.comparing import lists, progress
from gradsift.dashboard.comparing.catalogue import Finished, Unfinished, stored_trials
from gradsift.dashboard.comparing.curves import COLOURS, curve_cards
from gradsift.dashboard.comparing.opening import Runs, opening
from gradsift.dashboard.figures import base, costs
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.skip_card import skip_card
from gradsift.dashboard.ui.widgets import card, hint, shown
from gradsift.errors import GradsiftError
from gradsift.records import Mode, RunInfo
from gradsift.store import pick

_NONE, _NO_METRIC = "none", " "
_BETTER = "Better is"
_MODES: dict[str, Mode] = {"less": "min", "more": "max"}


def draw(builder: PageBuilder, cache: RunCache) -> list[Any]:
    stored, query = cache.runs(), builder.query
    infos, trials = {info.id: info for info in stored}, stored_trials(cache.db, stored)
    for key in query.keys() & {"a", "b", "control"}:
        if (key, query[key]) != ("control", _NONE):
            query[key] = str(pick(stored, query[key], None, cache.db).id)
    chosen = opening(cache, stored, trials, query)
    if chosen is None:
        builder.live = True
        how = (
            "Train once with a policy and once without, using `gradsift.apply`. Or run "
            "`gradsift trial`, which trains all the runs that a comparison needs."
        )
        return [widgets.message("A comparison needs two runs", how)]
    trial: Finished | Unfinished | None
    if isinstance(chosen, Unfinished):
        trial, content = chosen, progress.draw(builder, cache, chosen, infos)
    else:
        control = query.get("control", _NONE if "a" in query else str(chosen.control or _NONE))
        runs = Runs(
            int(query.get("a", chosen.baseline)),
            chosen.policy,
            None if control == _NONE else int(control),
        )
        finished = (one for one in trials if isinstance(one, Finished))
        trial = next((one for one in finished if {*runs[:2]} <= {*one.runs}), None)
        content = _compared(builder, cache, runs, trial, infos)
    others = [one for one in trials if one is not trial]
    return [
        html.H1("Compare"),
        lists.running_elsewhere(builder, others),
        *content,
        lists.trial_list(builder, others, infos),
    ]


def _compared(
    builder: PageBuilder,
    cache: RunCache,
    runs: Runs,
    trial: Finished | None,
    infos: Mapping[int, RunInfo],
) -> list[Any]:
    query, named = builder.query, [cache.read(run) for run in runs if run is not None]
    builder.live = any(data.info.status == "running" for data in named)
    metrics = set.intersection(*({metric.name for metric in data.metrics} for data in named))
    metrics |= {trial.policies[0].trial.metric} if trial else set()
    _forget_other_metrics(builder)
    metric = query["metric"] if query.get("metric") in metrics else None
    mode = _MODES.get(query.get("better", ""))
    try:
        found = api.compare(cache.db, *runs, metric, mode, _target(query), cache.read)
    except GradsiftError as error:
        why = builder.text("why", html.P(widgets.prose(str(error))))
        controls = _controls(builder, runs, trial, infos, metrics, None)
        return [controls, widgets.message("These runs cannot be compared", why)]
    sides = {
        role: side
        for role, side in zip(COLOURS, (found.a, found.b, found.control), strict=True)
        if side
    }
    logged = {role: [curves(cache.read(run)) for run in side.runs] for role, side in sides.items()}
    return [
        _controls(builder, runs, trial, infos, metrics, found),
        builder.text("verdict", *_verdict(found, sides), kind="card answer"),
        lists.rivals(builder, trial, runs.policy, infos),
        widgets.row(
            *curve_cards(builder, logged, found.metric, found.target),
            card(
                "Time to the target",
                builder.chart("to-target", _to_target(found, sides)),
                hint(
                    "This is when each run first reached the target. By default, the target is "
                    "the best value that all the runs reach."
                ),
            ),
            card(
                "Predicted against measured saving",
                builder.chart("savings", _savings(found)),
                hint("The saving is given as a share of the baseline's time per step."),
            ),
            kind="halves",
        ),
        skip_card(builder, "What the policy's run skipped", skipped(named[1]), {}),
    ]


def _forget_other_metrics(builder: PageBuilder) -> None:
    """A direction and a target hold for the metric that they were set for, which `for` names."""
    query, metric = builder.query, builder.query.get("metric", "")
    if query.get("for", metric) != metric:
        for key in query.keys() & {"better", "target"}:
            del query[key]
            builder.added_query[key] = None
    builder.added_query["for"] = metric if query.keys() & {"better", "target"} else None


def _target(query: Mapping[str, str]) -> float | None:
    with contextlib.suppress(KeyError, ValueError):
        if math.isfinite(target := float(query["target"])):
            return target
    return None


def _controls(
    builder: PageBuilder,
    runs: Runs,
    trial: Finished | None,
    infos: Mapping[int, RunInfo],
    metrics: set[str],
    found: Comparison | None,
) -> html.Section:
    choices = {str(info.id): widgets.run_name(info) for info in reversed([*infos.values()])}
    ids = {"a": str(runs.baseline), "b": str(runs.policy), "control": str(runs.control or _NONE)}
    builder.added_query |= {**ids, "trial": None}
    none = {_NONE: "the trial's own" if trial else "none"}
    metric = found.metric if found else None
    names = {name: name for name in sorted(metrics)}
    better = "more" if found and found.mode == "max" else "less"
    builder.redraw_on += [metric, better, none]
    controls = [
        builder.select("a", "Baseline", choices, ids["a"], 220),
        builder.select("b", "Policy", choices, ids["b"], 220),
        builder.select("control", "Control (a shorter run)", none | choices, ids["control"], 220),
        builder.select(
            "metric",
            "Judge by",
            names if metric else {_NO_METRIC: "no metric"} | names,
            metric or _NO_METRIC,
            150,
        ),
        builder.select("better", _BETTER, {"less": "lower", "more": "higher"}, better, 100),
        builder.number("target", "Target", None, placeholder="automatic", hideControls=True),
    ]
    return html.Section(widgets.row(*(control for _, control in controls)), className="card")


def _headline(found: Comparison) -> str:
    """The summary follows it, with the evidence and the metric's name."""
    gap, saves = found.against_control or found.against_baseline, found.measured_saving > NO_SAVING
    rival = "a shorter run" if saves else "plain training"
    if gap is not None and any(gap.diverged):
        if found.verdict == "loses":
            return "Diverged: do not use this policy."
        return "Diverged: plain training did not stay finite, so there is no verdict."
    if found.verdict in (None, "ties") and is_exact(found.policy):
        saved = f"saves {found.measured_saving:.1%} of the time" if saves else "saves no time"
        return f"This policy is exact, and it {saved}."
    return {
        "pays": f"Worth using: it ends better than {rival}.",
        "ties": f"No clear difference from {rival}.",
        "loses": f"Not worth using: it ends worse than {rival}.",
        None: "No verdict.",
    }[found.verdict]


def _verdict(found: Comparison, sides: dict[str, Outcome]) -> list[Any]:
    figures = {
        "Time saved per step": shown(found.measured_saving, ".1%"),
        "Predicted": shown(found.predicted_saving, ".1%"),
    }
    for role, side in sides.items():
        title = f"{role.title()}: {side.steps:,} steps in {units.seconds(side.seconds)}"
        figures[title] = final_in_words(side.quality)
    notes = [
        re.sub(r"compare again with --mode \w+", f"change “{_BETTER}”", note)
        for note in found.notes
    ]
    return [
        html.P(_headline(found), className="headline"),
        html.P(widgets.prose(found.summary), className="soft"),
        widgets.tiles(figures),
        widgets.bullets([*found.conclusions()[1:-1], *notes]),
    ]


def _to_target(found: Comparison, sides: dict[str, Outcome]) -> base.Figure:
    if found.target is None:
        return base.empty("This needs a metric that every run<br>logs during training.")
    values = {}
    for role, side in sides.items():
        never = "never" if len(side.runs) == 1 else "not on every seed"
        if side.quality is not None and not math.isfinite(side.quality):
            never = "Diverged"
        seconds = side.seconds_to_target
        text = never if seconds is None else units.seconds(seconds)
        values[role] = (seconds or 0.0, COLOURS[role], text)
    title = f"seconds to {base.short(found.target_metric or '')} {final_in_words(found.target)}"
    return costs.bars(values, title, exponentformat="none")


def _savings(found: Comparison) -> base.Figure:
    spread = "" if found.saving_deviation is None else f"<br>± {100 * found.saving_deviation:.1f}"
    predicted = found.predicted_saving
    values = {
        "predicted": (predicted or 0.0, base.SKY, shown(predicted, ".1%") or "no prediction"),
        "measured": (found.measured_saving, base.BLUE, f"{found.measured_saving:.1%}{spread}"),
    }
    return costs.bars(values, "share of training time", tickformat=".0%")
