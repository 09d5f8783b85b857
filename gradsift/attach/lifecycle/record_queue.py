"""Holds finished steps and logged values, in order, until the device and other ranks catch up."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import SupportsFloat

from gradsift.attach.device.clock import Stamp
from gradsift.attach.distributed.gatherer import StepGatherer
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.records import Metric, StepRecord


@dataclass(frozen=True)
class Logged:
    pending: PendingStep
    name: str
    value: SupportsFloat


class RecordQueue:
    def __init__(self, gatherer: StepGatherer | None) -> None:
        self.gatherer = gatherer
        self._waiting: deque[tuple[Stamp, PendingStep | Logged]] = deque()

    def add(self, item: PendingStep | Logged, ready: Stamp) -> None:
        self._waiting.append((ready, item))

    def take(
        self, later: list[PendingStep], patience_s: float = 0.0
    ) -> Iterator[StepRecord | Metric]:
        """Yield what is ready. `later` are the drafts that have not been added yet.

        With any patience it yields all, and waits for the device as long as that takes.
        """
        while self._waiting and (patience_s or self._waiting[0][0].reached()):
            ready, item = self._waiting[0]
            ready.wait()
            if isinstance(item, Logged):
                self._waiting.popleft()
                yield Metric(item.pending.step, item.name, float(item.value))
            elif item.overflow is not None and item.overflow.any():
                self._waiting.popleft()
                for pending in (*self._pending_steps(), *later):
                    pending.step -= 1
            elif self.gatherer is None or self.gatherer.passes(
                item, len(self._pending_steps()), patience_s
            ):
                self._waiting.popleft()
                yield item.record()
            else:
                return

    def _pending_steps(self) -> list[PendingStep]:
        return [item for _, item in self._waiting if isinstance(item, PendingStep)]
