"""What `run.log` accepts, and for which step."""

from __future__ import annotations

from typing import SupportsFloat

from torch import Tensor

from gradsift.attach.compat import shards
from gradsift.attach.device.clock import Clock
from gradsift.attach.hooks.errors import reraise_if_users
from gradsift.errors import warn


class MetricLogger:
    def __init__(self, clock: Clock) -> None:
        #: The backward passes so far.
        self.passes = 0
        self._clock = clock
        # For each name: the step that it was last logged for, and the backward passes up to then.
        self._logged: dict[str, tuple[int, int]] = {}
        self._unloggable: set[str] = set()

    def read(
        self, name: str, value: SupportsFloat, step: int, *, ended: bool
    ) -> SupportsFloat | None:
        """The value to store, if any. On a device it is a copy that is still on its way."""
        # The loop logs a profile's last step after the hooks have come off.
        last, passes = self._logged.get(name, (step - 2, 0))
        if ended and not (last == step - 1 or (last == step and passes < self.passes)):
            return None
        try:
            if not isinstance(value, Tensor):
                number: SupportsFloat = float(value)
            elif self._clock.lags and not ended:
                number = self._clock.fetch(shards.local(value).reshape(()))
            else:
                number = float(shards.local(value).item())
        except Exception as error:
            reraise_if_users(error)
            if name not in self._unloggable:
                self._unloggable.add(name)
                warn(f"run.log ignores {name!r}: pass one number, such as a tensor's .mean().")
            return None
        self._logged[name] = step, self.passes
        return number

    def close(self) -> None:
        self._logged.clear()
