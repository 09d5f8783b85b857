"""Chooses a policy for a profiled run, or says why there is none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsift.advisor.analysis.thresholds import Threshold, sentence, thresholds
from gradsift.advisor.cost import reliability
from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.cost.pricing import ANY_LENGTH
from gradsift.advisor.findings import check_of, diagnose
from gradsift.advisor.recommendation import highway
from gradsift.advisor.recommendation.candidates import (
    GOALS,
    WORTHWHILE,
    Candidate,
    Candidates,
    GoalName,
)
from gradsift.advisor.recommendation.highway import MIN_COSINE, HighwayAdvice
from gradsift.policy import Policy
from gradsift.policy.schema import FORMAT, Predicted, Source, from_text
from gradsift.records import Finding, Graph, RunData

FEWEST_STEPS = 20
_UNVERIFIED = "Its effect on quality is unverified: gradsift.trial can test it."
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


def recommend(
    data: RunData,
    total_steps: int | None = None,
    goal: GoalName = "balanced",
    findings: Sequence[Finding] | None = None,
    min_cosine: float = MIN_COSINE,
    estimates: Estimates | None = None,
) -> Recommendation:
    """A caller who has the run's `findings` and `estimates` can save working them out again."""
    estimates = estimates or Estimates(data)
    probed = highway.advise(data, min_cosine)
    limits = thresholds(data) if data.info.kind == "profile" else ()
    if obstacle := _obstacle(data):
        enough = data.info.steps >= FEWEST_STEPS
        return Recommendation(None, obstacle, thresholds=limits if enough else (), highway=probed)
    assert data.graph is not None
    if doubt := _doubt(data, data.graph, estimates):
        policy = _finished(None, doubt, data, limits, probed)
        return Recommendation(policy, doubt, thresholds=limits, highway=probed)

    aim = GOALS[goal]
    candidates = Candidates(data, data.graph, estimates, total_steps or ANY_LENGTH)
    scheduled = candidates.scheduled(aim)
    tried = [*([scheduled] if scheduled else []), *candidates.single_rules(limits, aim)]
    best = max((c for c in tried if c.within(aim)), key=lambda c: c.worth(aim), default=None)
    if faster := candidates.highway(probed):
        tried.append(faster)
        # It costs next to no quality, so no skipping of the same layers competes with it.
        if faster.within(aim):
            both = best and candidates.together(faster, best)
            tried += [both] if both else []
            best = both or faster
    if best is None:
        why = _why_not(tried, data.graph)
        verdict = f"{why} {_instead(diagnose(data, estimates) if findings is None else findings)}"
    else:
        quality = _quality(best.policy, data)
        # Rounded as in the policy file, or the two could show different percentages.
        saving = round(best.saving, 3)
        verdict = f"{best.text} should save {saving:.0%} of training time. {quality}"
    return Recommendation(
        policy=_finished(best, verdict, data, limits, probed),
        verdict=verdict,
        weighed=tuple(
            Considered(c.kinds, c.text, c.saving, c.against_control, c is best) for c in tried
        ),
        thresholds=limits,
        cautions=tuple(reliability.cautions(data)) if best else (),
        highway=probed,
    )


def _finished(
    best: Candidate | None,
    verdict: str,
    data: RunData,
    limits: tuple[Threshold, ...],
    probed: HighwayAdvice,
) -> Policy:
    policy = best.policy if best else Policy(format=FORMAT, rules=())
    said = [verdict, probed.along and probed.sentence, limits and sentence(limits)]
    return policy.model_copy(
        update={
            "reason": " ".join(part for part in said if part),
            "predicted": Predicted(time_saved=round(best.saving, 3) if best else 0),
            "source": Source(run=data.info.id, model=data.model.name),
        }
    )


def _quality(policy: Policy, data: RunData) -> str:
    for trial in reversed(data.trials):
        tried = from_text(trial.policy, "json", "A trial's policy")
        if (tried.rules, tried.guards) == (policy.rules, policy.guards):
            return f"In a trial of {trial.total_steps} steps: {trial.summary}"
    return _SAME if all(rule.exact for rule in policy.rules) else _UNVERIFIED


def _why_not(tried: Sequence[Candidate], graph: Graph) -> str:
    backward = min(1.0, sum(node.ms for node in graph.nodes) / graph.step_ms)
    cause = (
        "every policy that saves time would probably lose more quality than a shorter run"
        if any(candidate.saving >= WORTHWHILE for candidate in tried)
        else f"backward operations take {backward:.0%} of a step, and no policy would save even "
        f"{WORTHWHILE:.0%} of the time"
    )
    return f"Skipping is unlikely to beat training for fewer steps: {cause}."


def _instead(findings: Sequence[Finding]) -> str:
    wins = [
        f'"{check_of(finding).title}" (up to {finding.time_at_stake:.0%})'
        for finding in findings
        if finding.time_at_stake
    ]
    if wins:
        return f"Acting on these findings could save time instead: {', '.join(wins)}."
    return "To save time, shorten the run and its learning-rate schedule."


def _obstacle(data: RunData) -> str | None:
    """Why nothing can be said at all."""
    info = data.info
    if info.kind != "profile":
        return f"Run {info.id} applied a policy. A recommendation needs a profile, so name one."
    if info.steps < FEWEST_STEPS:
        wait = "Wait for" if info.status == "running" else "Profile"
        return (
            f"Too few steps to recommend from: {info.steps}. {wait} at least {FEWEST_STEPS}, "
            "and better a few hundred."
        )
    if info.detail == "light":
        return 'A light profile has no timings to recommend from. Profile with detail="standard".'
    if data.graph is None:
        return (
            "This run has no timings to recommend from; its notes say why. "
            "Profile the model uncompiled, with loss.backward()."
        )
    return None


def _doubt(data: RunData, graph: Graph, estimates: Estimates) -> str | None:
    """Why no rule should be trusted."""
    norms = data.series["grad_norm"]
    broken = norms.nonfinite().any(axis=1)
    if broken.any():
        first = norms.steps[broken][0]
        return f"Gradients were not finite at step {first}. Fix that before skipping anything."
    if graph.reentrant:
        return (
            "Reentrant checkpoints hide part of the backward pass, so no saving can be predicted. "
            "Profile again with use_reentrant=False."
        )
    if not estimates.harm.loss_shares.any():
        return (
            "No layer's updates lowered the loss, so the advisor cannot tell which layers matter. "
            "Check the learning rate, or profile for longer."
        )
    return None
