"""What `run.log` accepts, and for which step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import SupportsFloat

from torch import Tensor

from gradsift.attach.compat import shards
from gradsift.attach.device.clock import Clock
from gradsift.attach.hooks.errors import reraise_if_users
from gradsift.attach.lifecycle.record_queue import RecordQueue
from gradsift.attach.lifecycle.step_counter import StepCounter
from gradsift.errors import warn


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
            if (number := self._number(name, value, ended=ended)) is not None:
                self._logged[name] = now
                self._queue.add_metric(name, number)

    def close(self) -> None:
        self._logged.clear()

    def _is_due(self, name: str, step: int, passes: int) -> bool:
        """The loop logs a profile's last step after the hooks have come off."""
        last_step, last_passes = self._logged.get(name, (step - 2, 0))
        return last_step == step - 1 or (last_step == step and last_passes < passes)

    def _number(self, name: str, value: SupportsFloat, *, ended: bool) -> SupportsFloat | None:
        """On a device it is a copy that is still on its way."""
        try:
            if not isinstance(value, Tensor):
                return float(value)
            if self._clock.lags and not ended:
                return self._clock.fetch(shards.local(value).reshape(()))
            return float(shards.local(value).item())
        except Exception as error:
            reraise_if_users(error)
            if name not in self._warned:
                self._warned.add(name)
                warn(
                    f"run.log ignores {name!r}, because its value is not a single number. "
                    "Pass one number, such as a tensor's .mean()."
                )
            return None
