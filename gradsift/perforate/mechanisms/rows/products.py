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

#: From the gathered rows of a gradient and of its layer's input: which to take, with weights.
Sample = Callable[[Tensor, Tensor], tuple[Integers, Floats] | None]

# Kernels for 16-bit types are built for each shape, so a layer's rows are counted in 32nds.
_SIZES = 32


def to_device(values: NDArray[Any], like: Tensor) -> Tensor:
    without_wait = backend_of(like.device).has_events
    return torch.from_numpy(values).to(like.device, non_blocking=without_wait)


class KeptRows:
    """The rows of a gradient that may be nonzero, with the indices that gather and spread them."""

    def __init__(self, flags: Flags, gradient: Tensor) -> None:
        self.flags = flags
        self.numbers = np.flatnonzero(flags)
        self.zero_share = 1 - len(self.numbers) / len(flags)
        self._step = max(1, len(flags) // _SIZES) if gradient.element_size() < 4 else 1
        #: Multiplied by a matrix, it gives NaN for each column that is not finite, and else zero.
        #: A sum of the values might overflow.
        self.zeros = gradient.new_zeros(1, len(flags))

    @functools.cached_property
    def gather(self) -> Tensor:
        """The kept rows, and then a zero row once or more."""
        return to_device(self.filled(self.numbers, int(self.flags.argmin())), self.zeros)

    @functools.cached_property
    def spread(self) -> Tensor:
        """For each row, its place among the gathered ones. The zero rows share the last."""
        places = np.full(len(self.flags), self.gather.shape[0] - 1)
        places[self.numbers] = np.arange(len(self.numbers))
        return to_device(places, self.zeros)

    def filled(self, rows: Integers, last: int) -> Integers:
        return np.append(rows, [last] * (self._step - len(rows) % self._step))


class RowProducts:
    """Multiplies the kept rows, and a last row of zeros that stands for all the others.

    That row keeps what plain backpropagation does with a weight or an input that is not finite:
    zero times it is NaN. Unless `counted`, the rows were not read, and a dropped one may be NaN.
    """

    def __init__(
        self, gradient: Tensor, kept: KeptRows, *, counted: bool, sample: Sample | None = None
    ) -> None:
        self._kept = kept
        self._sample = sample
        self._compact = self._gathered(gradient, check=not counted)

    def input_gradient(self, weight: Tensor) -> Tensor:
        product = self._compact.mm(weight)
        return product.index_select(0, self._kept.spread) if self._kept.zero_share else product

    def weight_gradient(self, inputs: Tensor, *, transposed: bool) -> Tensor:
        gradient, rows = self._compact, self._gathered(inputs, check=True)
        if self._sample and (drawn := self._sample(gradient, rows)):
            taken = self._kept.filled(drawn[0], 0)
            weights = np.zeros((len(taken), 1), np.float32)
            weights[: len(drawn[1]), 0] = drawn[1]
            places = to_device(taken, rows)
            gradient = gradient.index_select(0, places).mul_(to_device(weights, rows))
            rows = rows.index_select(0, places)
        return rows.t().mm(gradient) if transposed else gradient.t().mm(rows)

    def summands(self) -> Tensor:
        return self._compact

    def _gathered(self, matrix: Tensor, *, check: bool) -> Tensor:
        if not self._kept.zero_share:
            return matrix
        gathered = matrix.index_select(0, self._kept.gather)
        if check:
            torch.mm(self._kept.zeros, matrix, out=gathered[-1:])
        return gathered
