"""Brings every rank's part of a step to the first rank, which stores it.

No rank waits for another here, except the first at the run's end.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradsift.attach.distributed.channel import GONE, RankChannel
from gradsift.attach.lifecycle.pending_step import PendingStep, RankPart

# Collectives keep ranks within a few steps of each other, so one that is this late has stopped.
_MOST_BEHIND = 20


class _Report(NamedTuple):
    """What one rank sends the first rank about one step."""

    own_s: float
    waited_s: float
    rank_parts: list[RankPart | None]


class StepGatherer:
    """Brings the other ranks' times and values for each step to the first rank."""

    def __init__(self, channel: RankChannel) -> None:
        #: Whether a rank has fallen silent. From then on nothing is gathered.
        self.broken = False
        self._channel = channel
        self._steps = 0

    def gather(self, pending: PendingStep, behind: int, timeout_s: float) -> bool:
        """Whether the step can be recorded now. `behind` later steps are waiting for it."""
        if not self.broken:
            try:
                if not self._channel.leads:
                    self._send(pending)
                elif not self._receive(pending, timeout_s):
                    if not timeout_s and behind < _MOST_BEHIND:
                        return False
                    self._break()
            except GONE:
                self._break()
            self._steps += 1
        # One rank's part of a statistic would pass for the whole.
        if not self._channel.leads or (self.broken and pending.shared):
            pending.jobs.clear()
        return True

    def _send(self, pending: PendingStep) -> None:
        if self._steps % _MOST_BEHIND == 1 and any(map(self._channel.signalled, ("deaf", "left"))):
            self.broken = True
            return
        rank_parts = [values and _trimmed(values()) for values in pending.shared]
        self._channel.post(f"step/{self._steps}", _report(pending, rank_parts))

    def _receive(self, pending: PendingStep, timeout_s: float) -> bool:
        box, ranks = f"step/{self._steps}", self._channel.ranks
        if not self._channel.wait_for(box, len(ranks) - 1, timeout_s):
            return False
        others: list[_Report] = list(self._channel.collect(box).values())
        if any(len(other.rank_parts) != len(pending.shared) for other in others):
            raise ValueError("The ranks read different things.")
        by_value = itertools.zip_longest(*(other.rank_parts for other in others))
        pending.rank_parts += [[piece for piece in rank_parts if piece] for rank_parts in by_value]
        reports = [_report(pending, []), *others]
        own = np.array([report.own_s for report in reports])
        # The last rank to reach a collective waits for nothing but the transfer.
        pending.columns["communication_ms"] = 1e3 * min(report.waited_s for report in reports)
        pending.columns["slowest_rank"] = ranks[own.argmax()]
        pending.columns["lag_ms"] = 1e3 * float(np.ptp(own))
        return True

    def _break(self) -> None:
        self.broken = True
        with contextlib.suppress(*GONE):
            self._channel.signal("deaf")


def _report(pending: PendingStep, rank_parts: list[Any]) -> _Report:
    waited_s = pending.waited_s()
    return _Report(pending.wall_s() - pending.overhead_s - waited_s, waited_s, rank_parts)


def _trimmed(values: NDArray[Any]) -> RankPart | None:
    """Without the zeros at its ends, which stand for the other ranks' parts."""
    held = values != 0
    if not held.any():
        return None
    start, stop = int(held.argmax()), len(held) - int(held[::-1].argmax())
    return RankPart(start, values[start:stop])
