"""Norms and dot products that stay right for any layout, type and magnitude."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsift.attach import internals

# A float32 sum on the CPU drifts as it grows, by 0.3% at 40M elements, so long ones go in pieces.
_PIECE = 1 << 18
_SHORT = 1 << 13
# Below this, float32 squares may have underflowed.
_TINY = 1e-15


def real(tensor: Tensor) -> Tensor:
    """A dense, real tensor with the same numbers. A complex number becomes two."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def dot(first: Tensor, second: Tensor) -> float:
    """In float64, without a float64 copy of either whole tensor."""
    if first.dim() == 1 and first.dtype == second.dtype == torch.float64:
        return torch.dot(first, second).item()
    pieces = zip(first.reshape(-1).split(_PIECE), second.reshape(-1).split(_PIECE), strict=True)
    return float(sum(torch.dot(widened(a), widened(b)) for a, b in pieces))


def norms(tensors: Sequence[Tensor], *, exact: bool) -> list[float]:
    """L2 norms. Unless `exact`, they are summed in float32 wherever that is safe."""
    values = [_stored_values(tensor) for tensor in tensors]
    found = [math.nan] * len(values)
    batches: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, value in enumerate(() if exact else values):
        if value.is_cpu and value.numel() > _SHORT:
            found[index] = _long_norm(value)
        else:
            batches.setdefault((value.device, value.dtype), []).append(index)
    for (_, dtype), indices in batches.items():
        wide = torch.promote_types(dtype, torch.float32)
        with torch.no_grad():
            batch = internals.norms([values[index] for index in indices], wide)
        for index, norm in zip(indices, batch, strict=True):
            found[index] = norm
    return [
        norm if _TINY < norm < math.inf else math.sqrt(dot(value.detach(), value.detach()))
        for norm, value in zip(found, values, strict=True)
    ]


def _stored_values(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        # A sparse gradient lists a row once for each time it was looked up.
        tensor = tensor.detach().to_sparse_coo().coalesce().values()
    return real(tensor) if tensor.is_complex() else tensor


def _long_norm(tensor: Tensor) -> float:
    tensor = tensor.detach()
    if not tensor.is_contiguous():  # In memory order, channels-last needs no copy.
        strides = tensor.stride()
        tensor = tensor.permute(sorted(range(tensor.dim()), key=lambda dim: -strides[dim]))
    flat = tensor.reshape(-1)
    total = 0.0
    for piece in flat.split(_PIECE) if len(flat) > _PIECE else (flat,):
        wide = piece if piece.element_size() >= 4 else piece.float()
        total += torch.dot(wide, wide).item()
    return math.sqrt(total)


def widened(tensor: Tensor) -> Tensor:
    # Apple's GPUs have no float64.
    return (tensor.cpu() if tensor.is_mps else tensor).double()
