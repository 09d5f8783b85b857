"""What a statistic's formula is given. Each holds several parameters, and so does the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsift.records import Flags, Floats, Integers

#: A flat array of float64, or of complex128 for complex parameters.
Elements = NDArray[Any]


@dataclass(frozen=True)
class Norms:
    """The L2 norms of one step's gradients, each taken over the whole tensor."""

    #: The parameters' indices in `Model.parameters`.
    parameters: Integers
    values: Floats
    #: For each of them that the loop clipped, its norm before that.
    before_clip: Mapping[int, float] = field(default_factory=dict)


class ElementBatch:
    """Reduces the elements of several parameters to one value for each parameter.

    The parameters' elements, or samples of them, stand one after another in flat arrays, so that
    many small parameters cost no more than one large one.
    """

    def __init__(self, parameters: Integers, lengths: Sequence[int]) -> None:
        #: The parameters' indices in `Model.parameters`.
        self.parameters = parameters
        #: How many elements of each parameter the arrays hold.
        self.lengths = np.array(lengths)
        self._starts = self.lengths.cumsum() - self.lengths

    def sum(self, elements: Elements) -> Floats:
        return np.add.reduceat(elements, self._starts, dtype=float)

    def mean(self, elements: Elements) -> Floats:
        return self.sum(elements) / self.lengths

    def dot(self, first: Elements, second: Elements) -> Floats:
        return self.sum((first * second.conj()).real)


class Update(ElementBatch):
    """One step's gradients, with the weights before and after the optimizer's update.

    What several statistics need is a cached property, so that it is computed once.
    """

    def __init__(
        self,
        parameters: Integers,
        sizes: Floats,
        gradients: Sequence[Elements],
        before: Sequence[Elements],
        after: Sequence[Elements],
    ) -> None:
        super().__init__(parameters, [len(part) for part in gradients])
        #: How many elements each whole parameter has.
        self.sizes = sizes
        self.gradient, self.before, self.after = map(concatenate, (gradients, before, after))
        #: Turns a sum over a parameter's sample into an estimate of the sum over all its elements.
        self.sample_factor: Floats = sizes / self.lengths

    @cached_property
    def change(self) -> Elements:
        return self.after - self.before

    @cached_property
    def nonzero(self) -> Flags:
        """Where the gradient is not zero."""
        return self.gradient != 0

    @cached_property
    def nonzero_count(self) -> Floats:
        return self.sum(self.nonzero)

    @cached_property
    def weight_squares(self) -> Floats:
        """The sum of the squared weights before the update."""
        return self.dot(self.before, self.before)


class GradientPair(ElementBatch):
    """The same elements of the gradients of two consecutive steps."""

    def __init__(
        self, parameters: Integers, current: Sequence[Elements], previous: Sequence[Elements]
    ) -> None:
        super().__init__(parameters, [len(part) for part in current])
        self.current, self.previous = concatenate(current), concatenate(previous)

    @cached_property
    def distance(self) -> Floats:
        """For each element, the absolute difference between the two."""
        return np.abs(self.current - self.previous)

    @cached_property
    def product(self) -> Floats:
        """For each parameter, the dot product of the two."""
        return self.dot(self.current, self.previous)


def concatenate(parts: Sequence[Elements]) -> Elements:
    """One array, in double precision."""
    is_complex = any(part.dtype.kind == "c" for part in parts)
    return np.concatenate(parts, dtype=complex if is_complex else float)
