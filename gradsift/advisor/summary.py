"""All that the terminal and the dashboard say about one run."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from gradsift.advisor.analysis import ranks
from gradsift.advisor.analysis.kernels import LayerKernels, summarize_kernels
from gradsift.advisor.analysis.layers import LayerSummary, summarize
from gradsift.advisor.analysis.savings import Savings
from gradsift.advisor.analysis.thresholds import Threshold
from gradsift.advisor.comparison.outcomes import applied_policy
from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.findings import diagnose
from gradsift.advisor.recommendation.choice import Considered, recommend
from gradsift.advisor.recommendation.highway import HighwayAdvice
from gradsift.policy import Policy
from gradsift.records import Finding, RunData, RunInfo


@dataclass(frozen=True)
class StepTime:
    """Milliseconds of a typical step, without gradsift's own. None where nothing was timed."""

    step_ms: float
    data_ms: float | None
    forward_ms: float | None
    backward_ms: float | None
    #: The part of `backward_ms` that belongs to no module.
    unplaced_ms: float | None
    optimizer_ms: float | None
    #: The time that gradsift measured itself and its writer using, over the rest of the run's.
    overhead: float
    #: With several ranks: the wait for collectives that no other work hides.
    communication_ms: float | None = None
    #: The model is compiled: its layers were timed eagerly, and scaled to these times.
    layers_timed_eagerly: bool = False

    def parts(self) -> dict[str, float]:
        named = {
            "data": self.data_ms,
            "forward": self.forward_ms,
            "backward": self.backward_ms,
            "communication": self.communication_ms,
            "optimizer": self.optimizer_ms,
        }
        return {name: ms for name, ms in named.items() if ms is not None}


@dataclass(frozen=True)
class Report:
    """The verdict, findings and summaries of one run."""

    run: RunInfo
    verdict: str
    time: StepTime | None
    #: For a profile, the recommended policy; for an applied run, the one that it used.
    policy: Policy | None
    #: The run's own notes, and what a reader of its values should know.
    notes: tuple[str, ...]
    findings: tuple[Finding, ...] = ()
    layers: tuple[LayerSummary, ...] = ()
    kernels: tuple[LayerKernels, ...] = ()
    #: For a profile: the policies that the advisor considered, and `magnitude` thresholds.
    weighed: tuple[Considered, ...] = ()
    thresholds: tuple[Threshold, ...] = ()
    highway: HighwayAdvice | None = None
    #: What the terminal says of those two.
    remarks: tuple[str, ...] = ()
    #: For an applied run: its saving as a share, judged by its own full steps.
    time_saved: float | None = None
    #: For an applied run: in how many steps each guard held a rule back.
    held: dict[str, int] = field(default_factory=dict)


def report(data: RunData, estimates: Estimates | None = None) -> Report:
    time = step_time(data)
    notes = (*data.info.notes, *_clipping(data), *filter(None, [ranks.describe(data)]))
    if data.info.kind == "apply":
        return _applied(data, time, notes)
    estimates = estimates or Estimates(data)
    findings = diagnose(data, estimates)
    advice = recommend(data, findings=findings, estimates=estimates)
    return Report(
        run=data.info,
        verdict=advice.verdict,
        time=time,
        policy=advice.policy,
        notes=(*advice.cautions, *notes),
        findings=tuple(findings),
        layers=tuple(summarize(data)),
        kernels=tuple(summarize_kernels(data)),
        weighed=advice.weighed,
        thresholds=advice.thresholds,
        highway=advice.highway,
        remarks=advice.remarks,
    )


def _applied(data: RunData, time: StepTime | None, notes: tuple[str, ...]) -> Report:
    policy = applied_policy(data)
    if policy is None:
        verdict = (
            "Nothing was skipped: the policy has no rules, so this run can serve as a baseline."
        )
        return Report(data.info, verdict, time, None, notes)
    savings = Savings.of(data)
    tried = [t for t in data.trials if any(score.run == data.info.id for score in t.runs)]
    quality = (
        f"In its trial: {tried[-1].summary}"
        if tried
        else f"To check that, and the quality, run: gradsift compare BASELINE {data.info.id}"
    )
    held = Counter(
        guard for step in data.steps if step.held_by for guard in step.held_by.split(",")
    )
    if held:
        counts = ", ".join(f"{guard} in {count}" for guard, count in held.items())
        notes += (f"Guards held a rule back: {counts} of {data.info.steps} steps.",)
    verdict = f"{savings.sentence()} {quality}"
    return Report(
        data.info, verdict, time, policy, notes, time_saved=savings.share, held=dict(held)
    )


def _median(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.median(present) if present else None


def step_time(data: RunData) -> StepTime | None:
    if not data.steps:
        return None
    ordinary = [step for step in data.steps if not step.traced] or data.steps
    step_ms = statistics.median(step.wall_ms - step.overhead_ms for step in ordinary)
    timed = [step for step in data.steps if step.backward_ms and step.wall_ms > step.overhead_ms]

    def scaled(values: Iterable[float | None]) -> float | None:
        """As shares of their own steps, or on a drifting machine parts exceed the whole."""
        pairs = zip(values, timed, strict=True)
        return _median(step_ms * (ms or 0.0) / (s.wall_ms - s.overhead_ms) for ms, s in pairs)

    forward = data.series["forward_ms"].at(np.array([step.step for step in timed], np.int64))
    overhead = sum(step.overhead_ms for step in data.steps)
    rest = sum(step.wall_ms for step in data.steps) - overhead
    return StepTime(
        step_ms=step_ms,
        data_ms=_median(step.data_ms for step in ordinary),
        forward_ms=scaled(np.nansum(forward.values, axis=1).tolist()),
        backward_ms=scaled(step.backward_ms for step in timed),
        unplaced_ms=scaled(step.unplaced_ms for step in timed),
        optimizer_ms=_median(step.optimizer_ms for step in ordinary),
        overhead=(overhead + data.info.writer_ms) / rest if rest > 0 else 0.0,
        communication_ms=_median(step.communication_ms for step in ordinary),
        layers_timed_eagerly=data.graph is not None and data.graph.eager,
    )


def _clipping(data: RunData) -> list[str]:
    clipped = [step.clipped for step in data.steps if step.clipped is not None]
    if not clipped:
        return []
    return [
        f"Gradient values are after clipping, which changed {sum(clipped)} of {len(clipped)} steps."
    ]
