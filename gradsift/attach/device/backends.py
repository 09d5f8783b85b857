"""What gradsift needs of a device: its events, its memory and its limits.

`docs/guides/accelerators.md` says what each kind of device can do, and why.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import torch


class Backend:
    """The CPU, on which work is done when its call returns."""

    #: It runs behind the host, and has events that tell when it got to a point.
    has_events = False
    #: It runs behind the host without such events, so the host's clock times only the launches.
    launch_times = False
    has_float64 = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def name(self) -> str:
        return self.device.type

    def free_bytes(self) -> int | None:
        """None if the host's free memory is the limit."""
        return None

    def is_capturing(self) -> bool:
        """Whether work is being recorded into a graph, and not run."""
        return False

    def record_event(self, others: Collection[torch.device]) -> Any:
        """An event that is reached once this device and the others have done their work so far."""
        return None

    def synchronize(self) -> None:
        """Wait for its work so far."""


class Untimed(Backend):
    """A device without usable events. Each copy from it waits for it."""

    launch_times = True
    has_float64 = False

    def synchronize(self) -> None:
        torch.zeros((), device=self.device).item()


class Mps(Untimed):
    """Apple's GPUs.

    Their timing events can hang, and reading one waits for all queued work. A non-blocking copy
    writes to memory that may have been freed by then.
    """

    def free_bytes(self) -> int:
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()


class Streamed(Backend):
    """CUDA, XPU, and any other device whose module has the same functions."""

    NEEDS = (
        *("Event", "Stream", "current_stream", "get_device_properties"),
        *("mem_get_info", "memory_allocated", "memory_reserved"),
    )
    has_events = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._module = getattr(torch, device.type)
        self._properties = self._module.get_device_properties(device)
        # Some of Intel's GPUs have none.
        self.has_float64 = getattr(self._properties, "has_fp64", True)
        self._is_capturing = getattr(self._module, "is_current_stream_capturing", bool)

    def name(self) -> str:
        return self._properties.name

    def free_bytes(self) -> int:
        module, device = self._module, self.device
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return module.mem_get_info(device)[0] + cached

    def is_capturing(self) -> bool:
        return self._is_capturing()

    def record_event(self, others: Collection[torch.device]) -> Any:
        stream = self._module.current_stream(self.device)
        if others:
            # Events of two devices cannot be compared, so one stream of ours follows them all.
            stream = self._own_stream
            for device in (self.device, *others):
                stream.wait_stream(self._module.current_stream(device))
        event = self._module.Event(enable_timing=True)
        event.record(stream)
        return event

    def synchronize(self) -> None:
        self.record_event(()).synchronize()

    @functools.cached_property
    def _own_stream(self) -> Any:
        return self._module.Stream(self.device)


@functools.cache
def backend_of(device: torch.device) -> Backend:
    if device.type in ("cpu", "meta"):
        return Backend(device)
    if device.type == "mps":
        return Mps(device)
    module = getattr(torch, device.type, None)
    streamed = all(hasattr(module, name) for name in Streamed.NEEDS)
    return Streamed(device) if streamed else Untimed(device)
