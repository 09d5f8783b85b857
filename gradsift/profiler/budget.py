"""How much time a profile may add to a run. What is optional is measured only within it."""

from __future__ import annotations

import statistics
from collections import deque

from gradsift.records import Step

# The time of so many steps, and this share of every step.
_STEPS, _SHARE = 10, 0.015
# Nobody notices this much, however short their steps are.
_UNNOTICED_MS = 100.0
_LATEST = 15


class Budget:
    """Compares gradsift's time in the steps so far with what those steps allow."""

    def __init__(self, *, unlimited: bool) -> None:
        self.unnoticed_ms = float("inf") if unlimited else _UNNOTICED_MS
        self._steps = 0
        self._spent_ms = 0.0
        self._latest_ms: deque[float] = deque(maxlen=_LATEST)

    def add(self, step: Step) -> None:
        self._steps += 1
        self._spent_ms += step.overhead_ms
        self._latest_ms.append(step.wall_ms - step.overhead_ms)

    @property
    def step_ms(self) -> float:
        """A typical step's time, without gradsift's."""
        return statistics.median_low(self._latest_ms or [0.0])

    @property
    def overdrawn(self) -> bool:
        return self._left_ms() < -self.unnoticed_ms

    def affords(self, ms: float, *, share: float = 1.0) -> bool:
        """Whether it fits in that share of what is left."""
        return ms <= max(self.unnoticed_ms, share * self._left_ms())

    def _left_ms(self) -> float:
        return self.step_ms * (_STEPS + _SHARE * self._steps) - self._spent_ms
