"""What a profile and an applied run share: counting steps, logging, and ending cleanly."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, SupportsFloat, TypeVar

from torch import Tensor

from gradsift.attach.compat import internals
from gradsift.attach.compat.patches import BACKWARD
from gradsift.attach.device.clock import Clock, Stamp
from gradsift.attach.distributed.channel import RankChannel
from gradsift.attach.distributed.comm_timer import CommTimer
from gradsift.attach.distributed.gatherer import StepGatherer
from gradsift.attach.graph.ops import Backward
from gradsift.attach.hooks.data_wait import DataWaitTimer
from gradsift.attach.hooks.errors import reraise_if_users
from gradsift.attach.hooks.modules import silence_compile_warning
from gradsift.attach.hooks.updates import UpdateHooks
from gradsift.attach.lifecycle.exit_handlers import ExitHandlers, status_after
from gradsift.attach.lifecycle.metric_logger import MetricLogger
from gradsift.attach.lifecycle.opening import AnyWriter
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.lifecycle.record_queue import Logged, RecordQueue
from gradsift.attach.model.target import Target
from gradsift.errors import warn
from gradsift.records import Status, Step, StepRecord

_T = TypeVar("_T")
# How long the first rank waits for the others' last steps: usually, and when the loop has failed.
_PATIENCE_S, _HASTE_S = 10.0, 1.0


class Run:
    """One use of `profile` or `apply`. It is attached from its creation until `close`."""

    #: Whether it must know at once if a step overflowed, even if that means waiting for the device.
    _needs_true_step = True

    def __init__(
        self, target: Target, writer: AnyWriter, channel: RankChannel | None, start_step: int
    ) -> None:
        self._target = target
        self._writer = writer
        self._channel = channel
        self._joined = channel is None
        self._pid = os.getpid()
        self._ended = False
        self._patience_s = _PATIENCE_S
        self._clock = Clock(target.anchor)
        self._data_wait_timer = DataWaitTimer(target, self._clock)
        self._queue = RecordQueue(StepGatherer(channel) if channel else None)
        self._metric_logger = MetricLogger(self._clock)
        self._open = PendingStep(start_step, self._clock.stamp())
        # The last step, while another optimizer may still add to it.
        self._held: PendingStep | None = None
        # The step of the latest backward pass.
        self._latest = self._open
        self._marks: dict[int, list[Stamp]] = {}
        silence_compile_warning()
        self._comm_timer = CommTimer(
            target, self._clock, lambda *wait: self._open.waits.append(wait)
        )
        self._hooks = [
            UpdateHooks(
                optimizer,
                target.error_handler,
                before=functools.partial(self._guarded, self._begin_update, number),
                mark=functools.partial(self._guarded, self._mark, number),
                after=functools.partial(self._guarded, self._end_update, number),
            )
            for number, optimizer in enumerate(target.optimizers)
        ]
        self._backward_listener = target.error_handler(self._begin_backward)
        BACKWARD.listen(self._backward_listener)
        drain = functools.partial(self._guarded, self._send, _PATIENCE_S)
        self._exit_handlers = ExitHandlers(
            writer, self._close, self._salvage, drain if channel else None
        )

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
        self._target.error_handler(self._log)(metrics)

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

    # What the two kinds of run fill in.

    def _on_backward(self, backward: Backward) -> Callable[[], None] | None:
        """A backward pass is about to start. What this returns is called when it ends."""
        raise NotImplementedError

    def _before_update(self, optimizer: int, pending: PendingStep) -> None:
        """An optimizer's gradients are final."""
        raise NotImplementedError

    def _after_update(self, optimizer: int, pending: PendingStep) -> None:
        """An optimizer has updated its weights. The first one's update ends the step."""
        raise NotImplementedError

    def _on_stored(self, step: Step) -> None:
        """A step is complete, and on its way to the store."""

    def _wants(self, step: int) -> bool:
        """Whether a step belongs to the run. It ends when the next one does not."""
        return True

    def _on_joined(self) -> None:
        """Every rank has attached, and none has updated a weight yet."""

    def _on_alone(self, channel: RankChannel) -> None:
        """Not every rank has attached."""
        if channel.leads:
            self._writer.note("Not every rank attached, so the slowest one is unknown.")
        else:
            warn(
                f"Rank {channel.rank} stores nothing. Attach on every rank, or on the first alone."
            )
            self._end("finished")

    def _on_error(self, error: Exception) -> None:
        """One of the methods above raised, or a hook did."""
        raise NotImplementedError

    def _detach(self) -> None:
        """Undo all that the subclass did to the model."""
        raise NotImplementedError

    def _guarded(self, action: Callable[..., _T], *args: Any) -> _T | None:
        if self._ended or os.getpid() != self._pid or self._clock.capturing:
            return None
        started = time.perf_counter()
        try:
            if self._target.error_handler.error is not None:
                raise self._target.error_handler.error
            return action(*args)
        except Exception as error:
            reraise_if_users(error)
            self._on_error(error)
            return None
        finally:
            self._open.overhead_s += time.perf_counter() - max(started, self._open.started.host)

    def _log(self, metrics: dict[str, SupportsFloat]) -> None:
        if os.getpid() != self._pid or self._clock.capturing:
            return
        for name, value in metrics.items():
            number = self._metric_logger.read(name, value, self._latest.step, ended=self._ended)
            if number is not None:
                self._queue.add(Logged(self._latest, name, number), self._clock.stamp())
        if self._ended:
            self._send(self._patience_s)
        else:
            self._guarded(self._send)

    def _join(self) -> None:
        """Once the ranks have shared a collective, all that will attach have."""
        if self._channel is not None and not self._joined:
            self._joined = True
            self._clock.stamp().wait()
            if self._channel.complete():
                self._on_joined()
            else:
                self._channel.leave()
                self._queue.gatherer = None
                self._on_alone(self._channel)

    def _begin_backward(self, *args: Any, **kwargs: Any) -> Callable[[], None] | None:
        self._latest = self._open
        self._metric_logger.passes += 1
        self._data_wait_timer.remove()
        backward = Backward.of(*args, **kwargs)
        ending = self._guarded(self._on_backward, backward)
        inner = internals.in_backward()
        waiting = None if inner else self._guarded(self._comm_timer.on_backward, backward.roots)
        end = functools.partial(self._guarded, self._end_backward, waiting, ending)
        return self._target.error_handler(end)

    def _end_backward(self, *endings: Callable[[], None] | None) -> None:
        for ending in filter(None, endings):
            ending()
        # Another micro-batch may follow. The first step has no gaps: its time is mostly set-up.
        if self._open.data_waits and not self._marks and not internals.in_backward():
            self._data_wait_timer.open(self._open.data_waits)

    def _pending_for(self, optimizer: int) -> PendingStep:
        # A later-listed optimizer may update just before the first one, or just after it.
        held = self._held
        return held if held is not None and optimizer not in held.updated else self._open

    def _begin_update(self, optimizer: int) -> bool:
        self._data_wait_timer.remove()
        self._join()
        # Under a gradient scaler, a fused optimizer is called even when it will change nothing.
        overflow = getattr(self._target.optimizers[optimizer], "found_inf", None)
        later = self._clock.lags and optimizer == 0 and not self._needs_true_step
        if self._ended or (overflow is not None and not later and bool(overflow)):
            return False
        if optimizer == 0:
            self._release_held()
            if self._ended:
                return False
            if later and isinstance(overflow, Tensor):
                self._open.overflow = self._clock.fetch(overflow)
            self._note_rate(self._open)
        self._before_update(optimizer, self._pending_for(optimizer))
        self._marks[optimizer] = [self._clock.stamp()]
        return True

    def _note_rate(self, pending: PendingStep) -> None:
        rate = self._target.optimizers[0].param_groups[0].get("lr")
        if rate is not None:
            kept = self._clock.keep(rate)
            pending.jobs.append(lambda done: done.columns.update(lr=float(kept)))

    def _mark(self, optimizer: int) -> None:
        self._marks[optimizer].append(self._clock.stamp())

    def _end_update(self, optimizer: int) -> None:
        self._mark(optimizer)
        marks = self._marks.pop(optimizer)
        pending = self._pending_for(optimizer)
        pending.updates += zip(marks[::2], marks[1::2], strict=False)
        self._after_update(optimizer, pending)
        pending.updated.add(optimizer)
        if optimizer == 0:
            pending.ended = self._clock.stamp()
            pending.overhead_s += pending.ended.host - marks[-1].host
            self._latest = pending  # Also for gradients that came from `autograd.grad`.
            self._held, self._open = pending, PendingStep(pending.step + 1, pending.ended)
        if self._held is not None and len(self._held.updated) == len(self._hooks):
            self._release_held()
        if not self._ended:
            self._data_wait_timer.open(self._open.data_waits)

    def _release_held(self) -> None:
        pending, self._held = self._held, None
        if pending is not None:
            self._queue.add(pending, self._clock.stamp())
        # At the run's last step it waits, so that the hooks come off on time.
        over = not self._wants(self._open.step)
        self._send(self._patience_s if over or self._ended else 0.0)
        if over:
            self._end("finished")

    def _send(self, patience_s: float = 0.0) -> None:
        later = [pending for pending in (self._held, self._open) if pending is not None]
        for record in self._queue.take(later, patience_s):
            if isinstance(record, StepRecord):
                self._writer.put(record)
                self._on_stored(record.step)
            elif self._wants(record.step):
                self._writer.put(record)

    def _salvage(self) -> None:
        """The process is about to die, perhaps inside a hook, so nothing is taken off."""
        self._ended, self._patience_s = True, _HASTE_S
        self._release_held()

    def _close(self, status: Status) -> None:
        if os.getpid() == self._pid:
            self._end(status)
            self._metric_logger.close()

    def _end(self, status: Status) -> None:
        for hooks in self._hooks:
            hooks.remove()
        if self._ended:
            return
        self._ended = True
        self._patience_s = _PATIENCE_S if status == "finished" else _HASTE_S
        BACKWARD.stop(self._backward_listener)
        try:
            self._data_wait_timer.remove()
            self._comm_timer.remove()
            self._target.error_handler.remove_all()
            self._detach()
            self._release_held()
        except Exception as error:  # It must not replace the exception that the loop is raising.
            reraise_if_users(error)
            warn(f"The last steps of run {self.id} are lost ({type(error).__name__}: {error}).")
        finally:
            if self._channel is not None:
                self._channel.leave()
            self._writer.close(status)
            self._exit_handlers.remove()
