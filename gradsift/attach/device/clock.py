"""Times and values from a device that may run behind the host, read without waiting for it.

On the CPU everything is ready at once. On CUDA a stamp is an event, and a fetched tensor may be
read once a stamp that was taken after it has been reached.
"""

from __future__ import annotations

import bisect
import itertools
import time
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Stamp(NamedTuple):
    """A moment on the host, with a CUDA event for the same moment on the device."""

    host: float
    event: Any = None

    def reached(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()

    def since(self, earlier: Stamp) -> float:
        """Seconds, by the device's clock where both stamps have one."""
        if self.event is None or earlier.event is None:
            return self.host - earlier.host
        self.wait()
        earlier.wait()
        return max(0.0, earlier.event.elapsed_time(self.event) / 1e3)


class Clock:
    """Takes time stamps on the model's device, and copies tensors from it to the host."""

    def __init__(self, anchor: Tensor) -> None:
        # A parameter rather than its device: the model may be moved after we attach.
        self._anchor = anchor

    def follow(self, anchor: Tensor) -> None:
        self._anchor = anchor

    @property
    def lags(self) -> bool:
        return self._anchor.is_cuda

    @property
    def capturing(self) -> bool:
        """A CUDA graph is being captured, which reading an event would break."""
        return self._anchor.is_cuda and torch.cuda.is_current_stream_capturing()

    def stamp(self) -> Stamp:
        return Stamp(time.perf_counter(), self._event() if self.lags else None)

    def fetch(self, tensor: Tensor, *, fresh: bool = False) -> Tensor:
        """A copy on the host. A `fresh` tensor, which nothing else will change, need not be one."""
        if tensor.is_cpu:
            return tensor if fresh else tensor.detach().clone()
        # Our stamps say nothing about a second device, so a copy from one has to wait.
        ahead = tensor.is_cuda and tensor.device == self._anchor.device
        return tensor.detach().to("cpu", non_blocking=ahead)

    def keep(self, number: Tensor | float) -> Tensor | float:
        """A setting that may be a tensor, as it is now. Read it later with `float`."""
        return self.fetch(number) if isinstance(number, Tensor) else number

    def _event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._anchor.device))
        return event


class Timeline:
    """Books every moment of a traced step to one account."""

    #: The account of our own hooks.
    OWN = "own"

    def __init__(self, clock: Clock) -> None:
        self.account: Hashable = None
        self._clock = clock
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
        self._marks.append((self._clock.stamp(), account))
        return before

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
