"""Sets two runs side by side: time, quality, and the predicted against the measured saving."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from gradsift.advisor.costs import predict
from gradsift.errors import GradsiftError, PolicyError
from gradsift.policy import Policy
from gradsift.policy.schema import from_text
from gradsift.records import Metric, RunData

_LAST_STEPS = 20


@dataclass(frozen=True)
class Outcome:
    id: int
    name: str
    steps: int
    #: The mean, leaving out the cold first step.
    step_ms: float
    seconds: float
    #: Each metric's mean over the last steps at the end of its series.
    metrics: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    a: Outcome
    b: Outcome
    #: The share of A's time for a step that B saves.
    measured_saving: float
    predicted_saving: float | None
    notes: tuple[str, ...]


def applied_policy(data: RunData) -> Policy | None:
    """The run's policy, if it has one with any rule."""
    if data.policy is None:
        return None
    policy = from_text(data.policy, "json", f"The policy of run {data.info.id}")
    return policy if policy.rules else None


def outcome(data: RunData) -> Outcome:
    """A run that skips pays for gradsift's work. One that does not is spared it, to be fair."""
    if applied_policy(data) is not None:
        times: list[float | None] = [step.wall_ms for step in data.steps]
    else:
        # What tracing costs cannot all be measured, so a traced step counts as an ordinary one.
        times = [None if step.traced else step.wall_ms - step.overhead_ms for step in data.steps]
    warm = [ms for ms in times[1:] if ms is not None]
    if not warm:
        raise GradsiftError(
            f"Run {data.info.id} has too few steps to time: {len(times)}. Pick a longer run."
        )
    step_ms = statistics.fmean(warm)
    by_name: dict[str, list[Metric]] = {}
    for metric in data.metrics:
        by_name.setdefault(metric.name, []).append(metric)
    finals = {}
    for name, logged in by_name.items():
        last = [metric.value for metric in logged if metric.step > logged[-1].step - _LAST_STEPS]
        finals[name] = sum(last) / len(last)
    return Outcome(
        id=data.info.id,
        name=data.info.name,
        steps=len(times),
        step_ms=step_ms,
        seconds=sum(step_ms if ms is None else ms for ms in times) / 1e3,
        metrics=finals,
    )


def compare(a: RunData, b: RunData) -> Comparison:
    first, second = outcome(a), outcome(b)
    return Comparison(
        a=first,
        b=second,
        measured_saving=1 - second.step_ms / first.step_ms,
        predicted_saving=_predicted(a, b),
        notes=tuple(_notes(a, b)),
    )


def _predicted(a: RunData, b: RunData) -> float | None:
    policy = applied_policy(b)
    if policy is None or applied_policy(a) is not None:
        return None
    if policy.predicted is not None:
        return policy.predicted.time_saved
    if a.graph is None or a.graph.reentrant:
        return None
    try:  # A policy written by hand is priced on A's profile.
        return predict(policy, a.model, a.graph, b.info.planned_steps or b.info.steps)
    except PolicyError:
        return None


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
    if not a.metrics or not b.metrics:
        notes.append("To compare quality, call run.log(loss=loss) in both runs.")
    return notes
