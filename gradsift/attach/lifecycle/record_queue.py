"""Holds finished steps and logged values, in order, until the device and other ranks catch up."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import SupportsFloat

from gradsift.attach.device.clock import Stamp
from gradsift.attach.distributed.gatherer import Relay
from gradsift.attach.lifecycle.pending_step import Draft
from gradsift.records import Metric, StepRecord


@dataclass(frozen=True)
class Logged:
    draft: Draft
    name: str
    value: SupportsFloat


class Outbox:
    def __init__(self, relay: Relay | None) -> None:
        self.relay = relay
        self._waiting: deque[tuple[Stamp, Draft | Logged]] = deque()

    def add(self, item: Draft | Logged, ready: Stamp) -> None:
        self._waiting.append((ready, item))

    def take(self, later: list[Draft], patience_s: float = 0.0) -> Iterator[StepRecord | Metric]:
        """Yield what is ready. `later` are the drafts that have not been added yet.

        With any patience it yields all, and waits for the device as long as that takes.
        """
        while self._waiting and (patience_s or self._waiting[0][0].reached()):
            ready, item = self._waiting[0]
            ready.wait()
            if isinstance(item, Logged):
                self._waiting.popleft()
                yield Metric(item.draft.step, item.name, float(item.value))
            elif item.overflow is not None and item.overflow.any():
                self._waiting.popleft()
                for draft in (*self._drafts(), *later):
                    draft.step -= 1
            elif self.relay is None or self.relay.passes(item, len(self._drafts()), patience_s):
                self._waiting.popleft()
                yield item.record()
            else:
                return

    def _drafts(self) -> list[Draft]:
        return [item for _, item in self._waiting if isinstance(item, Draft)]
