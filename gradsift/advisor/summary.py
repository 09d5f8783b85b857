"""All that the terminal and the dashboard say about one run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradsift.advisor.analysis import ranks
from gradsift.advisor.analysis.kernels import LayerKernels, summarize_kernels
from gradsift.advisor.analysis.layers import LayerSummary, summarize
from gradsift.advisor.analysis.loss_trend import diverged_at
from gradsift.advisor.analysis.savings import Savings
from gradsift.advisor.analysis.spikes import Spike, spikes
from gradsift.advisor.analysis.step_time import StepTime, step_time, typical_module_times
from gradsift.advisor.analysis.thresholds import Threshold
from gradsift.advisor.comparison.outcomes import applied_policy, curves, has_diverged
from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.cost.memory import freed_bytes, step_memory
from gradsift.advisor.findings import check_of, diagnose, headline
from gradsift.advisor.findings.causes import worst_of
from gradsift.advisor.recommendation.choice import Considered, recommend
from gradsift.advisor.recommendation.highway import HighwayAdvice
from gradsift.policy import Policy
from gradsift.records import Finding, Memory, RunData, RunInfo


@dataclass(frozen=True)
class Report:
    """The verdict, findings and summaries of one run."""

    run: RunInfo
    #: What is wrong with the run, if anything is, and otherwise the `advice`.
    verdict: str
    #: For a profile: whether a policy would save time. For an applied run: what its policy saved.
    advice: str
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
    #: For a profile: its spikes, its memory, and the bytes of that which the policy would free.
    spikes: tuple[Spike, ...] = ()
    memory: Memory | None = None
    freed_bytes: int = 0

    @property
    def is_sick(self) -> bool:
        return self.verdict != self.advice


def report(data: RunData, estimates: Estimates | None = None, *, grouped: bool = False) -> Report:
    time = step_time(data)
    notes = (
        *data.info.notes,
        *_clipping(data),
        *_thinning(data),
        *filter(None, [ranks.describe(data)]),
    )
    if data.info.kind == "apply":
        return _applied(data, time, notes)
    estimates = estimates or Estimates(data)
    findings = diagnose(data, estimates)
    advice = recommend(data, findings=findings, estimates=estimates)
    return Report(
        run=data.info,
        verdict=_trouble(findings) or advice.verdict,
        advice=advice.verdict,
        time=time,
        policy=advice.policy,
        notes=(*advice.cautions, *notes),
        findings=tuple(findings),
        layers=tuple(summarize(data, typical_module_times(data), grouped=grouped)),
        kernels=tuple(summarize_kernels(data)),
        weighed=advice.weighed,
        thresholds=advice.thresholds,
        highway=advice.highway,
        remarks=advice.remarks,
        spikes=tuple(spikes(data)),
        memory=step_memory(data),
        freed_bytes=freed_bytes(data, advice.policy) if advice.policy else 0,
    )


def _trouble(findings: Sequence[Finding]) -> str | None:
    if (worst := worst_of(findings)) is None:
        return None
    said = [headline(worst.finding), worst.fix]
    if cause := worst.cause:
        title = check_of(cause).title
        said.insert(1, f'The likely cause is "{title}", from step {cause.first_step}.')
    return " ".join(said)


def _divergence(data: RunData) -> str | None:
    if not has_diverged(curves(data)):
        return None
    return (
        f"This run diverged: its loss is NaN or infinite from step {diverged_at(data)}. To see "
        "where that begins, profile the run without a policy."
    )


def _applied(data: RunData, time: StepTime | None, notes: tuple[str, ...]) -> Report:
    policy = applied_policy(data)
    if policy is None:
        advice = (
            "Nothing was skipped: the policy has no rules, so this run can serve as a baseline."
        )
        return Report(data.info, _divergence(data) or advice, advice, time, None, notes)
    savings = Savings.of(data)
    tried = [t for t in data.trials if any(score.run == data.info.id for score in t.runs)]
    quality = (
        f"This run is part of a trial. {tried[-1].summary}"
        if tried
        else f"To check that, and the quality, run: gradsift compare BASELINE {data.info.id}"
    )
    held = Counter(
        guard for step in data.steps if step.held_by for guard in step.held_by.split(",")
    )
    if held:
        counts = ", ".join(f"{guard} in {count}" for guard, count in held.items())
        notes += (f"Guards held a rule back: {counts} of {data.info.steps} steps.",)
    advice = f"{savings.sentence()} {quality}"
    verdict = _divergence(data) or advice
    return Report(
        data.info, verdict, advice, time, policy, notes, time_saved=savings.share, held=dict(held)
    )


def _clipping(data: RunData) -> list[str]:
    clipped = [step.clipped for step in data.steps if step.clipped is not None]
    if not clipped:
        return []
    return [
        f"Gradient values are after clipping, which changed {sum(clipped)} of {len(clipped)} steps."
    ]


def _thinning(data: RunData) -> list[str]:
    if (thinning := data.thinning) is None:
        return []
    return [
        f"Old steps were thinned. From step {thinning.start} to {thinning.stop - 1}, one step in "
        f"{thinning.stride} is kept, and those around each spike. The steps table lists them."
    ]
