"""Puts module and node hooks on the few steps that are traced, and takes them off again."""

from __future__ import annotations

import time
from collections.abc import Callable

from torch import Tensor

from gradsift.attach import internals
from gradsift.attach.calls import ModuleCalls
from gradsift.attach.run import Draft
from gradsift.attach.target import Target
from gradsift.profiler.costs import TypicalStep
from gradsift.profiler.kernels import KernelStep
from gradsift.profiler.plan import Tracing
from gradsift.profiler.timing import TimedStep
from gradsift.records import Model
from gradsift.store import Writer

_LACKS = "There are no layer timings, kernels or branches"


class Tracer:
    def __init__(self, target: Target, writer: Writer) -> None:
        #: The model as the first step showed it, if that could be traced.
        self.model: Model | None = None
        self._target = target
        self._writer = writer
        self._typical = TypicalStep(target.module_names)
        self._current: TimedStep | KernelStep | None = None
        self._tracing: Tracing | None = None
        self._possible = True
        if lacking := internals.missing():
            self._give_up(f"this version of torch lacks {', '.join(lacking)}")

    def begin(self, tracing: Tracing | None) -> None:
        if self._target.compiled:
            self._give_up("the model is compiled or scripted, and hooks would split its graph")
        if tracing is not None and self._possible:
            self._tracing = tracing
            kind = KernelStep if tracing is Tracing.KERNELS else TimedStep
            self._current = kind(self._target)

    def on_backward(self, roots: list[Tensor]) -> Callable[[], None] | None:
        return None if self._current is None else self._current.on_backward(roots)

    def end(self, draft: Draft, hook_s: float) -> None:
        """Add the trace to its step. `hook_s` is our time that the step has not yet booked."""
        elapsed = time.perf_counter() - draft.started - hook_s
        current = self._current
        self.remove()
        if isinstance(current, KernelStep):
            self._book(current.calls, draft)
            draft.kernels = current.kernels(draft.step)
            if current.stood_aside:
                self._writer.note("Kernel timings are missing: another torch.profiler was in use.")
        elif current is not None:
            self._book(current.survey.calls, draft)
            if current.effects.error is not None:
                raise current.effects.error
            draft.overhead_s += current.effects.overhead_s
            if self._tracing is Tracing.STRUCTURE:
                self.model = current.survey.model()
                self._check_visible(current)
            elif current.passes:
                draft.series |= current.rows()
                step_ms = 1e3 * (elapsed - draft.overhead_s)
                self._typical.add(current, step_ms, 1e3 * draft.optimizer_s)
                if graph := self._typical.graph():
                    self._writer.put(graph)

    def remove(self) -> None:
        current, self._current = self._current, None
        if current is not None:
            (current if isinstance(current, KernelStep) else current.survey).remove()

    def _book(self, calls: ModuleCalls, draft: Draft) -> None:
        if calls.error is not None:
            raise calls.error
        draft.traced = True
        draft.overhead_s += calls.overhead_s
        if calls.first_call_at is not None and self._tracing is not Tracing.STRUCTURE:
            draft.data_s = calls.first_call_at - draft.started

    def _check_visible(self, first: TimedStep) -> None:
        if not first.passes and not self._target.compiled:
            self._give_up(
                "the first step showed no module call followed by backward(), "
                "as happens under torch.compile or with torch.autograd.grad"
            )

    def _give_up(self, reason: str) -> None:
        self._possible = False
        self._writer.note(f"{_LACKS}: {reason}.")
