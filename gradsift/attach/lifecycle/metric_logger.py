"""What `run.log` and `gradsift.log` accept, and for which step."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from typing import ClassVar, SupportsFloat

from torch import Tensor
from torch.optim import Optimizer

from gradsift.attach.compat import shards
from gradsift.attach.device.clock import Clock
from gradsift.attach.hooks.errors import HookErrorHandler, reraise_if_users
from gradsift.attach.hooks.updates import UpdateHooks
from gradsift.attach.lifecycle.opening import AnyWriter
from gradsift.attach.lifecycle.record_queue import RecordQueue
from gradsift.attach.lifecycle.step_counter import StepCounter
from gradsift.errors import warn
from gradsift.records import Metric

# After a run's end, this many calls wait for the database, so that a final evaluation can be read
# back at once. A loop that goes on logging does not wait.
_WAITING_CALLS = 20


class MetricLogger:
    """Checks the values given to `run.log`, and queues them for the latest backward pass's step."""

    def __init__(self, steps: StepCounter, clock: Clock, queue: RecordQueue) -> None:
        self._steps = steps
        self._clock = clock
        self._queue = queue
        # For each name: the step that it was last logged for, and the backward passes up to then.
        self._logged: dict[str, tuple[int, int]] = {}
        self._warned: set[str] = set()

    def log(self, metrics: Mapping[str, SupportsFloat], *, ended: bool) -> None:
        now = self._steps.latest.step, self._steps.backward_passes
        for name, value in metrics.items():
            if ended and not self._is_due(name, *now):
                continue
            clock = self._clock if self._clock.lags and not ended else None
            if (number := _number(name, value, self._warned, clock)) is not None:
                self._logged[name] = now
                self._queue.add_metric(name, number)

    def close(self) -> None:
        self._logged.clear()

    def _is_due(self, name: str, step: int, passes: int) -> bool:
        """The loop logs a profile's last step after the hooks have come off."""
        last_step, last_passes = self._logged.get(name, (step - 2, 0))
        return last_step == step - 1 or (last_step == step and last_passes < passes)


class LastingLog:
    """Takes a run's values from `gradsift.log` and the integrations, also after the run has ended.

    From then on it holds nothing of the model. `log_now` is the run's own way to store values.
    """

    #: That of this process's latest run.
    latest: ClassVar[LastingLog | None] = None

    def __init__(
        self,
        writer: AnyWriter,
        steps: StepCounter,
        optimizer: Optimizer,
        log_now: Callable[[Mapping[str, SupportsFloat]], None],
    ) -> None:
        #: For each name that `log` was given, the step of its latest value.
        self.logged: dict[str, int] = {}
        self._writer = writer
        self._attached: tuple[StepCounter, Callable[..., None]] | None = steps, log_now
        self._optimizer = weakref.ref(optimizer)
        self._first_step = self._next_step = steps.current.step
        self._counter: UpdateHooks | None = None
        self._closed = False
        self._late_calls = 0
        self._warned: set[str] = set()
        self._pid = os.getpid()
        LastingLog.latest = self

    @property
    def next_step(self) -> int:
        """The number of the step that has yet to end, as far as steps were counted."""
        return self._next_step if self._attached is None else self._attached[0].current.step

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        if os.getpid() != self._pid:
            return
        self.count_steps()
        self.logged |= self.store(values)

    def store(self, values: Mapping[str, SupportsFloat]) -> dict[str, int]:
        """Store values without counting them as the user's. Returns the step of each."""
        if self._attached is not None:
            steps, log_now = self._attached
            log_now(values)
            return dict.fromkeys(values, steps.latest.step)
        stored = {}
        for name, value in values.items():
            if (number := _number(name, value, self._warned)) is not None:
                step = max(self._first_step, self._next_step - 1)
                if self._closed:  # Another evaluation must not be averaged with the one before.
                    step = max(step, self.logged.get(name, -1) + 1)
                self._writer.put_later(Metric(step, name, float(number)))
                stored[name] = step
        self._late_calls += 1
        if self._late_calls <= _WAITING_CALLS:
            self._writer.close("finished")  # It keeps its first status, and stores what waits.
        return stored

    def count_steps(self) -> None:
        """Go on counting the optimizer's updates after a profile's last step, until `close`."""
        optimizer = self._optimizer()
        if self._counter is None and not self._closed and optimizer is not None:
            self._counter = UpdateHooks(
                optimizer,
                HookErrorHandler(),
                before=lambda: self._attached is None,
                around_closure=lambda: None,
                after=self._count_step,
            )

    def on_run_ended(self) -> None:
        self._next_step, self._attached = self.next_step, None

    def close(self) -> None:
        self._closed = True
        if self._counter is not None:
            self._counter.remove()
        if self._late_calls:
            self._writer.close("finished")

    def _count_step(self) -> None:
        self._next_step += 1


def _number(
    name: str, value: SupportsFloat, warned: set[str], clock: Clock | None = None
) -> SupportsFloat | None:
    """With a clock, a tensor's number is a copy that is still on its way from the device."""
    try:
        if not isinstance(value, Tensor):
            return float(value)
        if clock is not None:
            return clock.fetch(shards.local(value).reshape(()))
        return float(shards.local(value).item())
    except Exception as error:
        reraise_if_users(error)
        if name not in warned:
            warned.add(name)
            warn(
                f"The logged value {name!r} is ignored, because it is not a single number. "
                "Pass one number, such as a tensor's .mean()."
            )
        return None
