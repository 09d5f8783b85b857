"""Sets a policy beside its baseline and its control: time, quality, and a verdict."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradsift import units
from gradsift.advisor.comparison import drift
from gradsift.advisor.comparison.differences import Difference
from gradsift.advisor.comparison.metric_names import in_words
from gradsift.advisor.comparison.outcomes import (
    Outcome,
    applied_policy,
    final_in_words,
    is_exact,
    outcome,
    step_times,
)
from gradsift.advisor.comparison.quality import Quality
from gradsift.advisor.comparison.verdicts import Verdict, judge
from gradsift.advisor.cost.pricing import predict, priceable
from gradsift.errors import GradsiftError, PolicyError
from gradsift.policy import Policy
from gradsift.records import Mode, RunData

# A control whose time is further than this from the policy's is not a fair one.
_SAME_TIME = 0.1
# Drift that changes a saving by less than this is not mentioned.
_SLIGHT_DRIFT = 0.02
# Savings that differ by more than this between seeds do not fix the control's length.
_UNSTEADY = 0.1


@dataclass(frozen=True)
class Comparison:
    """A policy's time and quality beside those of its baseline and its control.

    `a` is the baseline and `b` the policy.
    """

    a: Outcome
    b: Outcome
    control: Outcome | None
    #: The share of A's time for a step that B saves, and its standard deviation over seeds.
    measured_saving: float
    saving_deviation: float | None
    predicted_saving: float | None
    metric: str | None
    #: Whether lower or higher was taken to be better, and whether the metric counts as held out.
    mode: Mode
    held_out: bool
    #: The logged name that time to a target goes by, and that target.
    target_metric: str | None
    target: float | None
    against_baseline: Difference | None
    against_control: Difference | None
    #: None if these runs cannot tell.
    verdict: Verdict | None
    summary: str
    policy: Policy | None
    notes: tuple[str, ...]
    #: From a trial of several policies: the others, best first.
    others: tuple[Comparison, ...] = ()

    def __str__(self) -> str:
        """For people. Its form may change."""
        arms = {"baseline": self.a, "policy": self.b, "control": self.control}
        lines = [f"{role}: {self._arm(arm)}" for role, arm in arms.items() if arm is not None]
        lines += [*self.conclusions(), *(f"note: {note}" for note in self.notes)]
        lines += [
            f"also tried: {other.b.name}, saving {other.measured_saving:.1%}. {other.summary}"
            for other in self.others
        ]
        return "\n".join(lines)

    def conclusions(self) -> list[str]:
        spread = "" if self.saving_deviation is None else f" ± {100 * self.saving_deviation:.1f}"
        predicted = self.predicted_saving
        beside = "" if predicted is None else f", predicted {predicted:.1%}"
        lines = [f"Time saved in a step: measured {self.measured_saving:.1%}{spread}{beside}."]
        if self.metric is not None:
            better = in_words(self.mode)
            lines.append(f"The metric is the final {self.metric}, and {better} counts as better.")
        differences = {"baseline": self.against_baseline}
        if self.verdict is None:  # A verdict's summary has this one.
            differences["control"] = self.against_control
        lines += [
            f"Against the {role}, {self.metric} differs by {found}."
            for role, found in differences.items()
            if found is not None
        ]
        if self.verdict is not None and is_exact(self.policy):
            lines.append("The policy is exact: its gradients are the true ones, up to rounding.")
        return [*lines, self.summary]

    def _arm(self, arm: Outcome) -> str:
        parts = [f"{arm.steps} steps in {units.seconds(arm.seconds)}"]
        if arm.quality is not None:
            parts.append(f"{self.metric} {final_in_words(arm.quality)}")
        if self.target is not None:
            reached = arm.seconds_to_target
            when = "never" if reached is None else f"at {units.seconds(reached)}"
            parts.append(f"reached {self.target_metric} {final_in_words(self.target)} {when}")
        return ", ".join(parts)


def control_steps(
    baselines: Sequence[RunData],
    runs: Sequence[RunData],
    steps: int,
    *,
    without_drift: bool = False,
) -> int:
    """How many of the baseline's `steps` fit in the policy's time."""
    ratio = statistics.fmean(_time_ratios(baselines, runs, without_drift))
    return max(2, min(steps, round(steps * ratio)))


def compare(
    baselines: Sequence[RunData],
    runs: Sequence[RunData],
    controls: Sequence[RunData] = (),
    *,
    metric: str | None = None,
    mode: Mode | None = None,
    target: float | None = None,
    scores: Mapping[int, float] | None = None,
    without_drift: bool = False,
) -> Comparison:
    """Each list has a run for each seed. `scores`, by run, replace the metric's logged values.

    Without a `mode`, the metric's name decides whether lower or higher is better. `without_drift`
    takes changes in the machine's speed out of the saving. It is for runs that differ only in
    their policy, as a trial's do.
    """
    arms = [arm for arm in (baselines, runs, controls) if arm]
    for data in (*baselines, *runs, *controls):
        if data.thinning is not None:
            raise GradsiftError(
                f"Run {data.info.id} has had its old steps thinned, so its time is unknown. "
                "Compare runs that applied a policy, or profiles with a number of steps."
            )
    quality = Quality(arms, metric, mode, target, scores)
    a, b, *rest = (quality.add_to(outcome(*arm), arm) for arm in arms)
    savings = [1 - ratio for ratio in _time_ratios(baselines, runs, without_drift)]
    saving = statistics.fmean(savings)
    verdict, summary = judge(quality, baselines, runs, controls, saving)
    control = rest[0] if rest else None
    return Comparison(
        a=a,
        b=b,
        control=control,
        measured_saving=saving,
        saving_deviation=statistics.stdev(savings) if len(savings) > 1 else None,
        predicted_saving=_predicted(baselines[0], runs[0]),
        metric=quality.metric,
        mode=quality.mode,
        held_out=quality.held_out,
        target_metric=quality.target_metric,
        target=quality.target,
        against_baseline=quality.between(runs, baselines),
        against_control=quality.between(runs, controls),
        verdict=verdict,
        summary=summary,
        policy=applied_policy(runs[0]),
        notes=(
            *_notes(baselines[0], runs[0]),
            *(_drift_notes(baselines, runs, savings) if without_drift else ()),
            *_control_notes(b, control, controls),
            *_exact_notes(applied_policy(runs[0]), verdict),
            *quality.notes,
        ),
    )


def _time_ratios(
    baselines: Sequence[RunData], runs: Sequence[RunData], without_drift: bool
) -> list[float]:
    ratios = []
    for a, b in zip(baselines, runs, strict=True):
        slower = drift.slowdown(a, b) if without_drift else None
        times = step_times(b) if slower is None else step_times(b) / slower
        # The first step only stands in for an average one.
        ratios.append(float(times[1:].mean() / step_times(a).mean()))
    return ratios


def _drift_notes(
    baselines: Sequence[RunData], runs: Sequence[RunData], savings: Sequence[float]
) -> list[str]:
    notes = []
    by_clock = 1 - statistics.fmean(_time_ratios(baselines, runs, False))
    if abs(by_clock - statistics.fmean(savings)) >= _SLIGHT_DRIFT:
        # From the arms' mean times, which stand beside this note.
        plain, faster = (sum(step_times(one).mean() for one in arm) for arm in (baselines, runs))
        saved = 1 - faster / plain
        notes.append(
            f"The machine's speed drifted. By the clock, the policy saved {saved:.1%}. The "
            "measured saving and the control's steps leave the drift out, and the times do not."
        )
    if any(drift.slowdown(a, b) is None for a, b in zip(baselines, runs, strict=True)):
        notes.append(
            "The runs' forward passes could not be compared, so a change in the machine's speed "
            "cannot be told from the saving. A longer guards.warmup would show such a change."
        )
    if max(savings) - min(savings) > _UNSTEADY:
        notes.append(
            f"The seeds saved from {min(savings):.0%} to {max(savings):.0%}, so the control's "
            "length is uncertain. If the machine was busy, repeat the trial on an idle one."
        )
    return notes


def _predicted(a: RunData, b: RunData) -> float | None:
    policy = applied_policy(b)
    if policy is None or applied_policy(a) is not None:
        return None
    if policy.predicted is not None:
        return policy.predicted.time_saved
    try:  # A policy written by hand is priced on A's profile.
        return predict(policy, a, b.info.planned_steps or b.info.steps) if priceable(a) else None
    except PolicyError:
        return None


def _control_notes(b: Outcome, control: Outcome | None, runs: Sequence[RunData]) -> list[str]:
    notes = []
    if control is not None and abs(control.seconds / b.seconds - 1) > _SAME_TIME:
        notes.append(
            f"The control took {units.seconds(control.seconds)} and the policy "
            f"{units.seconds(b.seconds)}, so they were not given the same time, or the machine's "
            "speed drifted."
        )
    if any(applied_policy(data) is not None for data in runs):
        notes.append("The control skipped work too. It should be a plain run.")
    return notes


def _exact_notes(policy: Policy | None, verdict: Verdict | None) -> list[str]:
    exact = [rule.kind for rule in policy.rules if rule.exact] if policy else []
    if not exact or is_exact(policy) or verdict is None:
        return []
    return [
        f"The policy's {exact[0]} rule is exact and its others are lossy. The verdict is for all "
        "of them together. To see whether the lossy ones add to it, try the exact rule alone too."
    ]


def _notes(a: RunData, b: RunData) -> list[str]:
    notes = []
    if [(p.name, p.size) for p in a.model.parameters] != [
        (p.name, p.size) for p in b.model.parameters
    ]:
        notes.append("The runs trained different models.")
    if a.info.device != b.info.device:
        notes.append(f"The runs used different devices: {a.info.device} and {b.info.device}.")
    if a.info.steps != b.info.steps:
        notes.append("The runs differ in length, so their metrics are from different steps.")
    if applied_policy(a) is not None and applied_policy(b) is None:
        notes.append("To see a policy's saving, name the baseline first.")
    for data in (a, b):
        info = data.info
        if info.kind == "profile":
            notes.append(f"Run {info.id} is a profile; the profiler's own time is left out.")
        elif applied_policy(data) is not None and info.steps < (info.planned_steps or 0):
            notes.append(
                f"Run {info.id} has {info.steps} of its {info.planned_steps} steps, "
                "and the prediction is for all of them."
            )
    held = {step.held_by for step in b.steps}
    for guard in ("backoff", "min_density"):
        if any(guard in (guards or "").split(",") for guards in held):
            notes.append(f"In run {b.info.id}, the {guard} guard stopped the skipping.")
    return notes
