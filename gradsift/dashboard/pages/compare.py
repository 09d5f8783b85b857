"""A policy beside its baseline and its control."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dash import html

from gradsift import api
from gradsift.advisor import Comparison
from gradsift.advisor.comparison.outcomes import Outcome, applied_policy, curves, final_in_words
from gradsift.advisor.cost.preview import skipped
from gradsift.dashboard.figures import base, costs, lines
from gradsift.dashboard.figures.skips import skip_map
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, hint, shown
from gradsift.errors import GradsiftError
from gradsift.records import Mode, RunInfo
from gradsift.store import pick

_COLOURS = {"baseline": base.GREY, "policy": base.BLUE, "control": base.ORANGE}
_NONE, _AUTO = "none", " "
# How many runs to either side are looked at for a likely partner.
_NEAR = 3


def draw(builder: PageBuilder, cache: RunCache) -> list[Any]:
    stored = cache.runs()
    if len(stored) < 2:
        builder.live = True
        how = (
            "Train once with a policy and once without, using gradsift.apply. Or run "
            "gradsift trial, which trains all the runs that a comparison needs."
        )
        return [widgets.message("A comparison needs two runs", how)]
    for key in ("a", "b", "control"):
        if builder.query.get(key, _NONE) != _NONE or key in builder.query.keys() - {"control"}:
            builder.query[key] = str(pick(stored, builder.query[key], None, cache.db).id)
    choices = {str(info.id): widgets.run_name(info) for info in reversed(stored)}
    defaults = _default_runs(cache, stored, builder.query.get("b"))
    a, pick_a = builder.select("a", "Baseline", choices, defaults[0], 220)
    b, pick_b = builder.select("b", "Policy", choices, defaults[1], 220)
    guessed = defaults[2] if "a" not in builder.query else _NONE
    control, pick_control = builder.select(
        "control",
        "Control (a shorter run)",
        {_NONE: "none, or its trial's"} | choices,
        guessed,
        220,
    )
    builder.added_query |= {"a": a, "b": b, "control": control}
    runs = [cache.get(run) for run in (a, b, control) if run != _NONE]
    builder.live = any(run.info.status == "running" for run in runs)
    shared = set.intersection(*({metric.name for metric in run.data.metrics} for run in runs))
    metric, pick_metric = builder.select(
        "metric",
        "Quality metric",
        {_AUTO: "automatic"} | {name: name for name in sorted(shared)},
        _AUTO,
        150,
    )
    modes: dict[str, Mode | None] = {"automatic": None, "less": "min", "more": "max"}
    better, pick_mode = builder.select(
        "better", "Better is", {name: name for name in modes}, "automatic", 110
    )
    target, pick_target = builder.number(
        "target", "Target", None, placeholder="automatic", hideControls=True
    )
    controls = widgets.row(pick_a, pick_b, pick_control, pick_metric, pick_mode, pick_target)
    heading = [html.H1("Compare"), html.Section(controls, className="card")]
    try:
        found = api.compare(
            cache.db,
            a,
            b,
            None if control == _NONE else control,
            None if metric == _AUTO else metric,
            modes[better],
            target,
            cache.read,
        )
    except GradsiftError as error:
        return [
            *heading,
            widgets.message(
                "These runs cannot be compared", builder.text("why", html.P(str(error)))
            ),
        ]
    sides = {
        role: side
        for role, side in zip(_COLOURS, (found.a, found.b, found.control), strict=True)
        if side
    }
    by_time, by_step = _metric_curves(cache, found, sides)
    return [
        *heading,
        builder.text("verdict", *_verdict(found, sides), kind="card answer"),
        widgets.row(
            card(
                "Against wall time",
                builder.chart("by-time", by_time),
                hint(
                    "A policy is worth using if it ends better than the control, which is a run "
                    "without a policy, shortened to take the same time. A value that is logged at "
                    "every step is drawn as its mean over 20 steps."
                ),
            ),
            card(
                "Against steps",
                builder.chart("by-step", by_step),
                hint(
                    "The distance from the baseline is the quality that skipping cost. Faint lines "
                    "are the runs with other seeds."
                ),
            ),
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
        card(
            "What was really skipped",
            builder.chart("skip-map", skip_map(skipped(runs[1].data), {})),
            hint("The run with the policy recorded this. Deeper blue means skipped more often."),
        ),
    ]


def _default_runs(
    cache: RunCache, stored: Sequence[RunInfo], b: str | None
) -> tuple[str, str, str]:
    """The latest run with rules, the plain run before it, and a shorter plain one after it."""

    def plain(info: RunInfo) -> bool:
        return info.kind == "apply" and applied_policy(cache.read(info.id)) is None

    with_rules = (
        info for info in stored[: -1 - 2 * _NEAR : -1] if info.kind == "apply" and not plain(info)
    )
    run = pick(list(stored), b, None, cache.db) if b else next(with_rules, stored[-1])
    if trials := [t for t in cache.read(run.id).trials if run.id in (s.run for s in t.runs)]:
        seed = [score.run for score in trials[-1].runs].index(run.id)
        if (baseline := trials[-1].baselines[seed].run) in {info.id for info in stored}:
            return str(baseline), str(run.id), _NONE
    others = [info for info in stored if info.id != run.id]
    alike = sorted(
        (i for i in others if i.model == run.model), key=lambda i: (abs(i.id - run.id), i.id)
    )
    plains = [info for info in alike[: 2 * _NEAR] if plain(info)]
    same = [info for info in plains if info.planned_steps == run.planned_steps]
    shorter = [
        i for i in plains if i.id > run.id and (i.planned_steps or 0) < (run.planned_steps or 0)
    ]
    first = (same or [info for info in alike if info.kind == "profile"] or others[::-1])[0]
    return str(first.id), str(run.id), str(shorter[0].id) if shorter else _NONE


def _verdict(found: Comparison, sides: dict[str, Outcome]) -> list[Any]:
    figures = {
        "Time saved": shown(found.measured_saving, ".1%"),
        "Predicted": shown(found.predicted_saving, ".1%"),
    }
    for role, side in sides.items():
        figures[f"{role.title()}: {side.steps:,} steps in {side.seconds:.1f} s"] = final_in_words(
            side.quality
        )
    return [
        *widgets.headline(found.summary),
        widgets.tiles(figures),
        widgets.bullets([*found.conclusions()[1:-1], *found.notes]),
    ]


def _metric_curves(
    cache: RunCache, found: Comparison, sides: dict[str, Outcome]
) -> list[base.Figure]:
    name = found.target_metric
    if name is None:
        return [base.empty("Call run.log(loss=loss) in every run to see this.")] * 2
    drawn = []
    for role, side in sides.items():
        for seed, run in enumerate(side.runs):
            curve = curves(cache.read(run))[name]
            drawn.append(
                lines.Line(
                    role, curve.steps, curve.smoothed(), _COLOURS[role], curve.seconds, seed > 0
                )
            )
    return [
        lines.curves(drawn, "training time (s)", name, found.target),
        lines.curves([line._replace(seconds=None) for line in drawn], "step", name, found.target),
    ]


def _to_target(found: Comparison, sides: dict[str, Outcome]) -> base.Figure:
    if found.target is None:
        return base.empty("This chart needs a metric that every run logs as it trains.")
    values = {
        role: (
            side.seconds_to_target or 0.0,
            _COLOURS[role],
            shown(side.seconds_to_target, ".3g", " s") or "never",
        )
        for role, side in sides.items()
    }
    return costs.bars(
        values, f"seconds to {base.short(found.target_metric or '')} {found.target:.4g}"
    )


def _savings(found: Comparison) -> base.Figure:
    spread = "" if found.saving_deviation is None else f" ± {100 * found.saving_deviation:.1f}"
    predicted = found.predicted_saving
    values = {
        "predicted": (predicted or 0.0, base.SKY, shown(predicted, ".1%") or "no prediction"),
        "measured": (found.measured_saving, base.BLUE, f"{found.measured_saving:.1%}{spread}"),
    }
    return costs.bars(values, "share of training time", tickformat=".0%")
