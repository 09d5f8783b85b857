"""Puts module and node hooks on the few steps that are traced, and takes them off again."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradsift.attach.compat import autograd
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.timeline import Timeline
from gradsift.attach.graph.calls import MOST_CALLS, ModuleCalls
from gradsift.attach.graph.folds import CallFolder
from gradsift.attach.graph.garbage import collector_paused
from gradsift.attach.graph.ops import Backward
from gradsift.attach.graph.pass_selector import MOST_PASSES
from gradsift.attach.graph.structure_step import StructureStep
from gradsift.attach.lifecycle.opening import AnyWriter
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.profiler.compiled.compiled_tracer import CompiledTracer
from gradsift.profiler.kernels.kernel_step import KernelStep, why_no_kernels
from gradsift.profiler.plan import Plan, Tracing
from gradsift.profiler.timing.launches import LaunchWatch
from gradsift.profiler.timing.products import ProductTimes
from gradsift.profiler.timing.recurrent_share import weights_share
from gradsift.profiler.timing.timed_step import TimedStep
from gradsift.profiler.timing.typical_step import TypicalStep, step_times
from gradsift.records import Model

_UNTIMED = (
    "There are no layer timings or kernels: on this device ({}), gradsift could time only the "
    "launch of each operation, and not the work."
)
_NO_TIME_FOR_KERNELS = (
    "There are no kernel timings: the backward pass has so many operations that tracing them would "
    'slow a profile of this length too much. Profile more steps, or use detail="full".'
)
# So many steps are timed whatever they cost, as a predicted saving rests on them.
_FEWEST_TIMED = 8


class StepTracer:
    """Runs the trace that the plan asks for in a step, and stores what it found."""

    def __init__(
        self, target: Target, clock: Clock, writer: AnyWriter, plan: Plan, *, probes: bool
    ) -> None:
        #: The model as the first step showed it, if that could be traced.
        self.model: Model | None = None
        self._target = target
        self._clock = clock
        self._writer = writer
        self._plan = plan
        self._probes = self._may_probe = probes
        self._typical = TypicalStep(list(target.module_names))
        self._splits = ProductTimes()
        self._current: StructureStep | TimedStep | KernelStep | None = None
        self._earlier: ModuleCalls | None = None
        self._folder = CallFolder(target)
        self._launches = LaunchWatch(clock)
        self._compiled = CompiledTracer(target, clock, writer, probes=probes)
        self._kernels_due = self._has_warm_kernels = False
        self._tracing: Tracing | None = None
        # Since the model last changed: how many steps were timed, and what the latest one cost.
        self._timed_steps, self._timing_ms = 0, 0.0
        self._has_traced_cuda = False
        self._has_timed = False
        #: The step at which the model changed, if the stored timings are all from before it.
        self.outdated_at: int | None = None
        # For a note: since when there are no traces, if there have been some.
        self._since = ""
        #: Whether the model's calls and its graph can be seen.
        self.possible = True
        if lacking := autograd.missing():
            self.give_up(f"this version of torch lacks {', '.join(lacking)}")

    @property
    def timeline(self) -> Timeline | None:
        """That of the step, if it is a timed one."""
        return self._current.timeline if isinstance(self._current, TimedStep) else None

    def fold(self, layers: Sequence[str]) -> None:
        """Take these layers' calls in this step as one node, unless kernels are being traced."""
        self._folder.fold(() if isinstance(self._current, KernelStep) else layers)

    def begin(self, tracing: Tracing | None) -> None:
        if self._target.compiled:
            if tracing is Tracing.TIMINGS and not self._device_allows(tracing):
                return
            if self.possible and (why := self._compiled.begin(tracing)):
                self.give_up(why)
            return
        if tracing is None and self._kernels_due:
            tracing, self._kernels_due = Tracing.KERNELS, False
        if tracing is None or not self.possible or not self._is_worth_its_time(tracing):
            return
        if not self._device_allows(tracing):
            return
        self._tracing = tracing
        if tracing is Tracing.STRUCTURE:
            self._current = StructureStep(self._target)
        elif tracing is Tracing.TIMINGS:
            self._current = TimedStep(self._target, self._clock)
        else:
            self._current = KernelStep(self._target, self._clock, self._plan.kernel_ms(tracing))

    def look_ahead(self, following: Tracing | None) -> None:
        """Call it after `begin`, with what the next step will trace.

        With several optimizers, a step's passes may go through the step before's forward calls,
        as a GAN's generator's does.
        """
        earlier, self._earlier = self._earlier, None
        if earlier is not None:
            earlier.remove()
            if isinstance(self._current, TimedStep | KernelStep):
                self._current.calls.inherit(earlier)
        several = len(self._target.optimizers) > 1
        if following is not None and several and self.possible and not self._target.compiled:
            self._earlier = ModuleCalls(self._target)

    def forget_model(self, step: int) -> None:
        """The model has changed, so what was learnt of its structure and its times is void."""
        self.remove()
        self._since = f" from step {step} on" if self.model is not None else self._since
        if self._has_timed and self.outdated_at is None:
            self.outdated_at = step
        self.model = None
        self._typical = TypicalStep(list(self._target.module_names))
        self._splits = ProductTimes()
        self._may_probe, self._has_warm_kernels, self._timed_steps = self._probes, False, 0
        self._folder.calls.clear()
        self._compiled.forget_model()

    def on_backward(self, backward: Backward) -> Callable[[], None] | None:
        if self._compiled.tracing:
            return self._compiled.on_backward(backward)
        if self._current is None:
            return self._launches.on_backward()
        with collector_paused():
            return self._current.on_backward(backward.roots)

    def before_update(self, *, in_backward: bool) -> None:
        self._compiled.before_update(in_backward=in_backward)
        if isinstance(self._current, TimedStep):
            self._current.before_update(in_backward=in_backward)

    def after_update_in_backward(self) -> None:
        if isinstance(self._current, TimedStep):
            self._current.after_update_in_backward()

    def end(self, pending: PendingStep) -> None:
        """Add the trace to its step."""
        if self._compiled.tracing:
            self._end_compiled(pending)
        current = self._current
        typical = self._compiled.typical if self._target.compiled else self._typical
        self._launches.end(pending, typical.untraced.append)
        if current is None:
            return
        self.remove()
        pending.columns["traced"] = True
        if current.calls.overflowed:
            self.give_up(f"a step has more than {MOST_CALLS:,} module calls")
            return
        self._note_left_out(current)
        if isinstance(current, StructureStep):
            self.model = current.model()
            if current.selector.left_out and not current.selector.weights:
                self.give_up(f"a backward pass has over {current.selector.most_nodes:,} operations")
            elif not current.graph_tracer.passes and self._target.replicated:
                self.give_up("DataParallel trains copies of the layers. Use DDP, or one GPU")
            elif not current.graph_tracer.passes and not self._target.compiled:
                self.give_up(
                    "the first step showed no module call followed by backward(), "
                    "as happens under torch.compile or with torch.autograd.grad"
                )
        elif isinstance(current, KernelStep) and current.postponed:
            self._kernels_due = True
        elif isinstance(current, KernelStep):
            if current.stood_aside:
                self._writer.note("Kernel timings are missing: another torch.profiler was in use.")
            traced = bool(current.selector.weights) and not current.stood_aside
            self._has_traced_cuda = traced and self._target.anchor.is_cuda
            self._has_warm_kernels = traced and self._tracing is Tracing.KERNELS
            current.add_splits(self._splits, probe=self._may_probe)
            self._may_probe = self._may_probe and not traced  # Once is enough.
            pending.jobs.append(lambda done: done.kernels.extend(current.kernels(done.step)))
        elif current.graph_tracer.passes:
            typical, self._has_timed, self.outdated_at = self._typical, True, None
            self._timed_steps, self._timing_ms = self._timed_steps + 1, 1e3 * pending.overhead_s
            if self._probes and self._timed_steps == 1:
                self._split_folded_calls()
            pending.jobs.append(lambda done: self._store_timings(current, typical, done))

    def _end_compiled(self, pending: PendingStep) -> None:
        found = self._compiled.end(pending)
        if isinstance(found, Model):
            self.model = found
        elif found is not None:
            self.give_up(found)
        elif self._compiled.has_timed:
            self._has_timed, self.outdated_at = True, None

    def remove(self) -> None:
        self._compiled.remove()
        self._folder.fold(())
        if self._current is not None:
            self._current.remove()
        self._current = None

    def _is_worth_its_time(self, tracing: Tracing) -> bool:
        if tracing is Tracing.TIMINGS:
            return self._timed_steps < _FEWEST_TIMED or self._plan.budget.affords(self._timing_ms)
        if tracing is Tracing.EARLY_KERNELS:
            return not self._target.anchor.is_cuda  # Its one trace is kept for a warm step.
        return tracing is Tracing.STRUCTURE or not self._has_warm_kernels

    def _device_allows(self, tracing: Tracing) -> bool:
        if tracing is Tracing.STRUCTURE:
            return True
        if self._clock.backend.launch_times:
            self._writer.note(_UNTIMED.format(self._clock.backend.name()))
            return False
        if tracing is not Tracing.TIMINGS and (why := why_no_kernels(self._clock.backend.device)):
            self._writer.note(f"There are no kernel timings: {why}.")
            return False
        # Once, as attaching CUPTI again after it was detached has crashed programs.
        return tracing is Tracing.TIMINGS or not self._has_traced_cuda

    def _note_left_out(self, current: StructureStep | TimedStep | KernelStep) -> None:
        hurried = isinstance(current, KernelStep) and current.short_of_time
        if not current.selector.left_out or isinstance(current, StructureStep):
            return
        if hurried and self._tracing is Tracing.EARLY_KERNELS:
            return  # The warm trace has more time.
        if hurried and not current.selector.weights:
            self._writer.note(_NO_TIME_FOR_KERNELS)
        else:
            what = "Kernel timings" if isinstance(current, KernelStep) else "Layer timings"
            self._writer.note(
                f"{what} leave out some or all backward passes of a step. They cover at most "
                f"{MOST_PASSES} passes with {current.selector.most_nodes:,} operations in all, "
                "and the repeats of those."
            )

    def _split_folded_calls(self) -> None:
        for layer, call in self._folder.calls.items():
            if (share := weights_share(call, self._clock)) is not None:
                self._splits.recurrent[self._target.module_names.index(layer)] = share

    def _store_timings(self, timed: TimedStep, typical: TypicalStep, pending: PendingStep) -> None:
        with collector_paused():
            passes = timed.store(pending, self._splits)
        # Our time on the host costs nothing while the device has work.
        on_device = self._clock.lags and not timed.host_bound
        own = timed.reading_s(pending) if on_device else pending.overhead_s
        parts = step_times(self._target, passes, pending, own, timed.between_s)
        if parts.step_ms > 0 and typical is self._typical:
            typical.add(passes, timed, parts, host_bound=timed.host_bound)
            self._writer.put(typical.graph(on_cpu=self._target.anchor.is_cpu))

    def give_up(self, reason: str) -> None:
        self.possible = False
        self._writer.note(
            f"There are no layer timings, kernels or branches{self._since}: {reason}."
        )
