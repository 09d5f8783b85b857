"""Norms and samples that stay right for any layout, type and magnitude.

Each function starts its work on the device, and returns a function that gives the result.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradsift.attach.compat import shards
from gradsift.attach.compat.tensors import foreach_norm
from gradsift.attach.device.backends import backend_of
from gradsift.attach.device.clock import Clock
from gradsift.records import Floats

SAMPLE = 4096
# A float32 sum on the CPU drifts as it grows, by 0.3% at 40M elements, so long ones go in pieces.
_LONG = 1 << 17
_SHORT = 1 << 13
# Below this, float32 squares may have underflowed.
_TINY = 1e-15
_DENSE = torch.strided

#: Gives a flat array.
Values = Callable[[], NDArray[Any]]


def norms(tensors: Sequence[Tensor], clock: Clock, *, exact: bool) -> Callable[[], Floats]:
    """L2 norms, of this rank's parts. Unless `exact`, they are summed in float32."""
    values = [
        one if type(one) is Tensor and one.layout is _DENSE and not one.is_complex() else _real(one)
        for one in tensors
    ]
    # Plain floats: this runs at every step, when NumPy's code has left the processor's caches.
    found = [0.0] * len(values)
    batches: defaultdict[tuple[torch.device | None, torch.dtype], list[int]] = defaultdict(list)
    fetched: list[tuple[list[int], Values]] = []
    with torch.no_grad():
        for index, value in enumerate(values):
            if not value.is_cpu:
                batches[value.device, value.dtype].append(index)
            elif exact or value.numel() > _SHORT:
                found[index] = _long_norm(value, torch.float64 if exact else torch.float32)
            else:
                batches[None, value.dtype].append(index)
        for (device, dtype), indices in batches.items():
            wide = exact and device is not None and backend_of(device).has_float64
            least = torch.float64 if wide or dtype is torch.float64 else torch.float32
            batch = foreach_norm([values[i] for i in indices], least)
            if device is None:
                for index, norm in zip(indices, batch, strict=True):
                    found[index] = norm.item()
            else:
                fetched.append((indices, clock.fetch(torch.stack(batch), fresh=True)))
        # Only the CPU can be asked again: a device would have to be waited for.
        for index, size in enumerate(() if exact else found):
            if not _TINY < size < math.inf and values[index].is_cpu:
                found[index] = _long_norm(values[index], torch.float64)

    def result() -> Floats:
        whole = np.array(found)
        for indices, read in fetched:
            whole[indices] = read()
        return whole

    return result


def _real(tensor: Tensor) -> Tensor:
    """The values that this rank stores, as a dense real tensor."""
    tensor = shards.local(tensor)
    if tensor.layout != torch.strided:
        # A sparse gradient lists a row once for each time it was looked up.
        tensor = tensor.detach().to_sparse_coo().coalesce().values()
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def _long_norm(tensor: Tensor, least: torch.dtype) -> float:
    if not tensor.is_contiguous():  # In memory order, channels-last needs no copy.
        strides = tensor.stride()
        tensor = tensor.permute(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))
    flat = tensor.reshape(-1)
    if flat.element_size() < least.itemsize:  # Widening copies, so it goes piece by piece.
        wide = (piece.to(least) for piece in flat.split(2 * _SHORT))
        return math.sqrt(sum(torch.dot(piece, piece).item() for piece in wide))
    if flat.numel() <= _LONG:
        return math.sqrt(torch.dot(flat, flat).item())
    whole = flat.numel() - flat.numel() % _SHORT
    rows = torch.linalg.vector_norm(flat[:whole].view(-1, _SHORT), dim=1)
    return math.hypot(
        *rows.tolist(), _long_norm(flat[whole:], least) if whole < flat.numel() else 0
    )


class Sampler:
    """Copies the same elements of a tensor each time: all of them if `exact`, or if it is small."""

    def __init__(self, clock: Clock, *, exact: bool = False, size: int = SAMPLE) -> None:
        self._clock = clock
        self._size = size
        self._exact = exact
        self._places: dict[tuple[int, int, torch.device], Tensor] = {}

    def take(self, tensor: Tensor) -> Values:
        whole = self._exact or tensor.numel() <= self._size
        return self._clock.fetch(self.select(tensor), fresh=not whole)

    def select(self, tensor: Tensor) -> Tensor:
        """The sample, on the tensor's device. If it is all of the tensor, it may be no copy."""
        whole = self._exact or tensor.numel() <= self._size
        if shards.is_sharded(tensor):
            device = shards.local(tensor).device
            if whole:
                return shards.whole(tensor)
            return shards.take(tensor, self.places(tensor.numel(), self._size, device))
        tensor = tensor.detach()
        if tensor.layout != torch.strided and (whole or not tensor.is_sparse):
            tensor = tensor.to_dense()
        if whole:
            return tensor
        places = self.places(tensor.numel(), self._size, tensor.device)
        return _take_sparse(tensor, places) if tensor.is_sparse else shards.take(tensor, places)

    def places(self, size: int, count: int, device: torch.device) -> Tensor:
        """One random place in each of `count` equal stretches: a stride would follow the rows."""
        count = size if self._exact else min(size, count)
        if (size, count, device) not in self._places:
            bounds = np.arange(count + 1, dtype=np.int64) * size // count
            places = np.random.default_rng(size).integers(bounds[:-1], bounds[1:])
            self._places[size, count, device] = torch.from_numpy(places).to(
                device, non_blocking=backend_of(device).has_events
            )
        return self._places[size, count, device]


def _take_sparse(gradient: Tensor, places: Tensor) -> Tensor:
    """The sample of a sparse gradient, whose dense form may not fit in memory."""
    gradient = gradient.coalesce()
    values = gradient.values()
    if not values.numel():
        return values.new_zeros(len(places))
    values = values.reshape(len(values), -1)
    rows = torch.zeros_like(gradient.indices()[0])
    for size, index in zip(gradient.shape, gradient.indices(), strict=False):
        rows = rows * size + index
    wanted, columns = places // values.shape[1], places % values.shape[1]
    found = torch.searchsorted(rows, wanted).clamp_(max=len(rows) - 1)
    return values[found, columns].masked_fill_(rows[found] != wanted, 0)
