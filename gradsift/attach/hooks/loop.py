"""Follows the training loop through its backward passes and optimizer updates."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from gradsift.attach.compat import autograd, engines, patches
from gradsift.attach.compat.optimizers import mark_scaled
from gradsift.attach.compat.patches import BACKWARD
from gradsift.attach.compat.tensors import has_no_data
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp
from gradsift.attach.distributed.comm_timer import CommTimer
from gradsift.attach.distributed.join import RankJoin
from gradsift.attach.graph.ops import Backward
from gradsift.attach.hooks.data_wait import DataWaitTimer
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.hooks.pass_filter import PassFilter
from gradsift.attach.hooks.runner import HookRunner
from gradsift.attach.hooks.updates import UpdateHooks
from gradsift.attach.lifecycle.closer import RunCloser
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.lifecycle.record_queue import RecordQueue
from gradsift.attach.lifecycle.step_counter import StepCounter
from gradsift.attach.model.target import Target


class LoopCallbacks(NamedTuple):
    """What a run does at each event of the loop. `Run` documents them."""

    on_backward: Callable[[Backward], Callable[[], None] | None]
    before_update: Callable[[int, PendingStep], None]
    after_update: Callable[[int, PendingStep], None]
    after_partial_update: Callable[[int, PendingStep], None]
    on_model_changed: Callable[[], None]


class LoopHooks:
    """Hooks `backward()` and the optimizers, and tells the parts of a run about each call."""

    def __init__(
        self,
        target: Target,
        clock: Clock,
        callbacks: LoopCallbacks,
        *,
        steps: StepCounter,
        queue: RecordQueue,
        ranks: RankJoin,
        runner: HookRunner,
        closer: RunCloser,
    ) -> None:
        self.comm_timer = CommTimer(target, clock, lambda *wait: steps.current.waits.append(wait))
        self._data_timer = DataWaitTimer(target, clock, runner.counted(self._look_for_changes))
        self._target = target
        self._filter = PassFilter(target)
        self._clock = clock
        self._has_ranks = target.parallelism is not None
        # Whether an outermost backward pass is under way, and the optimizers that updated in it.
        self._in_pass = False
        # Whether a backward pass has looked for changes of the model since the last update.
        self._looked = False
        self._updated_in_pass: set[int] = set()
        self._error_handler = target.error_handler
        self._callbacks = callbacks
        self._steps = steps
        self._queue = queue
        self._ranks = ranks
        self._runner = runner
        self._closer = closer
        self._update_hooks = [
            UpdateHooks(
                optimizer,
                target.error_handler,
                before=functools.partial(runner.call, self._begin_update, number),
                around_closure=functools.partial(runner.call, steps.toggle_timer, number),
                after=functools.partial(runner.call, self._end_update, number),
            )
            for number, optimizer in enumerate(target.optimizers)
        ]
        self._backward_ending = target.error_handler.wrap(self._end_backward)
        self._backward_listener = target.error_handler.wrap(runner.counted(self._begin_backward))
        BACKWARD.listen(self._backward_listener)
        self._scaler_listener = target.error_handler.wrap(mark_scaled)
        self._scaler_patches = patches.scaler_patches()
        for patch in self._scaler_patches:
            patch.listen_to_results(self._scaler_listener)
        # While any listener is on, compiled code is kept from seeing our hooks and patches.
        self._compiled_calls = ModuleListener()
        self._compiled_calls.start()
        self._data_timer.start([])  # Only to see the first forward pass: that wait is set-up.

    def pause(self) -> None:
        """Between two steps: ignore backward passes while another run trains in this process."""
        BACKWARD.stop(self._backward_listener)
        self._data_timer.remove()

    def resume(self) -> None:
        """The current step is timed from now."""
        BACKWARD.listen(self._backward_listener)
        current = self._steps.current
        self._steps.restart_at(current.step)
        current.data_waits.clear()
        self._data_timer.start(current.data_waits)

    def remove(self) -> None:
        self.remove_from_optimizers()
        self.pause()
        self._compiled_calls.stop()
        for patch in self._scaler_patches:
            patch.stop(self._scaler_listener)
        self.comm_timer.remove()
        self._error_handler.remove_all()

    def remove_from_optimizers(self) -> None:
        """Calling it again takes off a hook that could not go while it was itself running."""
        for hooks in self._update_hooks:
            hooks.remove()

    def _look_for_changes(self) -> bool:
        return self._target.has_changed() and bool(self._runner.call(self._refresh))

    def _refresh(self) -> bool:
        if autograd.in_backward() or not self._target.refresh():
            return False
        engines.refuse_deepspeed(self._target.optimizers)
        self._clock.follow(self._target.anchor)
        self._callbacks.on_model_changed()
        return True

    def _begin_backward(self, *args: Any, **kwargs: Any) -> Callable[[], None] | None:
        backward, nested = Backward.of(*args, **kwargs), autograd.in_backward()
        if not self._filter.accepts(backward.roots, nested=nested):
            # The pass may reach only parameters that have just joined the model.
            ours = not nested and threading.get_ident() == self._target.thread
            if not (ours and self._look_for_changes()):
                return None
            if not self._filter.accepts(backward.roots, nested=nested):
                return None
        call = self._runner.call
        if not nested:
            if not self._looked:
                self._data_timer.notice_hidden_forward()
            self._looked = True
            self._look_for_changes()
        self._data_timer.remove()
        if self._steps.ended_by_backward and self._steps.previous is not None:
            call(self._finish_previous_step)  # It was waiting for an optimizer that never came.
            if self._closer.ended:
                return None
        self._steps.count_backward()
        run_done = call(self._callbacks.on_backward, backward)
        if nested:
            return run_done and functools.partial(self._error_handler.wrap(call), run_done)
        timer_done = call(self.comm_timer.on_backward, backward.roots) if self._has_ranks else None
        self._in_pass = True
        return functools.partial(self._backward_ending, timer_done, run_done)

    def _end_backward(self, *endings: Callable[[], None] | None) -> None:
        self._in_pass = False
        self._runner.call(self._after_backward, endings)

    def _after_backward(self, endings: tuple[Callable[[], None] | None, ...]) -> None:
        for ending in endings:
            if ending is not None:
                ending()
        steps = self._steps
        if self._updated_in_pass:
            updated, self._updated_in_pass = self._updated_in_pass, set()
            if steps.count_pass_with_updates():
                self._finish_previous_step()
                if not self._closer.ended:
                    if 0 not in updated:
                        steps.read_first_optimizer()
                    self._end_step(self._clock.stamp())
                    self._await_data()
                return
        # Another micro-batch may follow. The first step's waits are not timed: they are set-up.
        if steps.current.data_waits and not steps.updating:
            self._data_timer.start(steps.current.data_waits)

    def _begin_update(self, optimizer: int) -> bool:
        """Whether the update counts."""
        steps = self._steps
        steps.in_backward = self._in_pass and autograd.in_backward()
        if steps.ended_by_backward and steps.step_of(optimizer) is steps.current:
            return False  # It has had no gradient since it updated inside the pass.
        self._data_timer.remove()
        self._ranks.join()
        if not self._looked and not self._in_pass and self._target.has_changed():
            self._refresh()  # The gradients came from `autograd.grad`.
        if self._closer.ended or steps.overflowed(optimizer) or has_no_data(self._target.anchor):
            return False
        if optimizer == 0 and not steps.ended_by_backward:
            if not steps.in_backward and steps.previous is not None:
                self._finish_previous_step()
                if self._closer.ended:
                    return False
            steps.read_first_optimizer()
        self._callbacks.before_update(optimizer, steps.step_of(optimizer))
        steps.start_timer(optimizer)
        return True

    def _end_update(self, optimizer: int) -> None:
        steps = self._steps
        stopped, pending = steps.stop_timer(optimizer), steps.step_of(optimizer)
        steps.count_update(optimizer)
        if steps.in_backward:
            self._updated_in_pass.add(optimizer)
            self._callbacks.after_partial_update(optimizer, pending)
            return
        if optimizer != 0:
            self._callbacks.after_update(optimizer, pending)
        elif steps.ended_by_backward:
            self._callbacks.after_partial_update(optimizer, pending)
        else:
            self._end_step(stopped)
        self._await_data()

    def _end_step(self, stopped: Stamp) -> None:
        patches.reinstall()
        self._looked = False
        self._callbacks.after_update(0, self._steps.current)
        self._steps.end_step(stopped)

    def _await_data(self) -> None:
        if self._steps.previous_is_complete:
            self._finish_previous_step()
        if not self._closer.ended:
            self._data_timer.start(self._steps.current.data_waits)

    def _finish_previous_step(self) -> None:
        if not self._queue.add_previous_step():
            self._closer.end("finished")
