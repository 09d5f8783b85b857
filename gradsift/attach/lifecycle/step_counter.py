"""Counts a run's steps, and times the optimizer updates in them."""

from __future__ import annotations

import time
from collections.abc import Callable

from torch import Tensor

from gradsift.attach.compat.optimizers import has_gradient_hook, overflow_flag
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target


class StepCounter:
    """Knows which step the loop is in, and which step an optimizer's update belongs to.

    A step ends with the first optimizer's update. Another optimizer may update just before that,
    or just after it. An update that a gradient scaler cancels is no step: `wait_for_overflow` says
    whether that must be known at once, even if it means waiting for the device.

    Optimizers may also update inside `backward()`. The step then ends with that pass, unless the
    first optimizer is one that updates after it.
    """

    def __init__(
        self, target: Target, clock: Clock, start_step: int, *, wait_for_overflow: bool
    ) -> None:
        self.current = PendingStep(start_step, clock.stamp())
        #: The step that has just ended, while another optimizer may still add to it.
        self.previous: PendingStep | None = None
        #: The step of the latest backward pass, which logged values belong to.
        self.latest = self.current
        self.backward_passes = 0
        #: Whether the update under way is inside a backward pass.
        self.in_backward = False
        #: Whether the latest backward pass ended a step.
        self.ended_by_backward = False
        #: Whether the run fetches values in every step.
        self.reads_every_step = False
        #: Whether an optimizer's update may count as one, even if a scaler has cancelled it.
        self.may_count_overflow: Callable[[int], bool] = lambda optimizer: False
        # The optimizers that have ever updated inside a pass, and whether the first has outside.
        self._inside: set[int] = set()
        self._first_outside = False
        self._optimizers = target.optimizers
        self._clock = clock
        self._wait_for_overflow = wait_for_overflow
        # For each optimizer that is updating: when it started, paused for its closure, and so on.
        self._stamps: dict[int, list[Stamp]] = {}

    @property
    def updating(self) -> bool:
        return bool(self._stamps)

    @property
    def previous_is_complete(self) -> bool:
        return self.previous is not None and len(self.previous.updated) == len(self._optimizers)

    def take_previous(self) -> PendingStep | None:
        previous, self.previous = self.previous, None
        return previous

    def restart_at(self, step: int) -> None:
        """Give the current step another number, and time it from now."""
        self.current.step, self.current.started = step, self._clock.stamp()

    def count_backward(self) -> None:
        self.latest = self.current
        self.backward_passes += 1
        self.ended_by_backward = False

    def step_of(self, optimizer: int) -> PendingStep:
        previous = self.previous
        if previous is not None and optimizer not in previous.updated and not self.in_backward:
            return previous
        return self.current

    def overflowed(self, optimizer: int) -> bool:
        """Under a gradient scaler, a fused optimizer is called even when it will change nothing."""
        flag = overflow_flag(self._optimizers[optimizer])
        if flag is None or self._reads_overflow_later():
            return False
        return not (self._clock.lags and self.may_count_overflow(optimizer)) and bool(flag)

    def read_first_optimizer(self) -> None:
        """Add its learning rate to the current step, and an overflow flag that is still unread."""
        first = self._optimizers[0]
        if self._reads_overflow_later() and isinstance(flag := overflow_flag(first), Tensor):
            self.current.overflow = self._clock.fetch(flag)
        if (rate := first.param_groups[0].get("lr")) is not None:
            kept = self._clock.keep(rate)
            self.current.jobs.append(lambda done: done.columns.update(lr=float(kept)))

    def start_timer(self, optimizer: int) -> None:
        self._stamps[optimizer] = [self._clock.stamp()]

    def toggle_timer(self, optimizer: int) -> None:
        """Pause or resume it, around a call of the optimizer's closure."""
        self._stamps[optimizer].append(self._clock.stamp())

    def stop_timer(self, optimizer: int) -> Stamp:
        """Add the update's time to its step. Returns the moment at which the update ended."""
        stamps = [*self._stamps.pop(optimizer), self._clock.stamp()]
        pending = self.step_of(optimizer)
        pending.updates += zip(stamps[::2], stamps[1::2], strict=False)
        pending.updated_by += [optimizer] * (len(stamps) // 2)
        return stamps[-1]

    def count_update(self, optimizer: int) -> None:
        if self.in_backward:
            self._inside.add(optimizer)
        else:
            self.step_of(optimizer).updated.add(optimizer)
            self._first_outside |= optimizer == 0

    def count_pass_with_updates(self) -> bool:
        """A backward pass in which optimizers updated has ended. Whether the step ends with it."""
        self.current.updated |= self._inside
        self.ended_by_backward = 0 in self._inside or not self._first_is_still_to_update()
        return self.ended_by_backward

    def end_step(self, stopped: Stamp) -> None:
        """The time since `stopped` was gradsift's own."""
        pending = self.current
        pending.overhead_s += time.perf_counter() - stopped.host
        if pending.updates and not pending.probes and not pending.updates[-1][0].reached():
            pending.overhead_s = 0.0  # The device had work to do all along.
        # If reading the step's values is going to wait, the wait is the step's time and not ours.
        clock = self._clock
        pending.ended = clock.stamp_when_done() if self.reads_every_step else clock.stamp()
        self.latest = pending  # Also for gradients that came from `autograd.grad`.
        self.previous, self.current = pending, PendingStep(pending.step + 1, pending.ended)

    def _first_is_still_to_update(self) -> bool:
        """One whose parameters have been frozen so far has not shown where it updates."""
        held = (p for group in self._optimizers[0].param_groups for p in group["params"])
        return self._first_outside or any(
            p.grad is not None and not has_gradient_hook(p) for p in held
        )

    def _reads_overflow_later(self) -> bool:
        return not self._wait_for_overflow and self._clock.lags
