"""Statistics of one activation, computed on its device with little extra memory."""

from __future__ import annotations

import math
from typing import Any

import torch
from numpy.typing import NDArray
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
    """What `summarize_output` needs: five numbers for each piece of it."""
    tensor, found = tensor.detach(), []
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    for part in tensor.chunk(math.ceil(tensor.numel() / _PIECE)):
        piece = part.to(dtype)
        mean = piece.mean()
        # One temporary serves all. On a CPU, a boolean one would take longer than all the rest.
        work = piece - mean
        found += [mean, work.square_().mean(), torch.abs(piece, out=work).amax()]
        found += [work.eq_(0).sum(), work.new_full((), work.numel())]
    return torch.stack(found)


def summarize_output(pieces: NDArray[Any]) -> tuple[float, float, float, float]:
    """Its mean, its standard deviation, its largest magnitude and its share of zeros."""
    values = pieces.tolist()
    means, variances, largest, zeros, sizes = (values[start::5] for start in range(5))
    size, parts = sum(sizes), list(zip(sizes, means, variances, strict=True))
    mean = sum(count * own for count, own, _ in parts) / size
    spread = sum(count * (within + (own - mean) * (own - mean)) for count, own, within in parts)
    most = math.nan if any(map(math.isnan, largest)) else max(largest)
    return mean, math.sqrt(spread / size), most, sum(zeros) / size


def dead_share(
    tensor: Tensor, channels_first: bool | None = None, *, has_no_zero: bool = False
) -> Tensor | None:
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
    if has_no_zero:
        return tensor.new_zeros(())
    others = [other for other in range(tensor.dim()) if other != dim]
    values = tensor.detach()
    return values.amax(others).abs_().add_(values.amin(others).abs_()).eq_(0).float().mean()


def saturated_share(result: Tensor, low: float, high: float) -> Tensor:
    """The share of a bounded function's results that are within 0.5% of its range of a bound."""
    margin, values = 0.005 * (high - low), result.detach()
    return ((values < low + margin) | (values > high - margin)).sum() / result.numel()
