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
