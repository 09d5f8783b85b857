"""Brings every rank's part of a step to the first rank, which stores it.

No rank waits for another here, except the first at the run's end.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradsift.attach.distributed.channel import GONE, Team
from gradsift.attach.lifecycle.pending_step import Draft, Piece

# Collectives keep ranks within a few steps of each other, so one that is this late has stopped.
_MOST_BEHIND = 20


class _Report(NamedTuple):
    own_s: float
    waited_s: float
    pieces: list[Piece | None]


class Relay:
    def __init__(self, team: Team) -> None:
        #: Whether a rank has fallen silent. From then on nothing is relayed.
        self.broken = False
        self._team = team
        self._steps = 0

    def passes(self, draft: Draft, behind: int, patience_s: float) -> bool:
        """Whether the step can be recorded now. `behind` later steps are waiting for it."""
        if not self.broken:
            try:
                if not self._team.leads:
                    self._send(draft)
                elif not self._receive(draft, patience_s):
                    if not patience_s and behind < _MOST_BEHIND:
                        return False
                    self._break()
            except GONE:
                self._break()
            self._steps += 1
        # One rank's part of a statistic would pass for the whole.
        if not self._team.leads or (self.broken and draft.shared):
            draft.jobs.clear()
        return True

    def _send(self, draft: Draft) -> None:
        if self._steps % _MOST_BEHIND == 1 and any(map(self._team.signalled, ("deaf", "left"))):
            self.broken = True
            return
        pieces = [values and _trimmed(values()) for values in draft.shared]
        self._team.post(f"step/{self._steps}", _report(draft, pieces))

    def _receive(self, draft: Draft, patience_s: float) -> bool:
        box, ranks = f"step/{self._steps}", self._team.ranks
        if not self._team.wait_for(box, len(ranks) - 1, patience_s):
            return False
        others: list[_Report] = list(self._team.collect(box).values())
        if any(len(other.pieces) != len(draft.shared) for other in others):
            raise ValueError("The ranks read different things.")
        by_value = itertools.zip_longest(*(other.pieces for other in others))
        draft.pieces += [[piece for piece in pieces if piece] for pieces in by_value]
        reports = [_report(draft, []), *others]
        own = np.array([report.own_s for report in reports])
        # The last rank to reach a collective waits for nothing but the transfer.
        draft.columns["communication_ms"] = 1e3 * min(report.waited_s for report in reports)
        draft.columns["slowest_rank"] = ranks[own.argmax()]
        draft.columns["lag_ms"] = 1e3 * float(np.ptp(own))
        return True

    def _break(self) -> None:
        self.broken = True
        with contextlib.suppress(*GONE):
            self._team.signal("deaf")


def _report(draft: Draft, pieces: list[Any]) -> _Report:
    waited_s = draft.waited_s()
    return _Report(draft.wall_s() - draft.overhead_s - waited_s, waited_s, pieces)


def _trimmed(values: NDArray[Any]) -> Piece | None:
    """Without the zeros at its ends, which stand for the other ranks' parts."""
    held = values != 0
    if not held.any():
        return None
    start, stop = int(held.argmax()), len(held) - int(held[::-1].argmax())
    return Piece(start, values[start:stop])
