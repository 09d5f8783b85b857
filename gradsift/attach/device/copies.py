"""Brings many small tensors to the host in a few copies, without waiting for the device."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from gradsift.attach.device.backends import backend_of
from gradsift.attach.device.stamp import Stamp

#: A batch is sent once it has this size, which bounds the device's memory that it takes.
BATCH_BYTES = 32 << 20
#: A copy that does not wait needs pinned memory, which torch never hands back. Past this, it waits.
PINNED_BYTES = 128 << 20


class Fetched:
    """A tensor's values as they were. Reading them waits if they have not reached the host yet."""

    __slots__ = ("_batch", "_place", "_tensor")

    def __init__(self, tensor: Tensor | None, batch: _Batch | None = None, place: int = 0) -> None:
        self._tensor, self._batch, self._place = tensor, batch, place

    def __call__(self) -> NDArray[Any]:
        """As a flat array."""
        tensor = self._read()
        # NumPy has no bfloat16.
        wide = tensor if tensor.element_size() >= 4 else tensor.float()
        return wide.numpy(force=True).reshape(-1)

    def __float__(self) -> float:
        return float(self._read())

    def _read(self) -> Tensor:
        if self._batch is not None:
            self._tensor, self._batch = self._batch.part(self._place), None
        assert self._tensor is not None
        return self._tensor


class _Batch:
    """Tensors of one device and type that go in one copy."""

    def __init__(self, send: Callable[[], object]) -> None:
        self.nbytes = 0
        #: It has arrived once the device has reached this.
        self.sent: Stamp | None = None
        self._send = send
        self._parts: list[Tensor] = []

    def add(self, flat: Tensor) -> int:
        self._parts.append(flat)
        self.nbytes += flat.nbytes
        return len(self._parts) - 1

    def start_copy(self, *, blocking: bool) -> None:
        parts = self._parts
        whole = parts[0] if len(parts) == 1 else torch.cat(parts)
        copied = whole.to("cpu", non_blocking=not blocking)
        self._parts = list(copied.split([len(part) for part in parts]))

    def part(self, place: int) -> Tensor:
        if self.sent is None:
            self._send()
        assert self.sent is not None
        self.sent.wait()
        # A copy, or one kept sample would keep the whole batch.
        return self._parts[place].clone()


class Copies:
    """Collects tensors on their devices until `send`. `stamp` must cover all of those devices."""

    def __init__(self, stamp: Callable[[], Stamp]) -> None:
        self._stamp = stamp
        self._unsent: dict[tuple[torch.device, torch.dtype], _Batch] = {}
        self._pinned: weakref.WeakSet[_Batch] = weakref.WeakSet()
        # Each device's backward pass has a thread of its own.
        self._lock = threading.RLock()

    def add(self, tensor: Tensor, *, fresh: bool) -> Fetched:
        flat = tensor.detach().resolve_conj().reshape(-1)
        if flat.nbytes > BATCH_BYTES:
            return Fetched(flat.cpu())
        key = flat.device, flat.dtype
        with self._lock:
            batch = self._unsent.get(key) or self._unsent.setdefault(key, _Batch(self.send))
            fetched = Fetched(None, batch, batch.add(flat if fresh else flat.clone()))
            if batch.nbytes >= BATCH_BYTES:
                self.send()
        return fetched

    def send(self) -> Stamp:
        """Start the copies. They have all arrived once the device reaches the stamp."""
        if not self._unsent:
            return self._stamp()
        with self._lock:
            for (device, _), batch in self._unsent.items():
                room = PINNED_BYTES - sum(one.nbytes for one in self._pinned)
                blocking = batch.nbytes > room or not backend_of(device).has_events
                batch.start_copy(blocking=blocking)
                if not blocking:
                    self._pinned.add(batch)
            stamp = self._stamp()
            for batch in self._unsent.values():
                batch.sent = stamp
            self._unsent = {}
        return stamp
