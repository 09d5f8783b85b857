"""Statistics of one activation, computed on its device with little extra memory."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradsift.attach.compat.backward.engine import is_transformed
from gradsift.attach.compat.tensors import has_no_data, is_plain

# A unit that is zero in fewer values than this may be so by chance.
_FEWEST_VALUES = 32
_FEWEST_UNITS = 8
# Elements that are widened to float32 at a time.
_PIECE = 1 << 22


def is_readable(tensor: Tensor) -> bool:
    dense = is_plain(tensor) and tensor.layout == torch.strided and not tensor.is_nested
    wide = tensor.is_floating_point() and tensor.element_size() > 1
    return dense and wide and not has_no_data(tensor) and not is_transformed()


def output_statistics(tensor: Tensor) -> Tensor:
    """Its mean, its standard deviation, its largest magnitude and its share of zeros."""
    tensor, size = tensor.detach(), tensor.numel()
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    rows = []
    for part in tensor.chunk(math.ceil(size / _PIECE)):
        piece, share = part.to(dtype), part.numel() / size
        mean, (low, high) = piece.mean(), torch.aminmax(piece)
        variance = (piece - mean).square_().mean()
        zeros = (piece == 0).sum(dtype=dtype) / size
        rows.append(
            torch.stack([mean, variance, torch.maximum(-low, high), zeros, zeros * 0 + share])
        )
    means, variances, largest, zeros, shares = torch.stack(rows).unbind(1)
    mean = (shares * means).sum()
    variance = (shares * (variances + (means - mean).square())).sum()
    return torch.stack([mean, variance.sqrt(), largest.max(), zeros.sum()])


def dead_share(tensor: Tensor, channels_first: bool | None = None) -> Tensor | None:
    """The share of its units that are zero for every input. None if there are too few to tell.

    The units are the second dimension if `channels_first`, which images are, and else the last.
    """
    if tensor.dim() < 2:
        return None
    first = tensor.dim() > 3 if channels_first is None else channels_first
    dim = 1 if first else tensor.dim() - 1
    units = tensor.shape[dim]
    if units < _FEWEST_UNITS or tensor.numel() < _FEWEST_VALUES * units:
        return None
    others = [other for other in range(tensor.dim()) if other != dim]
    values = tensor.detach()
    return ((values.amax(others) == 0) & (values.amin(others) == 0)).float().mean()


def saturated_share(result: Tensor, low: float, high: float) -> Tensor:
    """The share of a bounded function's results that are within 0.5% of its range of a bound."""
    margin, values = 0.005 * (high - low), result.detach()
    return ((values < low + margin) | (values > high - margin)).sum() / result.numel()
