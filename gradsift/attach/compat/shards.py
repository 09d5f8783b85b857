"""Reads one rank's part of a sharded tensor, with no communication.

What lies on other ranks reads as zero, so the ranks' readings add up to that of the whole.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    # It is slow to import, and if nobody has, there is no such tensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    return tensor._local_tensor if is_sharded(tensor) else tensor


def mesh_ranks(tensor: Any) -> tuple[int, ...] | None:
    """The ranks that hold it. None unless it is cut once at most, as FSDP2 cuts it."""
    kinds = [type(placement).__name__ for placement in tensor.placements]
    if kinds.count("Shard") > 1 or not {*kinds} <= {"Shard", "Replicate"}:
        return None
    return tuple(tensor.device_mesh.mesh.flatten().tolist())


def is_first_copy(tensor: Any) -> bool:
    """Whether it is sharded, and no earlier rank holds the same part."""
    if not is_sharded(tensor):
        return False
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    return not any(place for placement, place in places if placement.is_replicate())


def norm_order(tensor: Any) -> float | None:
    """If it is the norm of this rank's part alone, the norm's order."""
    for placement in tensor.placements if is_sharded(tensor) else ():
        if placement.is_partial():
            return float(getattr(placement, "norm_type", math.inf))
    return None


def whole(tensor: Tensor) -> Tensor:
    if not is_sharded(tensor):
        return tensor
    part, (dim, start) = local(tensor).detach(), _cut(tensor)
    padded = part.new_zeros(tensor.shape)
    if part.numel():
        padded.narrow(dim, start, part.shape[dim]).copy_(part)
    return padded


def take(tensor: Tensor, places: Tensor) -> Tensor:
    """The elements at these places of the flattened whole."""
    if not is_sharded(tensor):
        return _take(tensor, places)
    part, (dim, start) = local(tensor).detach(), _cut(tensor)
    if not part.numel():
        return part.new_zeros(places.shape)
    inner, size, held = tensor.shape[dim + 1 :].numel(), tensor.shape[dim], part.shape[dim]
    places = places.to(part.device)
    row = places // inner % size - start
    here = (row >= 0) & (row < held)
    moved = (places // (inner * size) * held + row) * inner + places % inner
    return torch.where(here, _take(part, moved * here), 0)


def _take(tensor: Tensor, places: Tensor) -> Tensor:
    # MPS has no `take`, which spares the CPU a copy of a tensor that is not contiguous.
    return tensor.take(places) if tensor.is_cpu else tensor.reshape(-1)[places]


def _cut(tensor: Any) -> tuple[int, int]:
    """The dimension that is cut as by `torch.chunk`, and where this rank's part starts in it."""
    mesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_shard():
            each = -(-tensor.shape[placement.dim] // mesh.size(axis))
            return placement.dim, each * mesh.get_coordinate()[axis]
    return 0, 0
