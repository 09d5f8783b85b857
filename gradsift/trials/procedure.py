"""What every trial does: the order of its runs, the control's length, and the stored result."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from gradsift import advisor
from gradsift.advisor import Comparison
from gradsift.advisor.comparison.differences import rank
from gradsift.advisor.comparison.outcomes import curves, has_diverged
from gradsift.advisor.comparison.runs import control_steps
from gradsift.policy import Policy
from gradsift.policy.schema import FORMAT, to_text
from gradsift.records import Mode, RunData, Score, Trial
from gradsift.store import Database, save_trial
from gradsift.trials.progress import Progress
from gradsift.trials.status import TrialStatus

_PLAIN = Policy(format=FORMAT, rules=())
# A gradient scaler's overflows are not steps, so a loop may fall a little short.
_SHORT_SHARE, _SHORT_STEPS = 0.02, 16


class Task(NamedTuple):
    """One run that a trial needs."""

    role: str
    policy: Policy
    steps: int
    seed: int

    @property
    def name(self) -> str:
        return f"trial-{self.role}-seed{self.seed}"

    def __str__(self) -> str:
        return f"{self.role}, seed {self.seed}, {self.steps} steps"


class FinishedRun(NamedTuple):
    """One run of a trial, and its final value of the metric."""

    data: RunData
    score: float

    @classmethod
    def of(cls, data: RunData, value: float) -> FinishedRun:
        """A run that diverged has no score, although a metric such as accuracy stays a number."""
        return cls(data, math.nan if has_diverged(curves(data)) else value)


class Runner(Protocol):
    """Trains a trial's runs, and stores them in the database at `path`."""

    path: Database
    #: The runner tells it each run's id, as soon as that is known.
    status: TrialStatus

    @property
    def metric(self) -> str | None:
        """The name of the scores. It is known once a run has finished."""

    def finished(self, task: Task) -> FinishedRun | None:
        """The run, if an earlier attempt at this trial has left it."""

    def run(self, task: Task, on_step: Callable[[int], None]) -> FinishedRun:
        """Train it, and tell `on_step` now and then how many steps are done."""


def is_one_of_several(run_name: str) -> bool:
    """Whether a policy's run is from a trial of several, which numbers its policies."""
    return re.match(r"trial-policy\d", run_name) is not None


def accepted_steps(steps: int) -> range:
    """The numbers of weight updates that pass for a run of this length."""
    short = max(_SHORT_SHARE * steps, min(_SHORT_STEPS, steps // 5))
    return range(max(2, math.ceil(steps - short)), steps + 2)


def most_runs(seeds: int, policies: int = 1) -> int:
    return seeds * (1 + 2 * policies)


def conduct(
    runner: Runner,
    policies: Sequence[Policy],
    total_steps: int,
    seeds: Sequence[int],
    mode: Mode | None,
    target: float | None = None,
) -> Comparison:
    """The comparison for the policy that did best against its control, with the `others`.

    Without a `mode`, the metric's name decides.
    """
    progress = Progress(most_runs(len(seeds), len(policies)))

    def run(task: Task) -> FinishedRun:
        runner.status.plan(progress.runs)
        runner.status.start(task.role, task.seed, task.steps)
        if (found := runner.finished(task)) is not None:
            progress.keep(str(task), found.data.info.id)
        else:
            with progress.run(str(task), task.steps) as on_step:
                found = runner.run(task, on_step)
        runner.status.finish(found.data.info.id, runner.metric, found.score)
        return found

    names = [f"policy{n}" if len(policies) > 1 else "policy" for n in range(1, len(policies) + 1)]
    arms = {"baseline": _PLAIN, **dict(zip(names, policies, strict=True))}
    done: dict[str, list[FinishedRun]] = {name: [] for name in arms}
    for number, seed in enumerate(seeds):
        # Alternating, so that drift which cannot be measured favours neither.
        for name in list(arms)[:: -1 if number % 2 else 1]:
            done[name].append(run(Task(name, arms[name], total_steps, seed)))

    baselines = done["baseline"]
    plain = {total_steps: baselines}
    found = []
    for name, policy in zip(names, policies, strict=True):
        steps = control_steps(_data(baselines), _data(done[name]), total_steps, without_drift=True)
        if steps in plain:
            same = "saves no time" if steps == total_steps else "saves as much as another"
            progress.drop(len(seeds), f"the {name} {same}")
        else:
            control = name.replace("policy", "control")
            plain[steps] = [run(Task(control, _PLAIN, steps, seed)) for seed in seeds]
        three = baselines, done[name], plain[steps]
        found.append(_compare_and_store(runner, policy, three, total_steps, mode, target))

    best, *others = sorted(found, key=_rank)
    return dataclasses.replace(best, others=tuple(others))


def _compare_and_store(
    runner: Runner,
    policy: Policy,
    arms: Sequence[Sequence[FinishedRun]],
    total_steps: int,
    mode: Mode | None,
    target: float | None,
) -> Comparison:
    metric = runner.metric
    assert metric is not None
    scores = {run.data.info.id: run.score for arm in arms for run in arm}
    found = advisor.compare(
        *map(_data, arms),
        metric=metric,
        mode=mode,
        target=target,
        scores=scores,
        without_drift=True,
    )
    a, b, c = (tuple(Score(run.data.info.id, run.score) for run in arm) for arm in arms)
    source, text = policy.source.run if policy.source else None, to_text(policy, "json")
    record = Trial(
        text, source, total_steps, metric, found.mode, target, a, b, c, found.summary, True
    )
    # A finished trial may be asked for again. By their text, as a NaN equals nothing.
    if repr(record) not in map(repr, arms[1][0].data.trials[-1:]):
        save_trial(runner.path, record)
    return dataclasses.replace(found, policy=policy)


def _data(runs: Sequence[FinishedRun]) -> list[RunData]:
    return [run.data for run in runs]


def _rank(compared: Comparison) -> tuple[int, float]:
    assert compared.against_control is not None
    return rank(compared.against_control, compared.mode)
