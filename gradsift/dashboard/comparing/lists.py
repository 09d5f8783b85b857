"""Links to the other trials, and to the other policies of the one that is shown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dash import html

from gradsift.advisor.comparison.metric_names import in_words
from gradsift.dashboard.comparing.catalogue import Finished, TriedPolicy, Unfinished, is_running
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.policy import Rule
from gradsift.policy.schema import from_text
from gradsift.records import RunInfo, some_of

_MOST_LISTED = 10


def running_elsewhere(builder: PageBuilder, others: Sequence[Finished | Unfinished]) -> html.Div:
    running = [one for one in others if is_running(one)]
    builder.live |= bool(running)
    notices = [html.P(["A trial is running: ", _link(builder, one)]) for one in running]
    return builder.text("running-trials", *notices, kind="card")


def trial_list(
    builder: PageBuilder, others: Sequence[Finished | Unfinished], infos: Mapping[int, RunInfo]
) -> html.Div:
    def line(trial: Finished | Unfinished) -> list[Any]:
        started = infos[min(infos.keys() & trial.runs)].started[:16].replace("T", " ")
        state = "finished" if isinstance(trial, Finished) else trial.state
        when = html.Span(f" · started {started} UTC", className="soft")
        return [widgets.badge(state), _link(builder, trial), when]

    listed = widgets.bullets(map(line, others[:_MOST_LISTED]), "notes")
    return builder.text("trial-list", listed and widgets.card("Other trials", listed))


def rivals(
    builder: PageBuilder, trial: Finished | None, shown: int, infos: Mapping[int, RunInfo]
) -> html.Div:
    """The policies of a trial that had several. `shown` is a run of the one on the page."""
    if trial is None or len(trial.policies) < 2:
        return builder.text("rivals")

    def row(one: TriedPolicy) -> html.Tr:
        rules = "; ".join(map(_in_brief, from_text(one.trial.policy, "json", "A policy").rules))
        gap = one.against_control
        cells = [
            builder.link(widgets.run_name(infos[one.run]), _address(builder, one)),
            rules or "none",
            f"{infos[one.control].steps:,}",
            "Diverged" if any(gap.diverged) else str(gap),
        ]
        current: dict[str, Any] = {
            "aria-current": str(shown in (score.run for score in one.trial.runs)).lower()
        }
        return html.Tr([html.Td(cell) for cell in cells], **current)

    first = trial.policies[0].trial
    titles = ["Policy", "Rules", "Its control's steps", f"{first.metric}, minus its control's"]
    return builder.text(
        "rivals",
        widgets.card(
            "This trial's policies, best first",
            table(titles, [row(one) for one in trial.policies]),
            widgets.hint(
                f"They are ranked as the trial judged them, where {in_words(first.mode)} is "
                "better. The best of several may be ahead by chance, so confirm it on other seeds."
            ),
        ),
    )


def table(titles: Sequence[str], rows: Sequence[html.Tr]) -> html.Div:
    head = html.Thead(html.Tr([html.Th(title) for title in titles]))
    return html.Div(html.Table([head, html.Tbody(list(rows))]), className="scrolled", tabIndex=0)


def _in_brief(rule: Rule) -> str:
    """With its settings, which are often all that tells two policies apart."""
    keys = rule.model_dump(mode="json", exclude_defaults=True, exclude={"reason", "clear_flags"})
    shown = (
        f"{key} {some_of(value, 2) if isinstance(value, list) else value}"
        for key, value in keys.items()
    )
    settings = ", ".join(shown)
    return f"{rule.kind} ({settings})" if settings else rule.kind


def _address(builder: PageBuilder, policy: TriedPolicy) -> str:
    return builder.links.to("compare", a=policy.baseline, b=policy.run)


def _link(builder: PageBuilder, trial: Finished | Unfinished) -> Any:
    if isinstance(trial, Unfinished):
        name = f"{trial.trial.script or 'A function'}, from run {min(trial.runs)}"
        return builder.link(name, builder.links.to("compare", trial=trial.lasting_run))
    best, count = trial.policies[0], len(trial.policies)
    what = f"Run {best.run}'s policy" if count == 1 else f"{count} policies"
    name = f"{what} over {best.trial.total_steps:,} steps, judged by {best.trial.metric}"
    return builder.link(name, _address(builder, best))
