"""Chooses a policy for a profiled run, or says why there is none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsift.advisor.costs import ANY_LENGTH, predict
from gradsift.advisor.layers import LayerSummary, summarize
from gradsift.advisor.proposals import PROPOSERS
from gradsift.policy import Policy
from gradsift.policy.schema import FORMAT, Predicted, Source
from gradsift.records import Graph, RunData

FEWEST_STEPS = 20
# A smaller saving is lost in the noise of timing, and not worth any risk to quality.
_WORTHWHILE = 0.05


@dataclass(frozen=True)
class Recommendation:
    #: None if the run cannot support one. One with no rules means that skipping does not pay.
    policy: Policy | None
    verdict: str


def recommend(
    data: RunData, total_steps: int | None = None, layers: Sequence[LayerSummary] | None = None
) -> Recommendation:
    """`layers` spares a caller who has them a second `summarize`."""
    if obstacle := _obstacle(data):
        return Recommendation(None, obstacle)
    assert data.graph is not None
    if doubt := _doubt(data, data.graph):
        return _no_rules(data, doubt)
    layers = summarize(data) if layers is None else layers
    reasons = []
    for propose in PROPOSERS:
        proposal = propose(data, data.graph, layers)
        if not proposal.rules:
            reasons.append(proposal.text)
            continue
        policy = Policy(format=FORMAT, rules=proposal.rules, source=_source(data))
        saved = round(predict(policy, data.model, data.graph, total_steps or ANY_LENGTH), 3)
        if saved >= _WORTHWHILE:
            return Recommendation(
                policy.model_copy(update={"predicted": Predicted(time_saved=saved)}),
                f"{proposal.text} should save {saved:.0%} of training time. "
                "Quality is unverified until you compare it with a shorter plain run.",
            )
        reasons.append(f"{proposal.text.lower()} would save only {saved:.1%}")
    return _no_rules(data, f"Skipping is unlikely to pay for this model: {'; '.join(reasons)}.")


def _source(data: RunData) -> Source:
    return Source(run=data.info.id, model=data.model.name)


def _no_rules(data: RunData, why: str) -> Recommendation:
    policy = Policy(
        format=FORMAT, rules=(), reason=why, predicted=Predicted(time_saved=0), source=_source(data)
    )
    return Recommendation(policy, why)


def _obstacle(data: RunData) -> str | None:
    """Why nothing can be said at all."""
    info = data.info
    if info.kind != "profile":
        return f"Run {info.id} applied a policy. Only a profile can be recommended from; name one."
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


def _doubt(data: RunData, graph: Graph) -> str | None:
    """Why no rule should be trusted."""
    norms = data.series["grad_norm"]
    broken = norms.nonfinite().any(axis=1)
    if broken.any():
        first = norms.steps[broken][0]
        return f"Gradients were not finite at step {first}. Mend that before skipping anything."
    if graph.reentrant:
        return (
            "Reentrant checkpoints hide part of the backward pass, so no saving can be predicted. "
            "Profile again with use_reentrant=False."
        )
    return None
