"""Divides the time of a traced step among its modules and nodes."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable

from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp


class Timeline:
    """Books every moment of a traced step to one account."""

    #: The account of our own hooks.
    OWN = "own"

    def __init__(self, clock: Clock) -> None:
        self.account: Hashable = None
        self.clock = clock
        self._marks: list[tuple[Stamp, Hashable]] = []
        self._settled: dict[Hashable, float] = {}

    @property
    def length(self) -> int:
        return len(self._marks)

    def rewind(self, length: int) -> None:
        """Take back the switches since it had this length."""
        del self._marks[length:]

    def switch(self, account: Hashable) -> Hashable:
        """Returns the account that was running."""
        before, self.account = self.account, account
        self._marks.append((self.clock.stamp(), account))
        return before

    def device_has_caught_up(self) -> bool:
        """Whether the device has got as far as the latest switch."""
        return not self._marks or self._marks[-1][0].reached()

    def settle(self) -> None:
        """Keep only the totals of the switches that the device has passed, to save memory."""
        reached = bisect.bisect(self._marks, False, key=lambda mark: not mark[0].reached())
        self._settled = self._totals(self._marks[:reached])
        del self._marks[: max(0, reached - 1)]

    def totals(self) -> dict[Hashable, float]:
        return self._totals(self._marks)

    def _totals(self, marks: list[tuple[Stamp, Hashable]]) -> dict[Hashable, float]:
        seconds = defaultdict(float, self._settled)
        for (start, account), (end, _) in itertools.pairwise(marks):
            seconds[account] += end.since(start)
        return dict(seconds)
