"""Tells a step that is limited by the host from one that is limited by the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gradsift.attach.compat import autograd
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp
from gradsift.attach.lifecycle.pending_step import PendingStep

# Device work that is left after the backward pass counts from this share of the pass's time.
_LEFT_OVER = 0.1


class UntracedStep(NamedTuple):
    """The times of a step on an accelerator that no hook on its modules or nodes has slowed."""

    step_ms: float
    backward_ms: float
    optimizer_ms: float
    #: The device had finished the backward pass about as soon as the host had launched it.
    host_bound: bool


class LaunchWatch:
    """Compares the host's and the device's progress in untraced steps. It never waits."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._passes: list[tuple[Stamp, Stamp]] = []

    def on_backward(self) -> Callable[[], None] | None:
        if not self._clock.backend.has_events or autograd.in_backward():
            return None
        start = self._clock.stamp()
        return lambda: self._passes.append((start, self._clock.stamp()))

    def end(self, pending: PendingStep, report: Callable[[UntracedStep], None]) -> None:
        passes, self._passes = self._passes, []
        if not passes or not pending.updates:
            return
        (start, end), update = passes[-1], pending.updates[-1][0]
        caught_up = end.reached()

        def measure(done: PendingStep) -> None:
            # A loop that reads a value lets the device catch up, but then the host has waited.
            waited = update.host - end.host - update.since(end)
            host_bound = caught_up and waited < _LEFT_OVER * (end.host - start.host)
            own = done.overhead_s if host_bound else 0.0
            backward = sum(last.since(first) for first, last in passes)
            step = done.wall_s() - own
            report(UntracedStep(1e3 * step, 1e3 * backward, 1e3 * done.optimizer_s(), host_bound))

        pending.jobs.append(measure)
