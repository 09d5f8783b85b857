"""How long the ranks of a distributed run wait for each other."""

from __future__ import annotations

import statistics
from collections import Counter
from typing import NamedTuple

from gradsift.records import RunData, Step
from gradsift.units import milliseconds


class SlowestRank(NamedTuple):
    """The rank that was most often the slowest, and how long the others waited."""

    rank: int
    #: The share of steps in which it was the slowest.
    share_of_steps: float
    #: The typical wait of the quickest rank, and that as a share of a step.
    lag_ms: float
    lag_share: float


def untraced_steps(data: RunData) -> list[Step]:
    """The steps to compare ranks by. Tracing slows the first rank alone."""
    return [s for s in data.steps if not s.traced and s.wall_ms > s.overhead_ms]


def _share(ms: float, steps: list[Step]) -> float:
    return min(1.0, ms / statistics.median(step.wall_ms - step.overhead_ms for step in steps))


def communication_share(data: RunData) -> float:
    steps = untraced_steps(data)
    waits = [step.communication_ms for step in steps if step.communication_ms is not None]
    return _share(statistics.median(waits), steps) if waits else 0.0


def slowest_rank(data: RunData) -> SlowestRank | None:
    steps = [step for step in untraced_steps(data) if step.slowest_rank is not None]
    if not steps:
        return None
    [(rank, count)] = Counter(step.slowest_rank or 0 for step in steps).most_common(1)
    lag_ms = statistics.median(step.lag_ms or 0.0 for step in steps)
    return SlowestRank(rank, count / len(steps), lag_ms, _share(lag_ms, steps))


def describe(data: RunData) -> str | None:
    """A note on the ranks' waits. None for a run in one process."""
    model = data.model
    if model.ranks == 1:
        return None
    text = (
        f"{model.ranks} ranks trained under {model.engine}, and communication takes "
        f"{communication_share(data):.0%} of a step. Layer times were measured on the first rank."
    )
    if slowest := slowest_rank(data):
        text += (
            f" Rank {slowest.rank} was the slowest in {slowest.share_of_steps:.0%} of steps, and "
            f"the fastest rank typically waited {milliseconds(slowest.lag_ms)} for the slowest."
        )
    return text
