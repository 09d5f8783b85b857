"""The cosine and the relative error of a truncated gradient against the true one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from gradsift.attach.device.clock import Clock
from gradsift.attach.device.tensors import SAMPLE, Sampler
from gradsift.highway.passes import Gradients
from gradsift.records import Floats

#: About the most elements that are compared. Each tensor gets an equal share.
COMPARED = 1 << 23


def sample_size(tensors: int) -> int:
    """The most elements of each of so many tensors that are compared."""
    return max(SAMPLE, COMPARED // max(tensors, 1))


class Agreement:
    """Sums have a row for each parameter: truncated · true, |truncated|² and |error|².

    If the gradients are samples already, `whole` has the tensors that they are of.
    """

    def __init__(
        self, true: Gradients, clock: Clock, *, exact: bool, whole: Gradients | None = None
    ) -> None:
        self.numbers = list(true)
        self._clock = clock
        self._sampler = Sampler(clock, exact=exact, size=sample_size(len(true)))
        samples = [self._flat(gradient) for gradient in true.values()]
        # Each tensor is scaled to about 1, so that no square leaves float32's range.
        largest = self.fetch([sample.abs().amax() for sample in samples])()[:, 0]
        #: The true gradient is finite, and not zero.
        self.usable = bool(np.isfinite(largest).all() and largest.any())
        nonzero = np.isfinite(largest) & (largest > 0)
        self._nonzero = {n for n, flag in zip(true, nonzero, strict=True) if flag}
        self._scales = 2.0 ** np.log2(np.where(nonzero, largest, 1.0)).round().clip(-120, 120)
        self.true = [sample / scale for sample, scale in zip(samples, self._scales, strict=True)]
        tensors = [(whole or true)[number] for number in true]
        sizes = [tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors]
        self._weights = self._scales**2 * sizes / [len(sample) for sample in samples]
        self._squares = self.fetch([sample.dot(sample) for sample in self.true])

    def sample(self, gradients: Gradients) -> list[Tensor]:
        return [
            self._flat(gradients[number]) / scale if number in gradients else torch.zeros_like(true)
            for number, scale, true in zip(self.numbers, self._scales, self.true, strict=True)
        ]

    def sums(self, gradients: Gradients) -> Callable[[], Floats]:
        rows = []
        for level, true in zip(self.sample(gradients), self.true, strict=True):
            error = true - level
            rows.append(torch.stack([level.dot(true), level.dot(level), error.dot(error)]))
        return self.fetch(rows)

    def fetch(self, rows: Sequence[Tensor]) -> Callable[[], Floats]:
        """The result gives them as one array. Calling it waits for the device, once."""
        fetched = [self._clock.fetch(row, fresh=True) for row in rows]
        return functools.cache(lambda: np.array([values() for values in fetched], dtype=float))

    def has_gradient(self, group: Collection[int]) -> bool:
        return not self._nonzero.isdisjoint(group)

    def members(self, groups: Sequence[Collection[int]]) -> Floats:
        """A row for each group of parameters, for `judge`."""
        return np.array([np.isin(self.numbers, list(group)) for group in groups]) * self._weights

    def judge(self, sums: Floats, members: Floats) -> tuple[Floats, Floats]:
        """Each group's cosine and relative error. A truncated gradient of zero has cosine 0."""
        dot, square, error = (members @ sums).T
        true = members @ self._squares()[:, 0]
        with np.errstate(all="ignore"):
            cosine = np.where(square <= 0, 0.0, dot / np.sqrt(square) / np.sqrt(true))
            return cosine.clip(-1, 1), np.sqrt(error.clip(min=0) / true)

    def _flat(self, gradient: Tensor) -> Tensor:
        sample = self._sampler.select(gradient)
        sample = torch.view_as_real(sample.resolve_conj()) if sample.is_complex() else sample
        return sample.reshape(-1).to(torch.promote_types(sample.dtype, torch.float32))


class GammaSums:
    """Gives the sums at any γ from the levels at γ = 0, where each parameter has one depth.

    Below D joins, the paths that cross exactly m branches pass D − m skips, each of which is
    costly with weight γ. So at level k that part counts BinomialCDF(k − m; D − m, γ) times.
    """

    def __init__(
        self, agreement: Agreement, depths: Mapping[int, int], above_joins: Gradients
    ) -> None:
        self._agreement = agreement
        self._depths = [depths[number] for number in agreement.numbers]
        count = len(self._depths)
        self._last = [torch.zeros_like(true) for true in agreement.true]
        # The first part passes no join, and then part m + 1 crosses m branches.
        self._parts: list[list[Tensor]] = [[] for _ in range(count)]
        self._products = np.zeros((count, 0, 0))
        self._with_true = np.zeros((count, 0))
        self._with_error, self._error = np.zeros((count, 0)), np.zeros(count)
        self.add(above_joins)

    def add(self, gradients: Gradients) -> None:
        """Take in the next level at γ = 0."""
        levels, rows = self._agreement.sample(gradients), []
        for parts, level, last, true in zip(
            self._parts, levels, self._last, self._agreement.true, strict=True
        ):
            part, error = level - last, true - level
            parts.append(part)
            dots = [one.dot(other) for other in (part, error) for one in parts]
            rows.append(torch.stack([*dots, part.dot(true), error.dot(error)]))
        self._last, found = levels, self._agreement.fetch(rows)()
        with_part, self._with_error = np.split(found[:, :-2], 2, axis=1)
        self._products = np.pad(self._products, [(0, 0), (0, 1), (0, 1)])
        self._products[:, -1] = self._products[:, :, -1] = with_part
        self._with_true = np.column_stack([self._with_true, found[:, -2]])
        self._error = found[:, -1]

    def sums(self, gamma: float) -> Floats:
        """At the latest level."""
        k = self._products.shape[1] - 2
        by_depth = {
            depth: [1.0, *(_at_most(k - m, depth - m, gamma) for m in range(k + 1))]
            for depth in set(self._depths)
        }
        kept = np.array([by_depth[depth] for depth in self._depths])

        def square(weights: Floats) -> Floats:
            return np.einsum("pi,pij,pj->p", weights, self._products, weights)

        # From what is left out, so that a small error does not drown in a difference.
        error = self._error + 2 * ((1 - kept) * self._with_error).sum(1) + square(1 - kept)
        return np.column_stack([(kept * self._with_true).sum(1), square(kept), error])


def _at_most(count: int, trials: int, chance: float) -> float:
    if count >= trials:
        return 1.0
    return sum(
        math.comb(trials, n) * chance**n * (1 - chance) ** (trials - n) for n in range(count + 1)
    )
