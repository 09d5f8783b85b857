"""The object that `profile` and `apply` return."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Self, SupportsFloat

from gradsift.attach.compat.compiled.isolation import in_extra_pass
from gradsift.attach.device.clock import Clock
from gradsift.attach.distributed.channel import RankChannel
from gradsift.attach.distributed.gatherer import StepGatherer
from gradsift.attach.distributed.join import RankJoin
from gradsift.attach.graph.ops import Backward
from gradsift.attach.hooks.loop import LoopCallbacks, LoopHooks
from gradsift.attach.hooks.runner import HookRunner
from gradsift.attach.lifecycle.closer import RunCloser
from gradsift.attach.lifecycle.exit_handlers import ExitHandlers, status_after
from gradsift.attach.lifecycle.metric_logger import LastingLog, MetricLogger
from gradsift.attach.lifecycle.opening import AnyWriter
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.lifecycle.record_queue import RecordQueue
from gradsift.attach.lifecycle.step_counter import StepCounter
from gradsift.attach.model.target import Target
from gradsift.errors import warn
from gradsift.records import Status, StepRecord


class Run:
    """One use of `profile` or `apply`. It is attached from its creation until `close`.

    Its parts do the work: `_loop` follows the training loop, `_steps` counts and times the steps,
    `_ranks` joins the other ranks, `_metrics` takes logged values, `_queue` passes records to the
    writer, `_runner` runs our work inside hooks, and `_closer` ends the run. A subclass fills in
    the methods at the end of this class.
    """

    def __init__(
        self,
        target: Target,
        writer: AnyWriter,
        channel: RankChannel | None,
        start_step: int,
        *,
        wait_for_overflow: bool = True,
    ) -> None:
        self._target = target
        self._writer = writer
        self._channel = channel
        self._clock = clock = Clock(target.anchor)
        self._steps = StepCounter(target, clock, start_step, wait_for_overflow=wait_for_overflow)
        gatherer = StepGatherer(channel) if channel else None
        self._queue = RecordQueue(
            self._steps, clock, writer, gatherer, wants=self._wants, on_stored=self._on_stored
        )
        self._metrics = MetricLogger(self._steps, clock, self._queue)
        self._ranks = RankJoin(
            channel, clock, self._queue, on_joined=self._on_joined, on_alone=self._on_alone
        )
        self._closer = RunCloser(
            writer, channel, self._queue, detach=self._remove_hooks, on_ended=self._on_ended
        )
        self._runner = HookRunner(
            target.error_handler, clock, self._steps, self._closer, self._on_error, self._on_capture
        )
        self._loop = LoopHooks(
            target,
            clock,
            LoopCallbacks(
                self._on_backward,
                self._before_update,
                self._after_update,
                self._after_partial_update,
                self._on_model_changed,
            ),
            steps=self._steps,
            queue=self._queue,
            ranks=self._ranks,
            runner=self._runner,
            closer=self._closer,
        )
        gather = functools.partial(self._runner.call, self._queue.send, True)
        exit_handlers = ExitHandlers(
            writer, self._close, self._closer.send_last_steps, gather if channel else None
        )
        log_now = target.error_handler.wrap(self._log)
        self._lasting_log = LastingLog(writer, self._steps, target.optimizers[0], log_now)
        self._closer.finally_call += [exit_handlers.remove, self._lasting_log.on_run_ended]

    @property
    def id(self) -> int:
        """The run's id in its database."""
        return self._writer.id

    @property
    def name(self) -> str:
        return self._writer.name

    def log(self, **metrics: SupportsFloat) -> None:
        """Store numbers, or tensors of one element, with the step of the latest backward pass.

        A name that is logged several times in one step reads back as the mean. With several
        ranks, the first one's values are stored.
        """
        self._target.error_handler.wrap(self._log)(metrics)

    def close(self) -> None:
        """Remove every hook and store what is left. Closing again does nothing."""
        self._close("finished")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(status_after(error))

    def _log(self, metrics: Mapping[str, SupportsFloat]) -> None:
        if os.getpid() != self._closer.pid or self._clock.capturing or in_extra_pass():
            return
        self._metrics.log(metrics, ended=self._closer.ended)
        if self._closer.ended:
            self._queue.send()
        else:
            self._runner.call(self._queue.send)

    def _close(self, status: Status) -> None:
        if os.getpid() == self._closer.pid:
            self._loop.remove_from_optimizers()
            self._closer.end(status)
            self._metrics.close()
            self._lasting_log.close()

    def _remove_hooks(self) -> None:
        self._loop.remove()
        self._detach()

    # What every kind of run fills in.

    def _on_backward(self, backward: Backward) -> Callable[[], None] | None:
        """A backward pass is about to start. What this returns is called when it ends."""
        raise NotImplementedError

    def _before_update(self, optimizer: int, pending: PendingStep) -> None:
        """An optimizer's gradients are final."""
        raise NotImplementedError

    def _after_update(self, optimizer: int, pending: PendingStep) -> None:
        """An optimizer has updated its weights. The call for the first one ends the step.

        If optimizers update inside `backward()`, that call comes once, when the outermost pass has
        ended, whether or not the first optimizer was among them.
        """
        raise NotImplementedError

    def _on_error(self, error: Exception) -> None:
        """A hook raised, or one of these methods did. It is safe to call `_closer.end` here."""
        raise NotImplementedError

    def _detach(self) -> None:
        """Undo all that the subclass did to the model."""
        raise NotImplementedError

    # What it may fill in.

    def _after_partial_update(self, optimizer: int, pending: PendingStep) -> None:
        """An optimizer has updated its weights, in a step that a backward pass ends."""
        if optimizer != 0:
            self._after_update(optimizer, pending)

    def _on_model_changed(self) -> None:
        """Modules or parameters were added, removed, moved or compiled, or given to an optimizer.

        By now `_target` shows the model as it is, and its lists have changed in place:

        - A module or a parameter that was there keeps its number, and has its current name.
        - A new one takes the number of the departed one whose name it has, or else a new number
          at the end. `_target.replacements` counts the former, for parameters.
        - One that has departed stays in the lists, but `module_number` and `parameter_number` no
          longer know it, and `describe` says that it is not trainable. A replaced one is gone.
        - More of the model may be compiled. `_target.compiled` never becomes false again.

        The call comes just before the first training forward pass after the change, and a module
        listener that starts here hears all of that pass. If that pass cannot be seen, as when it
        is compiled, the call comes just before `_on_backward`, or else before `_before_update`.
        It never comes inside a backward pass, nor for a change of `requires_grad`.
        """

    def _on_capture(self) -> None:
        """Part of a step is being captured in a graph. Nothing here may touch the device."""

    def _wants(self, step: int) -> bool:
        """Whether a step belongs to the run. It ends when the next one does not."""
        return True

    def _on_stored(self, record: StepRecord) -> None:
        """A step is complete, and on its way to the store."""

    def _on_joined(self) -> None:
        """Every rank has attached, and none has updated a weight yet."""

    def _on_alone(self, channel: RankChannel) -> None:
        """Not every rank has attached."""
        if channel.leads:
            self._writer.note("Not every rank attached, so the slowest one is unknown.")
        else:
            warn(
                f"Rank {channel.rank} stores nothing, because gradsift is not attached on every "
                "rank. Attach on every rank, or on the first alone."
            )
            self._closer.end("finished")

    def _on_ended(self, status: Status) -> None:
        """The hooks are off and the writer has closed. It is called once."""
