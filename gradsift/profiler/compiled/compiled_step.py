"""Traces one step of a compiled model, and scales the eager times to those of the real step."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Generic, TypeVar

from gradsift.attach.compat import autograd
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp
from gradsift.attach.graph.ops import Backward, Op
from gradsift.attach.graph.structure_step import StructureStep
from gradsift.attach.hooks.modules import compilations
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.profiler.compiled.extra_pass import ExtraPasses, OnBackward, why_not_now
from gradsift.profiler.compiled.real_calls import RealCall, RealCalls
from gradsift.profiler.compiled.real_pass import RealPass
from gradsift.profiler.compiled.refusal import Refusal
from gradsift.profiler.timing.products import ProductTimes
from gradsift.profiler.timing.timed_step import TimedPass, TimedStep
from gradsift.records import Model

_MOST_KINDS = 4
_BACKWARD_TIMES = ("backward_ms", "input_grad_ms", "weight_grad_ms")

_Trace = TypeVar("_Trace", StructureStep, TimedStep)
_Span = tuple[Stamp, Stamp]


class CompiledStep(Generic[_Trace]):
    """After the step's first backward pass of each kind, it has `trace` watch an eager copy.

    By then the real pass has freed its activations, so the two are never in memory together.
    """

    def __init__(
        self, target: Target, clock: Clock, passes: ExtraPasses, new_trace: Callable[[], _Trace]
    ) -> None:
        #: None until an extra pass has begun.
        self.trace: _Trace | None = None
        #: Why an extra pass was left out.
        self.refusal: str | None = None
        self._target = target
        self._clock = clock
        self._passes = passes
        self._new_trace: Callable[[], _Trace] = new_trace
        self._real = RealCalls(target, clock)
        self._kinds: set[frozenset[int]] = set()
        self._compilations = compilations()
        # The real step's forward calls and backward passes, those passes' losses, and our passes.
        self._forward: dict[tuple[int, int], _Span] = {}
        self._backward: list[_Span] = []
        self._losses: list[_Span] = []
        self._extra: list[_Span] = []
        self._update: Stamp | None = None

    @property
    def recompiled(self) -> bool:
        """Whether the step's times include a compilation."""
        return compilations() != self._compilations

    def remove(self) -> None:
        self._real.remove()
        if self.trace is not None:
            self.trace.remove()

    def on_backward(self, backward: Backward) -> Callable[[], None] | None:
        if autograd.in_backward() or self.refusal is not None:
            return None
        self.refusal = self._real.problem or why_not_now()
        if self.refusal is not None:
            return None
        real = RealPass(backward, self._real.calls, self._target, self._clock)
        again = real.parameters not in self._kinds and len(self._kinds) < _MOST_KINDS
        self._kinds.add(real.parameters)
        try:
            if again:
                real.watch()
        except Refusal as refusal:
            self.refusal = str(refusal)
            real.release()
            return None
        # Or the inputs of every micro-batch would be kept until the step ends.
        for call in real.passed:
            if call.ended is not None and not (again and call in real.calls):
                self._real.calls.remove(call)
        real.passed = []
        now = self._clock.stamp()
        for call in real.calls:
            # A call that has not ended goes on after each of its backward passes.
            start = self._resumed(call)
            self._forward[call.first, call.stop or len(self._backward)] = start, call.ended or now
        return functools.partial(self._after_backward, real, now, again, sys.exception())

    def _resumed(self, call: RealCall) -> Stamp:
        passes: list[_Span] = [] if call.ended else self._backward[-1:] + self._extra[-1:]
        return max([call.started, *(end for _, end in passes)], key=lambda stamp: stamp.host)

    def _after_backward(
        self, real: RealPass, started: Stamp, again: bool, handled: BaseException | None
    ) -> None:
        ended = self._clock.stamp()
        self._backward.append((started, ended))
        real.release()
        if not again or sys.exception() is not handled:  # The user's pass has raised.
            return
        self._losses.append((started, real.entered or started))
        try:
            self._passes.run(real, self._real.devices, self._start_trace)
        except Refusal as refusal:
            self.refusal = str(refusal)
        self._extra.append((ended, self._clock.stamp()))

    def _start_trace(self) -> OnBackward:
        if self.trace is None:
            self.trace = self._new_trace()
        return self.trace.on_backward

    def before_update(self) -> None:
        self._update = self._update or self._clock.stamp()

    def why_untraced(self) -> str | None:
        """At the end of the step."""
        if self.refusal is not None:
            return self.refusal
        if self.trace is None:
            return "the step had no call of backward()"
        if self.trace.calls.overflowed or self.trace.selector.left_out:
            return "the model has too many module calls or operations"
        return None if self.trace.graph_tracer.passes else "it called none of the model's modules"

    def between_s(self) -> float:
        """From the last backward pass, or the extra one after it, to the update."""
        last = max(self._backward[-1][1], self._extra[-1][1], key=lambda stamp: stamp.host)
        return max(0.0, self._update.since(last)) if self._update else 0.0

    def model(self: CompiledStep[StructureStep]) -> Model:
        assert self.trace is not None
        # Compiled code gives zeros to a parameter that leads only to an output without a loss.
        self.trace.selector.reached.update(*self._kinds)
        return self.trace.model()

    def extra_s(self) -> float:
        return _seconds(self._extra)

    def store(
        self: CompiledStep[TimedStep], pending: PendingStep, splits: ProductTimes
    ) -> list[TimedPass]:
        """As `TimedStep.store`, with times that add up to those of the real passes."""
        timed, overhead_s = self.trace, pending.overhead_s
        assert timed is not None
        passes = timed.store(pending, splits)
        pending.overhead_s = overhead_s  # The whole extra pass has been counted already.
        inside = [
            span
            for span in (*pending.waits, *pending.updates)
            if any(start.host <= span[0].host <= end.host for start, end in self._backward)
        ]
        real_s = max(0.0, _seconds(self._backward) - _seconds(inside))
        repeats = len(self._backward) / len(self._losses)
        losses = [min(real_s / len(passes), repeats * _seconds([span])) for span in self._losses]
        eager_s = sum(sum(one.seconds) for one in passes)
        scale = (real_s - sum(losses)) / (eager_s or 1.0)

        for name in _BACKWARD_TIMES:
            pending.series[name].values[:] *= scale
        forward = pending.series["forward_ms"]
        forward_ms = 1e3 * _seconds([*self._forward.values()])
        forward.values[:] *= forward_ms / (forward.values[forward.measured].sum() or 1.0)
        placed = pending.series["backward_ms"]
        pending.columns["backward_ms"] = 1e3 * real_s
        placed_ms = float(placed.values[placed.measured].sum())
        pending.columns["unplaced_ms"] = max(0.0, 1e3 * real_s - placed_ms)

        model = self._target.describe()
        scaled = []
        for one, loss_s in zip(passes, losses, strict=False):
            seconds = [scale * spent for spent in one.seconds]
            seconds[0] += loss_s
            parts = {index: _part(model, timed, op) for index, op in enumerate(one.seen.ops)}
            scaled.append(dataclasses.replace(one, seconds=seconds, factor=repeats, compiled=parts))
        return scaled


def _part(model: Model, timed: TimedStep, op: Op) -> str | None:
    """The compiled module whose one backward node does an op's work in the real pass."""
    if op.sequence is None:
        return None
    owner = timed.calls.owner(op.sequence)
    return model.compiled_part("" if owner is None else model.modules[owner])


def _seconds(spans: list[_Span]) -> float:
    return sum(end.since(start) for start, end in spans)
