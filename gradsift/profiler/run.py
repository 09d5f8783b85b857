"""`gradsift.profile`."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Callable

from gradsift.attach.compat import autograd, shards
from gradsift.attach.distributed.channel import RankChannel
from gradsift.attach.graph.ops import Backward
from gradsift.attach.hooks.clipping import Clip
from gradsift.attach.lifecycle.opening import AnyWriter, open_run
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.lifecycle.run import Run
from gradsift.attach.model.target import Modules, Optimizers, Target
from gradsift.errors import GradsiftError, UnsupportedError, warn, whole_number
from gradsift.profiler.closing import print_summary
from gradsift.profiler.derivatives import DerivativeWatch
from gradsift.profiler.headline import Headline
from gradsift.profiler.idle import IdleRun
from gradsift.profiler.machine import PageFaultCounter, unfused
from gradsift.profiler.plan import Detail, Plan
from gradsift.profiler.probes.probed_step import ProbedStep
from gradsift.profiler.probes.sweeps import ProbeHistory
from gradsift.profiler.statistics.clipping import ClipRecorder
from gradsift.profiler.statistics.collector import StatisticsCollector
from gradsift.profiler.statistics.losses import LossRecorder
from gradsift.profiler.statistics.pretrained import with_trained_flags
from gradsift.profiler.thinner import Thinner
from gradsift.profiler.timing.step_tracer import StepTracer
from gradsift.profiler.trackers import LogTo, TrackerLog, check_log_to
from gradsift.profiler.watches import WATCHES
from gradsift.profiler.watches.base import WatchContext
from gradsift.profiler.watches.events import EventLog
from gradsift.profiler.watches.origin.search import OriginSearch
from gradsift.records import UPDATE_TIMES, Status, StepRecord
from gradsift.store import Location, Writer

_ENDLESS = 1 << 62
# Each change of the model starts the traces anew, which would slow one that never settles.
_MOST_CHANGES = 10
_EVERY_RANK = "Under FSDP2, every rank must call profile, with the same options"
_CAPTURED = (
    "Training was captured in a CUDA graph. Replays of a graph run no Python, so the profile does "
    "not see them. Profile some steps without the graph."
)


def profile(
    model: Modules,
    optimizer: Optimizers,
    *,
    db: Location = None,
    name: str | None = None,
    steps: int | None = 1000,
    detail: Detail = "standard",
    probes: bool = True,
    start_step: int = 0,
    log_to: LogTo = None,
) -> ProfileRun:
    """Watch the next `steps` weight updates, then take every hook off.

    Training is left bit for bit as it was. Bad arguments raise `GradsiftError` here; after that,
    a failure of the profiler is one warning, and training goes on. Under DDP or FSDP2, call it on
    every rank, after wrapping the model: the ranks store one run.

    Args:
        model: A module, or a dict of named modules.
        optimizer: One optimizer or a list. A step is one update by the first.
        db: A path or a database URL. The default is `GRADSIFT_DB`, or else `gradsift.db`.
        name: A name for the run, not all digits.
        steps: How many steps to watch. None watches to the end, more lightly after 1000 steps.
        detail: "light" is gradient norms alone. "standard" adds sampled statistics on some steps,
            timings and kernels. "full" computes every statistic exactly at every step.
        probes: False forbids extra backward work. Probes measure Highway-BP on three steps, time
            each kind of convolution's two gradients apart, and time a compiled model's layers.
        start_step: The number of the first step, when training resumes.
        log_to: "tensorboard", "wandb", "mlflow", or a function of a step and a dict. It gets the
            headline statistics and the findings too.
    """
    check_log_to(log_to)
    steps = None if steps is None else whole_number("steps", steps, 1)
    start_step = whole_number("start_step", start_step, 0)
    if detail not in typing.get_args(Detail):
        raise GradsiftError(f"detail must be 'light', 'standard' or 'full', not {detail!r}.")
    try:
        target = Target(model, optimizer)
    except UnsupportedError as error:
        warn(f"{error} Training goes on, unprofiled.")
        return typing.cast(ProfileRun, IdleRun(name))
    writer, channel = open_run(target, db, "profile", name, planned_steps=steps, detail=detail)
    return ProfileRun(target, writer, channel, start_step, steps, detail, log_to, probes=probes)


class _StopError(Exception):
    """The profile cannot go on, for a reason that is no bug."""


class ProfileRun(Run):
    """A run that measures training and leaves it unchanged."""

    def __init__(
        self,
        target: Target,
        writer: AnyWriter,
        channel: RankChannel | None,
        start_step: int,
        steps: int | None,
        detail: Detail,
        log_to: LogTo,
        *,
        probes: bool,
    ) -> None:
        target.error_handler.strict = False
        # Ranks that each read a part of the gradients have to read alike, step for step.
        divided = channel is not None and target.sharded
        super().__init__(target, writer, channel, start_step, wait_for_overflow=divided)
        self._steps.reads_every_step = True
        self._plan = Plan(detail, steps, may_thin=not divided)
        self._leads = channel is None or channel.leads
        # Under DDP the first rank has all the gradients, and the others only keep time.
        self._reads = self._leads or divided
        self._watched = range(start_step, start_step + (steps or _ENDLESS))
        self._thinner = Thinner(start_step) if steps is None else None
        self._tracker = TrackerLog(log_to if self._leads else None, writer.name)
        self._probes = probes
        self._full = detail == "full"
        self._probed: ProbedStep | None = None
        self._probe_history = ProbeHistory()
        self._broke = False
        self._described = False
        self._changes = 0
        # Whether the model has changed in the current step.
        self._changed = False
        self._statistics = StatisticsCollector(target, self._clock, channel, exact=self._full)
        self._tracer = StepTracer(
            target, self._clock, writer, self._plan, probes=probes and detail != "light"
        )
        self._faults = PageFaultCounter()
        self._derivatives = DerivativeWatch(target.error_handler, lambda: self._runner.depth > 0)
        self._described_derivatives = False
        self._clips = ClipRecorder(target, self._clock, channel, self._runner.call, self._on_clip)
        origins = OriginSearch(target, self._clock, probes=probes, may_wait=self._full)
        context = WatchContext(
            target,
            self._clock,
            self._steps,
            self._plan,
            EventLog(writer, self._tracker),
            probes,
            origins,
            self._statistics.latest_norms,
        )
        self._watches = [kind(context) for kind in WATCHES] if self._leads else []
        self._losses = LossRecorder(self._clock)
        self._runner.call(self._start)

    def _start(self) -> None:
        if not self._target.sharded and any(map(shards.is_sharded, self._target.parameters)):
            raise _StopError(
                "it reads DTensors only as FSDP2 shards them, not tensor-parallel ones"
            )
        self._begin(0)

    def _begin(self, step: int) -> None:
        """Steps count from the profile's first."""
        if not self._leads:
            return
        for watch in self._watches:
            watch.begin_step(step)
        plan, tracer = self._plan, self._tracer
        tracer.begin(tracing := plan.tracing(step))
        tracer.look_ahead(plan.tracing(step + 1))
        self._loop.comm_timer.timeline = tracer.timeline
        probes = self._probes and plan.probes(step)
        reads_graph = probes or tracing is not None or plan.reads_activations(step)
        if not reads_graph or not tracer.possible or self._target.compiled:
            tracer.fold(())
            return
        model = tracer.model or self._target.describe()
        tracer.fold(model.recurrent)
        # Only a recurrent layer's later probes decide what is recommended.
        history = self._probe_history
        affordable = plan.budget.affords(history.probe_ms * plan.probes_left(step))
        if probes and (model.recurrent or (model.joins != () and affordable)):
            self._probed = ProbedStep(
                self._target, self._clock, model, history, plan.budget, full=self._full
            )

    def _trace_from_second_step(self) -> None:
        """For a profile that has just started, after its first step's forward pass."""
        self._tracer.remove()
        self._plan.first_traced = 1
        for watch in self._watches:
            watch.begin_step(0)

    def _on_model_changed(self) -> None:
        self._statistics.on_model_changed()
        for watch in self._watches:
            watch.on_model_changed()
        step = self._steps.current.step
        self._changes += not self._changed
        self._changed, self._described = True, False
        self._tracer.forget_model(step)
        if self._probed is not None:
            self._probed.remove()
            self._probed = None
        self._probe_history.probe_ms = self._probe_history.timing_ms = 0.0
        if self._changes > _MOST_CHANGES and self._tracer.possible:
            self._tracer.give_up(f"the model has changed more than {_MOST_CHANGES} times")
        # Part of this step may have passed, so the traces start with the next.
        self._plan.start_anew(step + 1 - self._watched.start)
        self._loop.comm_timer.timeline = None

    def _on_backward(self, backward: Backward) -> Callable[[], None] | None:
        self._clips.forget()  # If no update used those gradients, a scaler threw them away.
        self._losses.on_backward(backward)
        outermost = not autograd.in_backward()
        endings = [watch.on_backward(backward) for watch in self._watches if outermost]
        if self._probed is not None:
            self._probed.on_backward(backward)
        # The tracer's first, so that no watch's work counts as the pass's.
        return _each([self._tracer.on_backward(backward), *endings])

    def _on_clip(self, clip: Clip) -> None:
        for watch in self._watches:
            watch.on_clip(clip)

    def _before_update(self, optimizer: int, pending: PendingStep) -> None:
        gatherer = self._queue.gatherer
        if self._target.sharded and gatherer is not None and gatherer.broken:
            raise _StopError(
                f"another rank stopped profiling, or used other options. {_EVERY_RANK}"
            )
        in_backward = self._steps.in_backward
        self._tracer.before_update(in_backward=in_backward)
        self._clips.add_to(pending, in_backward=in_backward)
        if optimizer not in pending.updated and self._reads:
            depth = self._plan.depth(pending.step - self._watched.start)
            self._statistics.before_update(optimizer, depth, pending, in_backward=in_backward)
        for watch in self._watches:
            watch.before_update(optimizer, pending)

    def _after_partial_update(self, optimizer: int, pending: PendingStep) -> None:
        self._statistics.after_update(pending)
        self._tracer.after_update_in_backward()

    def _after_update(self, optimizer: int, pending: PendingStep) -> None:
        self._statistics.after_update(pending)
        for watch in self._watches:
            watch.after_update(optimizer, pending)
        if optimizer != 0 or not self._leads:
            return
        if len(self._target.optimizers) > 1:
            pending.jobs.append(self._store_update_times)
        self._tracer.end(pending)
        self._losses.add_to(pending)
        probed, self._probed = self._probed, None
        if probed is not None and (note := probed.end(pending)):
            self._writer.note(note)
        pending.columns |= self._faults.since_last()
        if self._changed and self._changes <= _MOST_CHANGES and pending.step > self._watched.start:
            self._writer.note(f"The model or its optimizer changed before step {pending.step}.")
        self._changed = False
        if not self._described or self._derivatives.seen != self._described_derivatives:
            self._described_derivatives = self._derivatives.seen
            # Lazy parameters have their sizes by now, and the model may have moved.
            model = self._tracer.model or self._target.describe()
            model = dataclasses.replace(
                model,
                unfused=unfused(self._target),
                other_derivatives=self._derivatives.seen,
                optimizers=len(self._target.optimizers),
                optimizer_names=tuple(type(one).__name__ for one in self._target.optimizers),
            )
            self._writer.put(with_trained_flags(model, self._target))
            self._writer.set_device(self._target.device_name())
            self._described = pending.step - self._watched.start >= self._plan.first_traced
        if pending.step + 1 in self._watched:
            self._begin(pending.step + 1 - self._watched.start)

    def _store_update_times(self, done: PendingStep) -> None:
        numbers = [*range(len(self._target.optimizers))]
        ms = [1e3 * done.optimizer_s(number) for number in numbers]
        done.row(UPDATE_TIMES, len(numbers)).set(numbers, ms)

    def _on_stored(self, record: StepRecord) -> None:
        if note := self._plan.observe(record.step):
            self._writer.note(note)
        if self._thinner is not None or self._tracker.on:
            step, headline = record.step.step, Headline.of(record)
            self._tracker.add_step(step, headline)
            if self._thinner is not None and (thinning := self._thinner.add(step, headline)):
                self._writer.put(thinning)

    def _on_capture(self) -> None:
        self._writer.note(_CAPTURED)

    def _wants(self, step: int) -> bool:
        return step in self._watched

    def _on_alone(self, channel: RankChannel) -> None:
        if self._target.sharded:
            raise _StopError(f"not every rank is profiling. {_EVERY_RANK}")
        super()._on_alone(channel)

    def _on_error(self, error: Exception) -> None:
        why = f" on an error of its own ({type(error).__name__}: {error})"
        why = f": {error}" if isinstance(error, _StopError) else why
        why = f". {str(error).rstrip('.')}" if isinstance(error, UnsupportedError) else why
        step = self._steps.current.step
        message = f"The profiler stopped at step {step}{why}. Training is not affected."
        self._broke = True
        self._writer.note(message)
        self._target.error_handler.wrap(self._closer.end)("finished")
        warn(message)

    def _detach(self) -> None:
        self._tracer.remove()
        self._clips.remove()
        self._derivatives.remove()
        for watch in self._watches:
            watch.remove()
        if self._probed is not None:
            self._probed.remove()
        if (step := self._tracer.outdated_at) is not None:
            self._writer.note(
                "No step was timed after the model changed, so the timings and any predicted "
                f"saving are those of the model before step {step}."
            )

    def _on_ended(self, status: Status) -> None:
        self._statistics.release()
        writer = self._writer
        # A writer that has not stored everything tells of that itself.
        if (
            status == "finished"
            and not self._broke
            and isinstance(writer, Writer)
            and writer.stored
        ):
            steps = self._steps.current.step - self._watched.start
            parameters, tracker = len(self._target.parameters), self._tracker
            tracker.add_findings(print_summary(writer, steps, parameters, always_read=tracker.on))
        self._tracker.close()


def _each(functions: list[Callable[[], None] | None]) -> Callable[[], None] | None:
    """One function that calls those that are there, in order."""
    present = [function for function in functions if function is not None]

    def call_each() -> None:
        for function in present:
            function()

    return call_each if present else None
