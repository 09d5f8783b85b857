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
from gradsift.attach.lifecycle.pending_step import PendingStep, Piece

# Collectives keep ranks within a few steps of each other, so one that is this late has stopped.
_MOST_BEHIND = 20


class _Report(NamedTuple):
    own_s: float
    waited_s: float
    pieces: list[Piece | None]


class StepGatherer:
    def __init__(self, channel: RankChannel) -> None:
        #: Whether a rank has fallen silent. From then on nothing is relayed.
        self.broken = False
        self._channel = channel
        self._steps = 0

    def passes(self, pending: PendingStep, behind: int, patience_s: float) -> bool:
        """Whether the step can be recorded now. `behind` later steps are waiting for it."""
        if not self.broken:
            try:
                if not self._channel.leads:
                    self._send(pending)
                elif not self._receive(pending, patience_s):
                    if not patience_s and behind < _MOST_BEHIND:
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
        pieces = [values and _trimmed(values()) for values in pending.shared]
        self._channel.post(f"step/{self._steps}", _report(pending, pieces))

    def _receive(self, pending: PendingStep, patience_s: float) -> bool:
        box, ranks = f"step/{self._steps}", self._channel.ranks
        if not self._channel.wait_for(box, len(ranks) - 1, patience_s):
            return False
        others: list[_Report] = list(self._channel.collect(box).values())
        if any(len(other.pieces) != len(pending.shared) for other in others):
            raise ValueError("The ranks read different things.")
        by_value = itertools.zip_longest(*(other.pieces for other in others))
        pending.pieces += [[piece for piece in pieces if piece] for pieces in by_value]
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


def _report(pending: PendingStep, pieces: list[Any]) -> _Report:
    waited_s = pending.waited_s()
    return _Report(pending.wall_s() - pending.overhead_s - waited_s, waited_s, pieces)


def _trimmed(values: NDArray[Any]) -> Piece | None:
    """Without the zeros at its ends, which stand for the other ranks' parts."""
    held = values != 0
    if not held.any():
        return None
    start, stop = int(held.argmax()), len(held) - int(held[::-1].argmax())
    return Piece(start, values[start:stop])
