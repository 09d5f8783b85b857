"""How a run went: its time, and the curves of what it logged."""

from __future__ import annotations

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradsift.advisor.comparison.metric_names import is_held_out
from gradsift.errors import GradsiftError
from gradsift.policy import Policy
from gradsift.policy.schema import from_text
from gradsift.records import Floats, Integers, Metric, RunData, once_per_run
from gradsift.units import in_digits

#: A value that is logged for every batch is read as its mean over this many steps.
WINDOW = 20
# In half precision, the loss of a single batch can overflow without harm.
_BROKEN_STEPS = 3


@dataclass(frozen=True)
class Outcome:
    """One run, or the mean of one for each seed."""

    #: Those of the first run.
    id: int
    name: str
    runs: tuple[int, ...]
    steps: int
    #: The mean, leaving out the cold first step.
    step_ms: float
    seconds: float
    #: Each metric's last evaluation, or its mean over the last steps if every step logs it.
    metrics: dict[str, float]
    #: The final value of the metric that the runs are judged by.
    quality: float | None = None
    #: None if it never got there.
    seconds_to_target: float | None = None


class Curve(NamedTuple):
    """One logged name."""

    steps: Integers
    values: Floats
    #: The training time up to each of those steps.
    seconds: Floats
    #: Whether it is logged for every batch, as a training loss is. Otherwise it is an evaluation.
    per_batch: bool
    #: The value that was logged last.
    last: float

    def smoothed(self) -> Floats:
        """Each batch's mean with those of the `WINDOW` steps up to it. Evaluations stay apart."""
        if not self.per_batch:
            return self.values
        firsts = np.searchsorted(self.steps, self.steps - WINDOW, side="right")
        ends = np.arange(1, len(firsts) + 1)
        # Not by a running sum, in which one NaN would spoil every later window.
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(np.append(self.values, 0.0), np.c_[firsts, ends].ravel())[::2]
        means: Floats = sums / (ends - firsts)
        return means

    def final(self) -> float:
        if not self.per_batch:
            return self.last
        return mean(self.values[self.steps > self.steps[-1] - WINDOW].tolist())


def has_diverged(logged: Mapping[str, Curve]) -> bool:
    """Whether a run's training loss ended at NaN or infinity."""
    loss = logged.get("loss")
    return loss is not None and not np.isfinite(loss.values[-_BROKEN_STEPS:]).any()


def final_in_words(value: float | None, spec: str = ".4g") -> str:
    if value is None:
        return "–"
    return in_digits(value, spec) if math.isfinite(value) else "Diverged"


def applied_policy(data: RunData) -> Policy | None:
    """The run's policy, if it has one with any rule."""
    return None if data.policy is None else _with_rules(data.policy, data.info.id)


def is_exact(policy: Policy | None) -> bool:
    """Whether it has rules, and they all leave the gradients as they are."""
    return policy is not None and bool(policy.rules) and all(rule.exact for rule in policy.rules)


@functools.lru_cache(maxsize=32)
def _with_rules(text: str, run: int) -> Policy | None:
    policy = from_text(text, "json", f"The policy of run {run}")
    return policy if policy.rules else None


@once_per_run
def step_times(data: RunData) -> Floats:
    """Each step's time. A run with rules includes gradsift's own overhead, as its user pays that.

    We subtract the overhead from any other run, so that a policy doesn't look faster than it is.
    The cold first step counts as an ordinary one, as do a plain run's traced steps: what tracing
    costs cannot all be measured.
    """
    if applied_policy(data) is not None:
        times = np.array([step.wall_ms for step in data.steps])
    else:
        times = np.array([np.nan if s.traced else s.wall_ms - s.overhead_ms for s in data.steps])
    times[:1] = np.nan
    if np.isnan(times).all():
        raise GradsiftError(
            f"Run {data.info.id} has too few steps to time: {len(times)}. Pick a longer run."
        )
    return np.where(np.isnan(times), np.nanmean(times), times)


@once_per_run
def curves(data: RunData) -> dict[str, Curve]:
    numbers = np.array([step.step for step in data.steps])
    elapsed = np.concatenate([[0.0], step_times(data).cumsum() / 1e3])
    by_name: dict[str, list[Metric]] = defaultdict(list)
    for metric in data.metrics:
        by_name[metric.name].append(metric)
    found = {}
    for name, logged in by_name.items():
        logged.sort()
        steps = np.array([one.step for one in logged])
        per_batch = len(steps) > 1 and not is_held_out(name) and np.median(np.diff(steps)) <= 1
        read = logged[-1:] if per_batch else logged
        latest = [data.last_logged.get((one.step, name), one.value) for one in read]
        seconds = elapsed[np.searchsorted(numbers, steps, side="right")]
        values = np.array([one.value for one in logged] if per_batch else latest)
        found[name] = Curve(steps, values, seconds, bool(per_batch), latest[-1])
    return found


def mean(values: Sequence[float]) -> float:
    """Unlike `statistics.fmean`, it takes infinities of both signs."""
    return sum(values) / len(values)


def outcome(*runs: RunData) -> Outcome:
    times = [step_times(data) for data in runs]
    finals = [{name: curve.final() for name, curve in curves(data).items()} for data in runs]
    shared = [name for name in finals[0] if all(name in final for final in finals)]
    return Outcome(
        id=runs[0].info.id,
        name=runs[0].info.name,
        runs=tuple(data.info.id for data in runs),
        steps=round(statistics.fmean(map(len, times))),
        step_ms=statistics.fmean(float(ms.mean()) for ms in times),
        seconds=statistics.fmean(float(ms.sum()) for ms in times) / 1e3,
        metrics={name: mean([final[name] for final in finals]) for name in shared},
    )
