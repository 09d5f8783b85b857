"""All that the terminal and the dashboard say about one run."""

from __future__ import annotations

import statistics
from collections import Counter
from dataclasses import dataclass

from gradsift.advisor.comparison import applied_policy
from gradsift.advisor.findings import diagnose
from gradsift.advisor.layers import LayerSummary, module_times, summarize
from gradsift.advisor.recommendation import recommend
from gradsift.policy import Policy
from gradsift.records import Finding, RunData, RunInfo


@dataclass(frozen=True)
class StepTime:
    """Milliseconds of a typical step, without gradsift's own. None where nothing was timed."""

    step_ms: float
    optimizer_ms: float
    forward_ms: float | None
    backward_ms: float | None
    #: The time that gradsift measured itself using, over the rest of the run's time.
    overhead: float


@dataclass(frozen=True)
class Report:
    run: RunInfo
    verdict: str
    time: StepTime | None
    findings: tuple[Finding, ...]
    layers: tuple[LayerSummary, ...]
    #: For a profile, the recommended policy; for an applied run, the one that it used.
    policy: Policy | None


def report(data: RunData, total_steps: int | None = None) -> Report:
    if data.info.kind == "apply":
        policy = applied_policy(data)
        return Report(data.info, _applied_verdict(data, policy), _step_time(data), (), (), policy)
    layers = summarize(data)
    advice = recommend(data, total_steps, layers)
    findings = tuple(diagnose(data, layers))
    return Report(
        data.info, advice.verdict, _step_time(data), findings, tuple(layers), advice.policy
    )


def _step_time(data: RunData) -> StepTime | None:
    if not data.steps:
        return None
    ordinary = [step for step in data.steps if not step.traced] or data.steps
    times = module_times(data).values()
    overhead = sum(step.overhead_ms for step in data.steps)
    return StepTime(
        step_ms=statistics.median(step.wall_ms - step.overhead_ms for step in ordinary),
        optimizer_ms=statistics.median(step.optimizer_ms for step in ordinary),
        forward_ms=sum(forward for forward, _ in times) if times else None,
        backward_ms=sum(backward for _, backward in times) if times else None,
        overhead=overhead / (sum(step.wall_ms for step in data.steps) - overhead),
    )


def _applied_verdict(data: RunData, policy: Policy | None) -> str:
    if policy is None:
        return "Nothing was skipped: the policy has no rules, so this run can serve as a baseline."
    steps = Counter(skip.rule for skip in data.skips)
    if not steps:
        return f"Nothing was skipped in {data.info.steps} steps: no rule has come into force."
    acted = " and ".join(f"{rule} skipped work in {count}" for rule, count in steps.items())
    return (
        f"The rule {acted} of {data.info.steps} steps. "
        f"For the time saved, run: gradsift compare BASELINE {data.info.id}"
    )
