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


class RowProducts:
    """Multiplies the kept rows, and one row of zeros that stands for all the others.

    That row keeps what plain backpropagation does with a weight or an input that is not finite:
    zero times it is NaN. Unless `counted`, the rows were not read, and a dropped one may be NaN.
    """

    def __init__(
        self, gradient: Tensor, kept: Flags, *, counted: bool, sample: Sample | None = None
    ) -> None:
        self._gradient = gradient
        self._kept = np.flatnonzero(kept)
        self._counted = counted
        self._sample = sample
        self._step = max(1, len(gradient) // _SIZES) if gradient.element_size() < 4 else 1

    def input_gradient(self, weight: Tensor) -> Tensor:
        if len(self._kept) == len(self._gradient):
            return self._gradient.mm(weight)
        places = np.full(len(self._gradient), len(self._kept))
        places[self._kept] = np.arange(len(self._kept))
        return self._compact.mm(weight).index_select(0, to_device(places, weight))

    def weight_gradient(self, inputs: Tensor, *, transposed: bool) -> Tensor:
        count = len(self._kept)
        gradient, rows = self._compact, self._gathered(inputs, self._kept)
        rows[count] = _nan_or_zero(inputs)
        if self._sample and (drawn := self._sample(gradient[:count], rows[:count])):
            taken = np.append(drawn[0], count)
            gradient, rows = self._gathered(gradient, taken), self._gathered(rows, taken)
            weights = to_device(drawn[1].astype(np.float32), gradient)
            gradient[: len(weights)] *= weights[:, None]
        return rows.t().mm(gradient) if transposed else gradient.t().mm(rows)

    @functools.cached_property
    def _compact(self) -> Tensor:
        compact = self._gathered(self._gradient, self._kept)
        if not self._counted:
            compact[len(self._kept)] = _nan_or_zero(self._gradient)
        return compact

    def _gathered(self, matrix: Tensor, rows: Integers) -> Tensor:
        """Those rows, and then at least one of zeros."""
        size = (len(rows) // self._step + 1) * self._step
        gathered = matrix.new_empty(size, matrix.shape[1])
        torch.index_select(matrix, 0, to_device(rows, matrix), out=gathered[: len(rows)])
        gathered[len(rows) :] = 0
        return gathered


def _nan_or_zero(matrix: Tensor) -> Tensor:
    """For each column: NaN if any of it is not finite. A sum of the values might overflow."""
    return matrix.new_zeros(1, len(matrix)).mm(matrix)[0]
