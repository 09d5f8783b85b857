"""Chooses a policy for a profiled run, or says why there is none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradsift.advisor.analysis.outlook import USUALLY_PROFILED
from gradsift.advisor.analysis.step_time import step_time
from gradsift.advisor.analysis.thresholds import Threshold, sentence, thresholds
from gradsift.advisor.cost import reliability
from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.cost.rows import without_zero_rows
from gradsift.advisor.findings import check_of, diagnose
from gradsift.advisor.findings.timing import host_bound
from gradsift.advisor.recommendation import highway, limits
from gradsift.advisor.recommendation.candidates import (
    GOALS,
    WORTHWHILE,
    WORTHWHILE_IF_EXACT,
    Candidate,
    Candidates,
    GoalName,
)
from gradsift.advisor.recommendation.highway import MIN_COSINE, HighwayAdvice
from gradsift.policy import Policy
from gradsift.policy.schema import FORMAT, Predicted, Source, from_text
from gradsift.records import Finding, RunData

_UNVERIFIED = "Its effect on quality is unverified: `gradsift trial` can test it."
_ASSUMED = (
    f"This advice assumes that the profile covers {USUALLY_PROFILED:.0%} of the run. To fit it to "
    "your run's length, use `gradsift recommend --total-steps N`."
)
_NO_THRESHOLD = "Skipping layers whose gradients are small (the magnitude rule) would not pay here."
_COMPILED = (
    "Inside compiled code no residual branch can be dropped, and each freeze costs a recompilation."
)
_NO_POLICY = "The advisor has no policy for this run."
_SAME = "The gradients stay the same, up to rounding."


@dataclass(frozen=True)
class Considered:
    """A policy that the advisor considered."""

    #: The kinds of its rules, and what they do.
    rules: str
    text: str
    time_saved: float
    #: Its estimated harm over that of training for fewer steps. None if it saves no time.
    harm_against_control: float | None
    chosen: bool


@dataclass(frozen=True)
class Recommendation:
    """The advisor's answer for one profile."""

    #: None if the run cannot support one. One with no rules means that skipping does not pay.
    policy: Policy | None
    verdict: str
    highway: HighwayAdvice
    weighed: tuple[Considered, ...] = ()
    thresholds: tuple[Threshold, ...] = ()
    #: Why the prediction may be off.
    cautions: tuple[str, ...] = ()
    #: On Highway-BP and the `magnitude` rule: a line each, or more for one that is recommended.
    remarks: tuple[str, ...] = ()


def recommend(
    data: RunData,
    total_steps: int | None = None,
    goal: GoalName = "balanced",
    findings: Sequence[Finding] | None = None,
    min_cosine: float = MIN_COSINE,
    estimates: Estimates | None = None,
) -> Recommendation:
    """A caller who has the run's `findings` and `estimates` can save working them out again."""
    estimates, whole, data = estimates or Estimates(data), data, data.in_detail()
    probed = highway.advise(data, min_cosine)
    profiled = data.info.kind == "profile" and data.info.steps >= limits.FEWEST_STEPS
    low_norms = thresholds(data) if profiled else ()
    if obstacle := limits.why_no_answer(data):
        return Recommendation(None, obstacle, probed, thresholds=low_norms)
    assert data.graph is not None
    findings = diagnose(whole, estimates) if findings is None else findings
    if doubt := limits.why_no_rules(data, findings, estimates):
        return Recommendation(_finished(None, [doubt], data), doubt, probed, thresholds=low_norms)

    aim = GOALS[goal]
    plain = candidates = Candidates(data, data.graph, estimates, total_steps)
    rows = plain.rows()
    exact = rows if rows is not None and rows.saving >= WORTHWHILE_IF_EXACT else None
    if exact is not None:
        # A shorter run could have that saving too, so the other rules must pay on top of it.
        graph = without_zero_rows(data.graph)
        candidates = Candidates(replace(data, graph=graph), graph, estimates, total_steps)
    if limits.several_objectives(data, estimates):
        probed = highway.advise(data, min_cosine, only_exact=True)
    limit = limits.why_no_skipping(data, estimates)
    lossy = [] if limit else [candidates.scheduled(aim), *candidates.single_rules(low_norms, aim)]
    tried = [one for one in (*lossy, candidates.highway(probed)) if one is not None]
    best = max((c for c in tried if c.within(aim)), key=lambda c: c.worth(aim), default=None)
    chosen = plain.together(exact, best) if exact and best else best or exact
    if chosen is None:
        why = f"{_NO_POLICY} {limit}" if limit else _why_not(tried, data)
        verdict = f"{why} {_instead(findings)}"
    else:
        # Only the estimate of harm depends on the run's length, and a limit means there is none.
        assumed = None if total_steps or best is None else _ASSUMED
        sentences = [
            _saving(chosen, exact if best else None),
            _compiling(chosen.policy, data),
            _quality(chosen.policy, data),
            limit or assumed,
        ]
        verdict = " ".join(filter(None, sentences))
    weighed = [_considered(one, exact, chosen=one is best, total=chosen) for one in tried]
    if rows is not None:
        weighed.insert(0, _considered(rows, None, chosen=rows is chosen, total=chosen))
    remarks = [probed.brief] if probed.along else []
    if any(one.kinds == "magnitude" for one in tried):
        remarks.append(sentence(low_norms) if best and best.kinds == "magnitude" else _NO_THRESHOLD)
    return Recommendation(
        policy=_finished(chosen, [verdict, *remarks], data),
        verdict=verdict,
        weighed=tuple(weighed),
        thresholds=low_norms,
        cautions=tuple(reliability.cautions(data)) if chosen else (),
        remarks=tuple(remarks),
        highway=probed,
    )


def saving_sentence(share: float, subject: str = "The recommended policy") -> str:
    # Rounded as in the policy file, or the two could show different percentages.
    return f"{subject} should save {round(share, 3):.0%} of training time."


def _saving(chosen: Candidate, exact: Candidate | None) -> str:
    if exact is None:
        return saving_sentence(chosen.saving, chosen.text)
    return (
        f"{saving_sentence(chosen.saving)} {exact.text} saves {round(exact.saving, 3):.0%} and "
        f"changes no gradient. {chosen.text} saves the rest."
    )


def _considered(
    one: Candidate, exact: Candidate | None, *, chosen: bool, total: Candidate | None
) -> Considered:
    """With `exact`, `one` was judged on a run that has that saving already."""
    if exact is None:
        return Considered(one.kinds, one.text, one.saving, one.against_control, chosen)
    saving = total.saving if chosen and total else 1 - (1 - exact.saving) * (1 - one.saving)
    text = f"{one.text.removesuffix(',')}, with zero rows left out too"
    return Considered(f"{exact.kinds} and {one.kinds}", text, saving, one.against_control, chosen)


def _finished(best: Candidate | None, reasons: Sequence[str], data: RunData) -> Policy:
    policy = best.policy if best else Policy(format=FORMAT, rules=())
    return policy.model_copy(
        update={
            "reason": " ".join(reasons),
            "predicted": Predicted(time_saved=round(best.saving, 3) if best else 0),
            "source": Source(run=data.info.id, model=data.model.name),
        }
    )


def _compiling(policy: Policy, data: RunData) -> str | None:
    stages = sum(rule.works_compiled for rule in policy.rules)
    if data.graph is None or not data.graph.eager or not stages:
        return None
    times = {1: "once", 2: "twice"}.get(stages, f"{stages} times")
    seconds = stages * data.graph.compile_ms / 1e3
    return f"That allows about {seconds:,.1f} s for recompiling the model {times}."


def _quality(policy: Policy, data: RunData) -> str:
    for trial in reversed(data.trials):
        tried = from_text(trial.policy, "json", "A trial's policy")
        if (tried.rules, tried.guards) == (policy.rules, policy.guards):
            return f"It was tested in a trial of {trial.total_steps:,} steps. {trial.summary}"
    return _SAME if all(rule.exact for rule in policy.rules) else _UNVERIFIED


def _why_not(tried: Sequence[Candidate], data: RunData) -> str:
    time = step_time(data)
    backward = min(1.0, time.backward_share or 0.0) if time else 0.0
    cause = (
        "every policy that saves time would probably lose about as much quality, or more"
        if backward >= 2 * WORTHWHILE or any(one.saving >= WORTHWHILE for one in tried)
        else f"backward operations take {backward:.0%} of a step, and no policy would save even "
        f"{WORTHWHILE:.0%} of the time"
    )
    compiled = f" {_COMPILED}" if time and time.layers_timed_eagerly else ""
    return f"Skipping is unlikely to beat training for fewer steps: {cause}.{compiled}"


def _instead(findings: Sequence[Finding]) -> str:
    wins = [
        f'"{check_of(finding).title}" (up to {finding.time_at_stake:.0%})'
        for finding in findings
        if finding.time_at_stake
    ]
    wins += [f'"{host_bound.title}"' for one in findings if one.kind == host_bound.kind]
    if wins:
        return f"Acting on these findings could save time instead: {', '.join(wins)}."
    return "To save time, shorten the run and its learning-rate schedule."
