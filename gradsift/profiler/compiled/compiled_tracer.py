"""Chooses the steps of a compiled model that get an extra pass, and stores what those found."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from gradsift.attach.device.clock import Clock
from gradsift.attach.graph.ops import Backward
from gradsift.attach.graph.structure_step import StructureStep
from gradsift.attach.lifecycle.opening import AnyWriter
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.policy.compiled import MOST_RECOMPILATIONS
from gradsift.profiler.compiled.compiled_step import CompiledStep
from gradsift.profiler.compiled.extra_pass import ExtraPasses, why_impossible
from gradsift.profiler.plan import Tracing
from gradsift.profiler.timing.products import ProductTimes
from gradsift.profiler.timing.timed_step import TimedStep
from gradsift.profiler.timing.typical_step import TypicalStep, step_times
from gradsift.records import Model

# An extra pass costs more than a step, so after the first two, only one timed step in four has one.
_FIRST, _EVERY = 2, 4
_LEFT_OUT = "the model is compiled, and the extra eager pass that would show them was left out"
_EAGER = (
    "The model is compiled, so its layers were timed in extra eager passes, and those times were "
    "scaled to the compiled step's own. Its kernels were not timed."
)


class CompiledTracer:
    """Does for a compiled model what `StepTracer` does for a plain one."""

    def __init__(self, target: Target, clock: Clock, writer: AnyWriter, *, probes: bool) -> None:
        #: Whether a step has been timed since the model last changed.
        self.has_timed = False
        self._target = target
        self._clock = clock
        self._writer = writer
        self._probes = probes
        self._structure: CompiledStep[StructureStep] | None = None
        self._timed: CompiledStep[TimedStep] | None = None
        self.forget_model()

    @property
    def tracing(self) -> bool:
        return (self._structure or self._timed) is not None

    def forget_model(self) -> None:
        self._passes = ExtraPasses(self._target)
        self.typical = TypicalStep(list(self._target.module_names))
        self._offered = 0
        self.has_timed = self._stopped = False

    def begin(self, tracing: Tracing | None) -> str | None:
        """Returns why there can be no traces at all, if that is so."""
        target, clock = self._target, self._clock
        if not self._probes:
            return f'{_LEFT_OUT}, because probes=False and detail="light" forbid extra passes'
        if why := why_impossible(target):
            return f"{_LEFT_OUT}, because {why}"
        if tracing is Tracing.STRUCTURE:
            self._structure = CompiledStep(
                target, clock, self._passes, lambda: StructureStep(target)
            )
        elif tracing is Tracing.TIMINGS and not self._stopped:
            self._offered += 1
            if self._offered <= _FIRST or self._offered % _EVERY == 0:
                self._timed = CompiledStep(
                    target, clock, self._passes, lambda: TimedStep(target, clock)
                )
        return None

    def on_backward(self, backward: Backward) -> Callable[[], None] | None:
        step = self._structure or self._timed
        return None if step is None else step.on_backward(backward)

    def before_update(self, *, in_backward: bool) -> None:
        if self._timed is not None and not in_backward:
            self._timed.before_update()

    def end(self, pending: PendingStep) -> Model | str | None:
        """Returns the model after a step that showed it, or why there can be no traces at all."""
        structure, timed = self._structure, self._timed
        self.remove()
        pending.columns["traced"] = True
        if structure is not None:
            why = structure.why_untraced()
            return f"{_LEFT_OUT}, because {why}" if why else structure.model()
        assert timed is not None
        if why := timed.why_untraced():
            self._stopped = True
            self._writer.note(
                f"From step {pending.step} on, no layer was timed: the model is compiled, and the "
                f"extra eager pass was left out, because {why}."
            )
        elif timed.recompiled:
            self._offered -= 1  # Its times are not typical, so the next step stands in for it.
        else:
            typical, self.has_timed = self.typical, True
            self._writer.note(_EAGER)
            pending.jobs.append(lambda done: self._store(timed, typical, done))
        return None

    def remove(self) -> None:
        step, self._structure, self._timed = self._structure or self._timed, None, None
        if step is not None:
            step.remove()

    def _store(
        self, step: CompiledStep[TimedStep], typical: TypicalStep, pending: PendingStep
    ) -> None:
        assert step.trace is not None
        passes = step.store(pending, ProductTimes())
        # Where the device lags, only the extra passes are sure to have cost it time.
        own = step.extra_s() if self._clock.lags else pending.overhead_s
        parts = step_times(self._target, passes, pending, own, step.between_s)
        if parts.step_ms > 0 and typical is self.typical:
            # The eager pass says nothing of whether the compiled one keeps a device busy.
            waits = 2 * sum(one.host_bound for one in typical.untraced) > len(typical.untraced)
            typical.add(passes, step.trace, parts, host_bound=waits)
            compiled = self._target.compiled_parts
            graph = dataclasses.replace(
                typical.graph(on_cpu=self._target.anchor.is_cpu),
                eager=True,
                compile_ms=1e3 * compiled.compile_seconds(),
                recompilations=min(MOST_RECOMPILATIONS, compiled.room()),
            )
            self._writer.put(graph)
