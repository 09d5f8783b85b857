"""Times and values from a device that may run behind the host, read without waiting for it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import SupportsFloat, TypeVar

import torch
from torch import Tensor

from gradsift.attach.device.backends import Backend, backend_of
from gradsift.attach.device.copies import Copies, Fetched
from gradsift.attach.device.stamp import Stamp

_T = TypeVar("_T")
_HOST = backend_of(torch.device("cpu"))


class Clock:
    """Takes time stamps on the model's devices, and copies tensors from them to the host."""

    def __init__(self, anchor: Tensor) -> None:
        # A parameter rather than its device: the model may be moved after we attach.
        self._anchor = anchor
        # The accelerators of a split model, besides the anchor's.
        self._others: list[torch.device] = []
        self._copies = Copies(self.stamp)

    def follow(self, anchor: Tensor) -> None:
        self._anchor = anchor

    def include(self, tensors: Iterable[Tensor]) -> None:
        """From now on, a stamp is reached only when these tensors' devices have reached it too."""
        for device in {tensor.device for tensor in tensors} - {self._anchor.device, *self._others}:
            if device.type not in ("cpu", "meta"):
                self._others.append(device)

    @property
    def backend(self) -> Backend:
        """That of the device whose clock this is."""
        if self._anchor.is_cpu:
            return backend_of(self._others[0]) if self._others else _HOST
        return backend_of(self._anchor.device)

    @property
    def lags(self) -> bool:
        """Whether the device runs behind the host, so that reading a value would wait."""
        return self.backend.has_events or self.backend.launch_times

    @property
    def capturing(self) -> bool:
        """A graph is being captured, which reading an event or a value would break."""
        return self.backend.is_capturing()

    def stamp(self) -> Stamp:
        backend = self.backend
        if not backend.has_events or backend.is_capturing():
            return Stamp(time.perf_counter())
        others = [one for one in self._others if one != backend.device]
        return Stamp(time.perf_counter(), backend.record_event(others), backend.device)

    def fetch(self, tensor: Tensor, *, fresh: bool = False) -> Fetched:
        """Its values as they are now. A `fresh` tensor is one that nothing else will change."""
        if tensor.is_cpu:
            return Fetched(tensor if fresh else tensor.detach().clone())
        if tensor.device != self._anchor.device:
            self.include([tensor])
        return self._copies.add(tensor, fresh=fresh)

    def keep(self, number: SupportsFloat) -> SupportsFloat:
        """A number that may be a tensor, as it is now."""
        return self.fetch(number) if isinstance(number, Tensor) else number

    def send(self) -> Stamp:
        """Once the device has reached this stamp, all that was fetched can be read at once."""
        # There a copy waits, so it is left until somebody reads it.
        return self.stamp() if self.backend.launch_times else self._copies.send()

    def stopwatch(self, action: Callable[[], _T]) -> tuple[_T, Callable[[], float]]:
        """The action's result, and a function that later gives the seconds that it took."""
        start = self.stamp_when_done()
        result = action()
        end = self.stamp_when_done()
        # A device that was behind may run the work faster than the host can launch it.
        return result, lambda: max(end.since(start), end.host - start.host)

    def stamp_when_done(self) -> Stamp:
        """A stamp that tells when the work so far was done, even if that means waiting for it."""
        if self.backend.launch_times:
            self.backend.synchronize()
        return self.stamp()
