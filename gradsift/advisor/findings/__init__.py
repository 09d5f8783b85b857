"""What is wrong with a run. To add a kind of finding, write a `@check` and list it in `CHECKS`."""

from __future__ import annotations

import numpy as np

from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.findings import (
    activations,
    gradients,
    loop,
    nonfinite,
    rates,
    timing,
    updates,
)
from gradsift.advisor.findings.causes import Found, in_order
from gradsift.advisor.findings.check import Check
from gradsift.advisor.findings.run_statistics import RunStatistics
from gradsift.records import Event, Finding, RunData, some_of

#: Of two findings that began together, the earlier one here is taken for the cause.
CHECKS = [
    loop.never_cleared,
    loop.clip_before_unscale,
    loop.double_softmax,
    loop.eval_mode,
    loop.unregistered,
    updates.not_in_optimizer,
    gradients.no_gradient,
    rates.schedule_too_short,
    activations.near_fp16_limit,
    activations.growing_activations,
    activations.saturated_units,
    activations.dead_units,
    updates.update_too_large,
    gradients.exploding,
    gradients.spike,
    nonfinite.nonfinite,
    loop.scaler_skips,
    gradients.dead,
    gradients.vanishing,
    rates.rate_too_low,
    updates.not_updating,
    gradients.oscillating,
    gradients.redundant,
    gradients.similar_heads,
    gradients.sparse,
    timing.costly_backward,
    timing.input_bound,
    timing.host_bound,
    timing.communication_bound,
    timing.slow_rank,
    timing.slow_optimizer,
    timing.page_faults,
    timing.padding,
    timing.idle_branches,
]


def check_of(finding: Finding) -> Check:
    """The check that made a finding, which has its title and its statistic."""
    return next(check for check in CHECKS if check.kind == finding.kind)


def headline(finding: Finding) -> str:
    """What it is and since when, as a sentence with no name from the model or from gradsift."""
    return f"{check_of(finding).title}, from step {finding.first_step}."


def in_words(finding: Finding) -> str:
    """All of it, in one paragraph."""
    layers = f" in {some_of(finding.layers)}" if finding.layers else ""
    heading = f"{check_of(finding).title}{layers}, from step {finding.first_step}."
    return f"{finding.severity}: {heading} {finding.evidence} {finding.advice}"


def finding_of(event: Event) -> Finding:
    check = next(check for check in CHECKS if check.kind == event.kind)
    assert check.of_event is not None
    return check.finding(check.of_event(event), event.step)


def diagnose(data: RunData, estimates: Estimates | None = None) -> list[Finding]:
    """A run's findings: by severity, causes before their effects, then by the time at stake."""
    if not data.steps:  # A scaler may have cancelled every update.
        return [finding_of(event) for event in data.events]
    estimates = estimates or Estimates(data)
    whole, cut = RunStatistics(data, estimates), _while_finite(data)
    finite = whole if cut is data else RunStatistics(cut, estimates)
    with np.errstate(all="ignore"):
        found = [
            Found(check.finding(seen, whole.first_step), check, seen)
            for check in CHECKS
            for seen in check.function(whole if check is nonfinite.nonfinite else finite)
        ]
    return in_order(found)


def _while_finite(data: RunData) -> RunData:
    """Once the weights are NaN for good, no statistic says anything more."""
    norms = data.series["grad_norm"]
    for_good = np.logical_and.accumulate(np.flip(norms.nonfinite().any(axis=1)))[::-1]
    return data.until(int(norms.steps[for_good.argmax()])) if for_good.any() else data
