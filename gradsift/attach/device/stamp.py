"""A moment in a run, on the host and on the device."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class Stamp(NamedTuple):
    """A moment on the host, with an event for when the device got to the same point."""

    host: float
    event: Any = None
    #: Only events of one device can be compared.
    device: torch.device | None = None

    def reached(self) -> bool:
        return self.event is None or self.event.query()

    def wait(self) -> None:
        if not self.reached():
            self.event.synchronize()

    def since(self, earlier: Stamp) -> float:
        """Seconds, by the device's clock where both stamps have the same one."""
        if self.event is None or earlier.device != self.device:
            return self.host - earlier.host
        self.wait()
        earlier.wait()
        return max(0.0, earlier.event.elapsed_time(self.event) / 1e3)
