"""Holds finished steps and logged values, in order, until the device has caught up with them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import SupportsFloat

from gradsift.attach.clock import Stamp
from gradsift.attach.draft import Draft
from gradsift.records import Metric, StepRecord


@dataclass(frozen=True)
class Logged:
    draft: Draft
    name: str
    value: SupportsFloat


class Outbox:
    def __init__(self) -> None:
        self._waiting: deque[tuple[Stamp, Draft | Logged]] = deque()

    def add(self, item: Draft | Logged, ready: Stamp) -> None:
        self._waiting.append((ready, item))

    def take(self, later: list[Draft], *, wait: bool = False) -> Iterator[StepRecord | Metric]:
        """Yield what is ready. `later` are the drafts that have not been added yet."""
        while self._waiting and (wait or self._waiting[0][0].reached()):
            ready, item = self._waiting.popleft()
            ready.wait()
            if isinstance(item, Logged):
                yield Metric(item.draft.step, item.name, float(item.value))
            elif item.overflow is not None and item.overflow.any():
                queued = [other for _, other in self._waiting if isinstance(other, Draft)]
                for draft in (*queued, *later):
                    draft.step -= 1
            else:
                yield item.record()
