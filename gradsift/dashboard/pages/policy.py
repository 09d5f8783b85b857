"""The recommended policy, with controls; or the one that a run applied."""

from __future__ import annotations

import base64
import typing
import zlib
from typing import Any

from dash import html

from gradsift.advisor.comparison.outcomes import is_exact
from gradsift.advisor.cost.preview import Preview, preview, skipped
from gradsift.advisor.cost.pricing import ANY_LENGTH, predict
from gradsift.advisor.recommendation.candidates import GoalName, low_norm
from gradsift.advisor.recommendation.choice import Recommendation
from gradsift.dashboard.pages.highway import required_cosine
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.policy_editor import PolicyEditor
from gradsift.dashboard.ui.skip_card import skip_card
from gradsift.dashboard.ui.trial_command import trial_card
from gradsift.dashboard.ui.widgets import card, hint, shown
from gradsift.errors import PolicyError
from gradsift.policy import Policy, Rule
from gradsift.policy.file.limits import MAX_SIZE, MAX_STEPS
from gradsift.policy.rules import RULES
from gradsift.policy.rules.context import ProfileFacts
from gradsift.policy.schema import Predicted, from_data, from_text, to_text
from gradsift.records import Model, RunData

_USAGE = """with gradsift.apply(model, optimizer, "policy.yaml", total_steps={}):
    ...  # the same training loop"""
_STEPS = "Steps in the run"
_GOALS: tuple[GoalName, ...] = typing.get_args(GoalName)


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    if run.info.kind == "apply":
        return _applied(builder, run)
    goal: GoalName = next((one for one in _GOALS if one == builder.query.get("goal")), "balanced")
    advised_for = _advised_for(builder)
    advice = run.recommendation(goal, advised_for, required_cosine(builder.query))
    start = _unpinned(builder.query.get("from")) or advice.policy
    if start is None:
        why = builder.text("why", html.P(widgets.prose(advice.verdict)))
        return [widgets.message("No policy yet", why)]
    if builder.live:  # Or the controls would move under the user's hands as the profile grows.
        builder.added_query["from"] = _pinned(start)
    total, length = builder.number(
        "steps", _STEPS, ANY_LENGTH, 150, min=1, step=1000, allowDecimal=False
    )
    editor = PolicyEditor(builder, start, _offered(advice, run.data.model))
    try:
        if _steps(str(total)) is None:
            raise PolicyError(f"“{_STEPS}” must be a whole number from 1 to {MAX_STEPS:,}")
        edited = from_data(editor.data, "This")
        found = preview(edited, run.data, total)
    except PolicyError as error:
        problems = [line[4:] for line in str(error).split("\n") if line.startswith("  - ")]
        policy, skips, warnings = None, None, problems or [str(error)]
        outcome = widgets.headline("These settings are not a valid policy.")
    else:
        policy, skips = _finished(edited, start, found), found.skips
        warnings = [*editor.held, *found.warnings]
        outcome = _outcome(edited, start, found, run.data, total)
    outcome.append(widgets.bullets(map(editor.in_labels, warnings), "warnings"))
    links = {
        name: builder.links.layer(run.info.id, name) for name in (skips.layers if skips else ())
    }
    results = widgets.row(
        builder.text("outcome", *outcome, kind="card answer"),
        skip_card(builder, "What is skipped when", skips, links),
        _file(builder, policy, total),
        trial_card(builder, run.data, policy, total),
        kind="stack",
    )
    if builder.offline:
        return [results]
    goals = builder.text("goals", *(_goal(builder, run, one, goal) for one in _GOALS))
    whose = "for the profile so far, and " * ("from" in builder.query | builder.added_query)
    now = f"{advised_for:,} steps" if advised_for else "a run of unknown length"
    how = hint(
        "A goal sets how much quality to risk. Picking one starts again from its recommendation "
        f"{whose}for the steps that you entered. These rules were recommended for {now}."
    )
    controls = widgets.row(
        card("Rules", widgets.row(goals, length, kind="spread"), how, *editor.rules),
        card("Guards", editor.guards, hint("Guards hold back only lossy rules.")),
        kind="stack",
    )
    return [widgets.row(controls, results, kind="narrow-first")]


def _steps(text: str) -> int | None:
    return int(text) if text.isdecimal() and 1 <= float(text) <= MAX_STEPS else None


def _advised_for(builder: PageBuilder) -> int | None:
    """The steps that the page was opened with. Typing others must not replace the rules.

    `basis` in the address has those, and the cosine. Another cosine overrides an edited k.
    """
    query, cosine = builder.query, repr(required_cosine(builder.query))
    opened_with = "" if builder.is_refresh else query.get("steps", "")
    steps, _, earlier = query.get("basis", f"{opened_with}_{cosine}").partition("_")
    if earlier != cosine:
        for key in [key for key in query if key == "from" or key.endswith((".k", ".gamma"))]:
            del query[key]
            builder.added_query[key] = None
    builder.added_query["basis"] = f"{steps}_{cosine}"
    return _steps(steps)


def _goal(builder: PageBuilder, run: CachedRun, goal: GoalName, current: GoalName) -> html.A:
    kept = {key: builder.query.get(key) for key in ("steps", "script", "metric", "pattern")}
    marks: dict[str, Any] = {
        "aria-current": str(goal == current).lower(),
        "data-keep": " ".join(kept),
    }
    href = builder.links.run(run.info.id, "policy", goal=goal, **kept)
    return html.A(goal, href=href, className="pill", **marks)


def _offered(advice: Recommendation, model: Model) -> list[Rule]:
    """A rule of each kind that the model can take, to start from."""
    facts = ProfileFacts(model, low_norm=low_norm(advice.thresholds))
    rules = [*(kind.example(facts) for kind in RULES), advice.highway.rule_to_try()]
    return list({rule.kind: rule for rule in rules if rule is not None}.values())


def _is_edited(policy: Policy, start: Policy) -> bool:
    return (policy.rules, policy.guards) != (start.rules, start.guards)


def _finished(policy: Policy, start: Policy, found: Preview) -> Policy:
    saving = found.saving if policy.rules else 0.0
    predicted = None if saving is None or saving < 0 else Predicted(time_saved=round(saving, 3))
    unverified = " Quality is unverified." * (bool(policy.rules) and not is_exact(policy))
    reason = start.reason
    if _is_edited(policy, start):
        reason = f"Edited in the dashboard.{unverified}"
    elif predicted != start.predicted:  # The advisor's reason quotes its own prediction.
        reason = f"Recommended by gradsift, and predicted again in the dashboard.{unverified}"
    return policy.model_copy(update={"predicted": predicted, "reason": reason})


def _outcome(policy: Policy, start: Policy, found: Preview, data: RunData, total: int) -> list[Any]:
    if not policy.rules:
        reason = None if start.rules else start.reason
        return widgets.headline(reason or "No rule is on, so nothing is skipped.")
    if found.saving is None:
        return widgets.headline("This profile cannot predict a saving; the overview says why.")
    if not _is_edited(policy, start):
        origin = "It is the recommendation."
    elif start.rules:
        origin = f"The recommendation saves {predict(start, data, total):.1%}."
    else:
        origin = "The recommendation is to skip nothing."
    text = f"This policy should {found.change} the training time. {origin}"
    if is_exact(policy):
        return widgets.headline(f"{text} It is exact: the gradients stay the same, up to rounding.")
    check = "Only the time is predicted, so test the quality with the command below."
    if not (exact := round(found.exact_saving, 3)):
        return widgets.headline(f"{text} It is lossy: it changes the gradients. {check}")
    shares = {
        "Exact, at no cost in quality": shown(exact, ".1%"),
        "Lossy, on top of that": shown(round(found.saving, 3) - exact, ".1%"),
    }
    return [*widgets.headline(f"{text} {check}"), widgets.tiles(shares)]


def _file(builder: PageBuilder, policy: Policy | None, total: int | None) -> html.Section:
    download = html.Button(
        "Download policy.yaml",
        className="button primary",
        **{"data-download": "policy.yaml"},  # type: ignore[arg-type]
    )
    return card(
        "The file",
        builder.text("yaml", policy and widgets.code(to_text(policy))),
        html.H3("To apply it"),
        builder.text("usage", widgets.code(_USAGE.format((policy and total) or "N"))),
        controls=[] if builder.offline else [download],
    )


def _applied(builder: PageBuilder, run: CachedRun) -> list[Any]:
    report, planned = run.report, run.info.planned_steps
    if report.policy is None:
        return [widgets.message("No rules", report.verdict)]
    held = [
        f"The `{guard}` guard held a rule back in {count:,} steps."
        for guard, count in report.held.items()
    ]
    return [
        widgets.row(
            skip_card(
                builder,
                "What this run skipped",
                skipped(run.data),
                {},
                builder.text("held", widgets.bullets(held)),
            ),
            _file(builder, report.policy, planned),
            kind="halves",
        ),
        trial_card(builder, run.data, report.policy, planned),
    ]


def _pinned(policy: Policy) -> str:
    return base64.urlsafe_b64encode(zlib.compress(to_text(policy, "json").encode())).decode()


def _unpinned(text: str | None) -> Policy | None:
    if not text:
        return None
    try:
        packed = base64.urlsafe_b64decode(text)
        return from_text(
            zlib.decompressobj().decompress(packed, MAX_SIZE).decode(),
            "json",
            "The address's policy",
        )
    except (ValueError, zlib.error):
        raise PolicyError(
            "The policy in this address is cut short. Open the Policy page afresh."
        ) from None
