"""The recommended policy, with controls; or the one that a run applied."""

from __future__ import annotations

import base64
import typing
import zlib
from typing import Any

from dash import html

from gradsift.advisor.cost.preview import Preview, preview, skipped
from gradsift.advisor.cost.pricing import ANY_LENGTH
from gradsift.advisor.recommendation.candidates import GoalName
from gradsift.dashboard.figures import base
from gradsift.dashboard.figures.skips import skip_map
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.policy_editor import PolicyEditor
from gradsift.dashboard.ui.widgets import card, hint
from gradsift.errors import PolicyError
from gradsift.policy import Policy
from gradsift.policy.file.limits import MAX_SIZE, MAX_STEPS
from gradsift.policy.schema import Predicted, from_data, from_text, to_text

_USAGE = """with gradsift.apply(model, optimizer, "policy.yaml", total_steps={}):
    ...  # the same training loop"""


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    if run.info.kind == "apply":
        return _applied(builder, run)
    goals = typing.get_args(GoalName)
    goal: GoalName = next((one for one in goals if one == builder.query.get("goal")), "balanced")
    start = _unpinned(builder.query.get("from")) or run.recommended(goal)
    if start is None:
        return [widgets.message("No policy yet", builder.text("why", html.P(run.report.verdict)))]
    if builder.live:  # Or the controls would move under the user's hands as the profile grows.
        builder.added_query["from"] = _pinned(start)
    total, length = builder.number(
        "steps", "Steps in the run", ANY_LENGTH, 150, min=1, step=1000, allowDecimal=False
    )
    total = int(min(max(total, 1), MAX_STEPS))
    editor = PolicyEditor(builder, start, run.report, run.data.model)
    policy, found, warnings = None, None, editor.held
    try:
        policy = from_data(editor.data, "This")
        found = preview(policy, run.data, total)
        policy, warnings = _finished(policy, start, found), [*warnings, *found.warnings]
    except PolicyError as error:
        policy, warnings = None, [str(error).replace("\n  - ", " ")]

    links = {
        name: builder.links.layer(run.info.id, name)
        for name in (found.skips.layers if found else ())
    }
    figure = skip_map(found.skips, links) if found else base.empty("Fix the policy to see this.")
    results = widgets.row(
        builder.text("outcome", *_outcome(policy, start, found, warnings), kind="card answer"),
        card(
            "What is skipped when",
            builder.chart("skip-map", figure),
            hint(
                "Deeper blue means skipped more often. A residual branch has its last layer's row."
            ),
        ),
        _file(builder, policy, total),
        kind="stack",
    )
    if builder.offline:
        return [results]
    steps = None if total == ANY_LENGTH else total
    choices = [
        html.A(
            one,
            href=builder.links.run(run.info.id, "policy", goal=one, steps=steps),
            className="pill",
            **{"aria-current": str(one == goal).lower()},  # type: ignore[arg-type]
        )
        for one in goals
    ]
    again = (
        "the profile as it is now"
        if "from" in builder.query | builder.added_query
        else "its recommendation"
    )
    controls = widgets.row(
        card(
            "Rules",
            widgets.row(widgets.row(*choices), length, kind="spread"),
            hint(f"A goal sets how much quality to risk. Picking one starts again from {again}."),
            *editor.rules,
        ),
        card("Guards", editor.guards),
        kind="stack",
    )
    return [widgets.row(controls, results, kind="narrow-first")]


def _finished(policy: Policy, start: Policy, found: Preview) -> Policy:
    edited = (policy.rules, policy.guards) != (start.rules, start.guards)
    saving = found.saving if policy.rules else 0.0
    predicted = None if saving is None or saving < 0 else Predicted(time_saved=round(saving, 3))
    reason = "Edited in the dashboard. Quality is unverified." if edited else start.reason
    return policy.model_copy(update={"predicted": predicted, "reason": reason})


def _outcome(
    policy: Policy | None, start: Policy, found: Preview | None, warnings: list[str]
) -> list[Any]:
    if policy is None or found is None:
        text = "These settings are not a valid policy."
    elif not policy.rules:
        text = (start.reason or "") if not start.rules else "No rule is on, so nothing is skipped."
    elif found.saving is None:
        text = "This profile cannot predict a saving; the overview says why."
    else:
        same, recommended = policy.reason == start.reason, start.predicted
        text = f"This policy should {found.change} the training time. " + (
            "It is the recommendation."
            if same
            else f"The recommendation saves {recommended.time_saved if recommended else 0:.1%}."
        )
        if not all(rule.exact for rule in policy.rules):
            text += (
                " Only the time is predicted: check the quality with the command gradsift trial."
            )
    return [*widgets.headline(text), widgets.bullets(warnings, "warnings")]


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
        builder.text("usage", widgets.code(_USAGE.format(total or "N"))),
        controls=[] if builder.offline else [download],
    )


def _applied(builder: PageBuilder, run: CachedRun) -> list[Any]:
    report = run.report
    if report.policy is None:
        return [widgets.message("No rules", report.verdict)]
    held = [
        f"The {guard} guard held a rule back in {count:,} steps."
        for guard, count in report.held.items()
    ]
    return [
        widgets.row(
            card(
                "What was skipped when",
                builder.chart("skip-map", skip_map(skipped(run.data), {})),
                builder.text("held", widgets.bullets(held)),
                hint("The run recorded this. Deeper blue means skipped more often."),
            ),
            _file(builder, report.policy, run.info.planned_steps),
            kind="halves",
        )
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
