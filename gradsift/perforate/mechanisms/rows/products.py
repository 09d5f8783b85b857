"""A linear layer's two backward products, from the rows of its gradient that are not zero."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradsift.attach.device.backends import backend_of
from gradsift.records import Flags, Floats, Integers

#: From the kept rows of a gradient and of the layer's input: which to take, and their weights.
Sample = Callable[[Tensor, Tensor], tuple[Integers, Floats] | None]

# Kernels for 16-bit types are built for each shape, so a layer's rows are counted in 32nds.
_SIZES = 32


def to_device(values: NDArray[Any], like: Tensor) -> Tensor:
    without_wait = backend_of(like.device).has_events
    return torch.from_numpy(values).to(like.device, non_blocking=without_wait)


class KeptRows:
    """The rows of a gradient that may be nonzero, with the indices that gather and spread them."""

    def __init__(self, flags: Flags, like: Tensor) -> None:
        self.flags = flags
        self.numbers = np.flatnonzero(flags)
        self.zero_share = 1 - len(self.numbers) / len(flags)
        self._like = like.new_empty(0)

    @functools.cached_property
    def gather(self) -> Tensor:
        return to_device(self.numbers, self._like)

    @functools.cached_property
    def spread(self) -> Tensor:
        """For each row, its place among the kept ones. The others all get the next place."""
        places = np.full(len(self.flags), len(self.numbers))
        places[self.numbers] = np.arange(len(self.numbers))
        return to_device(places, self._like)


class RowProducts:
    """Multiplies the kept rows, and one row of zeros that stands for all the others.

    That row keeps what plain backpropagation does with a weight or an input that is not finite:
    zero times it is NaN. Unless `counted`, the rows were not read, and a dropped one may be NaN.
    """

    def __init__(
        self, gradient: Tensor, kept: KeptRows, *, counted: bool, sample: Sample | None = None
    ) -> None:
        self._gradient = gradient
        self._kept = kept
        self._count = len(kept.numbers)
        self._sample = sample
        self._step = max(1, len(kept.flags) // _SIZES) if gradient.element_size() < 4 else 1
        self._compact = self._gathered(gradient, kept.gather)
        if not counted:
            self._compact[self._count] = _nan_or_zero(gradient)

    def input_gradient(self, weight: Tensor) -> Tensor:
        if not self._kept.zero_share:
            return self._gradient.mm(weight)
        return self._compact.mm(weight).index_select(0, self._kept.spread)

    def weight_gradient(self, inputs: Tensor, *, transposed: bool) -> Tensor:
        count, gradient, rows = (
            self._count,
            self._compact,
            self._gathered(inputs, self._kept.gather),
        )
        rows[count] = _nan_or_zero(inputs)
        if self._sample and (drawn := self._sample(gradient[:count], rows[:count])):
            taken = to_device(np.append(drawn[0], count), rows)
            gradient, rows = self._gathered(gradient, taken), self._gathered(rows, taken)
            weights = to_device(drawn[1].astype(np.float32), rows)
            gradient[: len(weights)] *= weights[:, None]
        return rows.t().mm(gradient) if transposed else gradient.t().mm(rows)

    def summands(self) -> Tensor:
        return self._compact

    def _gathered(self, matrix: Tensor, rows: Tensor) -> Tensor:
        """Those rows, and then at least one of zeros."""
        count = rows.shape[0]
        gathered = matrix.new_empty((count // self._step + 1) * self._step, matrix.shape[1])
        torch.index_select(matrix, 0, rows, out=gathered[:count])
        gathered[count:].zero_()
        return gathered


def _nan_or_zero(matrix: Tensor) -> Tensor:
    """For each column: NaN if any of it is not finite. A sum of the values might overflow."""
    return matrix.new_zeros(1, matrix.shape[0]).mm(matrix)[0]
