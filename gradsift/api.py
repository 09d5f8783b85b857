"""`gradsift.load`, `gradsift.recommend` and comparisons: the store joined to the advisor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING

from gradsift import advisor, tables
from gradsift.advisor.recommendation.candidates import GOALS, GoalName
from gradsift.advisor.recommendation.highway import MIN_COSINE
from gradsift.errors import GradsiftError, warn, whole_number
from gradsift.policy import Policy
from gradsift.policy.file.limits import MAX_STEPS
from gradsift.records import Mode, RunData, Trial
from gradsift.store import Database, Location, list_runs, locate, read_run

if TYPE_CHECKING:
    import pandas as pd

#: Gives a run by its id or name, for a caller who keeps those that it has read.
Reader = Callable[[int | str], RunData]


class StoredRun:
    """A run as it stood when it was loaded."""

    def __init__(self, data: RunData) -> None:
        self._data = data
        self.id: int = data.info.id
        self.name: str = data.info.name
        self.status: str = data.info.status
        #: How many steps are stored.
        self.steps: int = data.info.steps

    def frame(self, table: str) -> pd.DataFrame:
        """A table, such as "gradients" or "steps". `docs/reference.md` lists them."""
        return tables.frame(self._data, table)

    def __repr__(self) -> str:
        return f"<gradsift run {self.id} {self.name!r}: {self.status}, {self.steps} steps>"


def load(db: Location = None, *, run: int | str | None = None) -> StoredRun:
    """Read a run, by id or name. The default is the latest."""
    return StoredRun(read_run(locate(db), run))


def recommend(
    db: Location = None,
    *,
    run: int | str | None = None,
    total_steps: int | None = None,
    goal: GoalName = "balanced",
    min_cosine: float = MIN_COSINE,
) -> Policy:
    """The policy that a profile supports, with its predicted saving.

    It has no rules when skipping is unlikely to beat training for fewer steps. A profile that is
    too short, or has no timings, raises `GradsiftError`; one whose timings are unreliable warns.

    Args:
        db: A path or a database URL. The default is `GRADSIFT_DB`, or else `gradsift.db`.
        run: An id or a name. The default is the latest profile.
        total_steps: The length of the run that the prediction is for.
        goal: "careful", "balanced" or "fast": how much quality to risk for time.
        min_cosine: The least cosine similarity between Highway-BP's gradient and the true one.
    """
    data = read_run(locate(db), run, prefer="profile")
    policy, advice = advise(data, total_steps, goal, min_cosine)
    for caution in advice.cautions:
        warn(caution)
    return policy


def advise(
    data: RunData,
    total_steps: int | None,
    goal: GoalName,
    min_cosine: float = MIN_COSINE,
) -> tuple[Policy, advisor.Recommendation]:
    """The recommended policy, and all that goes with it."""
    if total_steps is not None:
        total_steps = whole_number("total_steps", total_steps, 1)
        if total_steps > MAX_STEPS:
            raise GradsiftError(f"total_steps must be at most {MAX_STEPS:,}. Count weight updates.")
    if not isinstance(goal, str) or goal not in GOALS:
        raise GradsiftError(f"goal must be 'careful', 'balanced' or 'fast', not {goal!r}.")
    if isinstance(min_cosine, bool) or not (isinstance(min_cosine, Real) and 0 < min_cosine <= 1):
        raise GradsiftError(
            f"min_cosine must be above 0 and at most 1, such as 0.99, not {min_cosine!r}."
        )
    advice = advisor.recommend(data, total_steps, goal, min_cosine=float(min_cosine))
    if advice.policy is None:
        raise GradsiftError(advice.verdict)
    return advice.policy, advice


def compare_trial(
    path: Database,
    trial: Trial,
    target: float | None = None,
    read: Reader | None = None,
    *,
    metric: str | None = None,
    mode: Mode | None = None,
) -> advisor.Comparison | None:
    """Over the seeds whose runs are all still stored. None if there is no such seed.

    The trial's own mode, target and scores hold only for its own metric.
    """
    read = read or functools.partial(read_run, path)
    stored = {info.id for info in list_runs(path)}
    seeds = zip(trial.baselines, trial.runs, trial.controls, strict=True)
    whole = [seed for seed in seeds if all(score.run in stored for score in seed)]
    if not whole:
        return None
    arms = ([read(score.run) for score in arm] for arm in zip(*whole, strict=True))
    compare_arms = functools.partial(advisor.compare, *arms, without_drift=trial.without_drift)
    if metric not in (None, trial.metric):
        return compare_arms(metric=metric, mode=mode, target=target)
    return compare_arms(
        metric=trial.metric,
        mode=mode or trial.mode,
        target=trial.target if target is None else target,
        scores={score.run: score.value for seed in whole for score in seed},
    )


def compare(
    db: Location,
    a: int | str,
    b: int | str,
    control: int | str | None,
    metric: str | None,
    mode: Mode | None,
    target: float | None,
    read: Reader | None = None,
) -> advisor.Comparison:
    """Two runs of one trial bring all its seeds and controls, unless another control is named."""
    if target is not None and not math.isfinite(target):
        raise GradsiftError(f"The target must be a value of the metric, not {target}.")
    path = locate(db)
    read = read or functools.partial(read_run, path)
    baseline, run = read(a), read(b)
    controls = [] if control is None else [read(control)]
    for trial in reversed(run.trials):
        arms = trial.baselines, trial.runs, trial.controls
        named = zip((baseline, run, *controls), arms, strict=False)
        ours = all(data.info.id in (score.run for score in arm) for data, arm in named)
        if ours and (found := compare_trial(path, trial, target, read, metric=metric, mode=mode)):
            return found
    return advisor.compare([baseline], [run], controls, metric=metric, mode=mode, target=target)
