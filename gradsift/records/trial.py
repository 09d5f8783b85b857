"""A stored trial: a policy's runs beside their baselines and controls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

Mode = Literal["min", "max"]


class Score(NamedTuple):
    """One run's final value of the metric that a trial is judged by."""

    run: int
    value: float


@dataclass(frozen=True)
class Trial:
    """One policy's part of a trial. The three lists have a run for each seed."""

    #: As JSON.
    policy: str
    #: The profile that the policy came from.
    source: int | None
    total_steps: int
    metric: str
    mode: Mode
    target: float | None
    baselines: tuple[Score, ...]
    runs: tuple[Score, ...]
    controls: tuple[Score, ...]
    summary: str
    #: Whether changes in the machine's speed were taken out of the saving.
    without_drift: bool = False

    def involves(self, run: int) -> bool:
        members = (*self.baselines, *self.runs, *self.controls)
        return run == self.source or any(score.run == run for score in members)


@dataclass(frozen=True)
class TrialRun:
    """One run of a trial that has not finished."""

    #: "profile", "baseline", "policy" or "control", with a number if there are several policies.
    role: str
    seed: int
    steps: int
    #: Its id. None until it is stored.
    run: int | None = None
    #: Its final value of the trial's metric. None for a profile.
    score: float | None = None
    finished: bool = False


@dataclass(frozen=True)
class UnfinishedTrial:
    """How far a trial has got. It is stored until the trial has its result."""

    #: The same for every attempt at one trial. It stays the first field, as queries go by that.
    key: str
    #: The script's name. None for a trial of a function, which cannot be resumed.
    script: str | None
    #: The process that conducts it, and when that last wrote this, in seconds since the epoch.
    host: str
    pid: int
    updated: float
    #: Those that have started, in that order.
    runs: tuple[TrialRun, ...] = ()
    #: How many runs it will have at most, without a profile. 0 if it found no policy to try.
    planned_runs: int = 0
    metric: str | None = None
    #: Why it ended without a result, if it could still say so.
    stopped: str | None = None

    def run_ids(self) -> list[int]:
        return [one.run for one in self.runs if one.run is not None]
