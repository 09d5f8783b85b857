"""Holds finished steps and logged values, in order, until the device and other ranks catch up."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import SupportsFloat

from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp
from gradsift.attach.distributed.gatherer import StepGatherer
from gradsift.attach.lifecycle.opening import AnyWriter
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.lifecycle.step_counter import StepCounter
from gradsift.records import Metric, StepRecord

# How long the first rank waits for the others' last steps: usually, and when the loop has failed.
_TIMEOUT_S, _SHORT_TIMEOUT_S = 10.0, 1.0


@dataclass(frozen=True)
class _PendingMetric:
    """A logged value that may still be on its way from the device."""

    pending: PendingStep
    name: str
    value: SupportsFloat


class RecordQueue:
    """Passes a run's steps and metrics to its writer, without making the loop wait for them.

    `wants` says whether a step belongs to the run. `on_stored` is told of each step that goes.
    """

    def __init__(
        self,
        steps: StepCounter,
        clock: Clock,
        writer: AnyWriter,
        gatherer: StepGatherer | None,
        *,
        wants: Callable[[int], bool],
        on_stored: Callable[[StepRecord], None],
    ) -> None:
        self.gatherer = gatherer
        self._steps = steps
        self._clock = clock
        self._writer = writer
        self._wants = wants
        self._on_stored = on_stored
        self._timeout_s = 0.0
        self._waiting: deque[tuple[Stamp, PendingStep | _PendingMetric]] = deque()

    def add_metric(self, name: str, value: SupportsFloat) -> None:
        self._waiting.append((self._clock.send(), _PendingMetric(self._steps.latest, name, value)))

    def add_previous_step(self) -> bool:
        """Queue the step that has ended, and send what is ready. False if it was the run's last."""
        if (pending := self._steps.take_previous()) is not None:
            self._waiting.append((self._clock.send(), pending))
        # At the run's last step it waits, so that the hooks come off on time.
        self.send(wait=not self._wants(self._steps.current.step))
        return self._wants(self._steps.current.step)  # Some steps may have turned out to be none.

    def always_wait(self, *, briefly: bool) -> None:
        """The run is ending, so from now on `send` leaves nothing for later."""
        self._timeout_s = _SHORT_TIMEOUT_S if briefly else _TIMEOUT_S

    def send(self, wait: bool = False) -> None:
        """Send what is ready. With `wait` it sends all, however long the device takes."""
        for record in self._take(self._timeout_s or (_TIMEOUT_S if wait else 0.0)):
            if isinstance(record, StepRecord):
                self._writer.put(record)
                self._on_stored(record)
            elif self._wants(record.step):
                self._writer.put(record)

    def _take(self, timeout_s: float) -> Iterator[StepRecord | Metric]:
        while self._waiting and (timeout_s or self._waiting[0][0].reached()):
            ready, item = self._waiting[0]
            ready.wait()
            if isinstance(item, _PendingMetric):
                self._waiting.popleft()
                yield Metric(item.pending.step, item.name, float(item.value))
            elif float(item.overflow):
                self._waiting.popleft()
                for later in (*self._queued_steps(), self._steps.previous, self._steps.current):
                    if later is not None:
                        later.step -= 1
            elif self.gatherer is None or self.gatherer.gather(
                item, len(self._queued_steps()), timeout_s
            ):
                self._waiting.popleft()
                yield item.record()
            else:
                return

    def _queued_steps(self) -> list[PendingStep]:
        return [item for _, item in self._waiting if isinstance(item, PendingStep)]
