"""What is wrong with a run. To add a kind of finding, write a `@check` and list it in `CHECKS`."""

from __future__ import annotations

import typing

import numpy as np

from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.findings import gradients, timing, updates
from gradsift.advisor.findings.check import Check
from gradsift.advisor.findings.run_statistics import RunStatistics
from gradsift.records import Finding, RunData, Severity

#: Findings that are equally severe and have no time at stake are reported in this order.
CHECKS = [
    gradients.nonfinite,
    gradients.exploding,
    gradients.vanishing,
    gradients.dead,
    gradients.no_gradient,
    updates.not_in_optimizer,
    updates.not_updating,
    updates.update_too_large,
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
    timing.idle_branches,
]


def check_of(finding: Finding) -> Check:
    """The check that made a finding, which has its title and its statistic."""
    return next(check for check in CHECKS if check.kind == finding.kind)


def diagnose(data: RunData, estimates: Estimates | None = None) -> list[Finding]:
    """A run's findings, by severity and then by the time at stake."""
    if not data.steps:
        return []
    run = RunStatistics(data, estimates or Estimates(data))
    with np.errstate(all="ignore"):
        found = [finding for check in CHECKS for finding in check.findings(run)]
    order = typing.get_args(Severity)
    return sorted(found, key=lambda one: (order.index(one.severity), -(one.time_at_stake or 0)))
