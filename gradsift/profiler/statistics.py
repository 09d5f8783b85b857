"""Gradient statistics for each parameter. `docs/profiling.md` says how to read them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gradsift.attach import tensors
from gradsift.attach.target import Target
from gradsift.attach.updates import loss_scale
from gradsift.profiler.plan import Reading
from gradsift.records import Row

SAMPLE = 4096
_DECAY = 0.99


@dataclass(frozen=True)
class _Kept:
    """A copy of a gradient or of its sample, as the optimizer may overwrite or reuse `.grad`."""

    step: int
    values: Tensor
    norm: float


@dataclass(frozen=True)
class _Before:
    weights: Tensor
    weight_norm: float
    scale: float


class Statistics:
    """Norms are of whole tensors. Unless `exact`, the rest uses a fixed sample of each."""

    def __init__(self, target: Target, *, exact: bool) -> None:
        self._target = target
        self._exact = exact
        self._average = np.full(len(target.parameters), np.nan)
        self._samples: dict[tuple[int, torch.device], Tensor] = {}
        self._kept: dict[int, _Kept] = {}
        self._before: dict[int, _Before] = {}

    def before_update(
        self, optimizer: int, step: int, reading: Reading, rows: dict[str, Row]
    ) -> None:
        parameters = self._target.parameters
        gradients = {
            number: gradient
            for number in self._target.held_by(optimizer)
            if (gradient := parameters[number].grad) is not None and gradient.numel()
        }
        numbers = list(gradients)
        scale = loss_scale(self._target.optimizers[optimizer])
        norms = np.array(tensors.norms(list(gradients.values()), exact=self._exact)) / scale
        self._row(rows, "grad_norm").set(numbers, norms.tolist())
        self._follow_average(numbers, norms, self._row(rows, "grad_norm_ema"))
        self._before = {}
        if reading is Reading.NORMS:
            return

        for number, gradient in gradients.items():
            values = self._take(gradient)
            earlier = self._kept.get(number)
            now = self._kept[number] = _Kept(step, values, math.sqrt(tensors.dot(values, values)))
            if reading is Reading.ALL:
                self._row(rows, "density").set(number, _density(values, gradient))
                if earlier and earlier.step == step - 1 and earlier.norm and now.norm:
                    cosine = tensors.dot(values, earlier.values) / now.norm / earlier.norm
                    self._row(rows, "cosine").set(number, min(max(cosine, -1.0), 1.0))
        if reading is Reading.ALL:
            weight_norms = tensors.norms([parameters[n] for n in numbers], exact=self._exact)
            self._row(rows, "weight_norm").set(numbers, weight_norms)
            for number, norm in zip(numbers, weight_norms, strict=True):
                self._before[number] = _Before(self._take(parameters[number]), norm, scale)

    def after_update(self, rows: dict[str, Row]) -> None:
        for number, before in self._before.items():
            parameter = self._target.parameters[number]
            change = self._take(parameter)
            change = (change if change.element_size() >= 4 else change.float()).sub_(before.weights)
            spread = parameter.numel() * (1 + parameter.is_complex()) / change.numel()
            if before.weight_norm:
                moved = math.sqrt(tensors.dot(change, change) * spread)
                self._row(rows, "update_ratio").set(number, moved / before.weight_norm)
            earned = -tensors.dot(self._kept[number].values, change) * spread / before.scale
            self._row(rows, "loss_decrease").set(number, earned)
        self._before = {}

    def release(self) -> None:
        self._samples, self._kept, self._before = {}, {}, {}

    def _row(self, rows: dict[str, Row], name: str) -> Row:
        if name not in rows:
            rows[name] = Row.empty(len(self._average))
        return rows[name]

    def _follow_average(self, numbers: list[int], norms: np.ndarray, row: Row) -> None:
        """The average starts at the first norm. One that is not finite leaves it as it was."""
        old = self._average[numbers]
        new = np.where(np.isnan(old), norms, _DECAY * old + (1 - _DECAY) * norms)
        self._average[numbers] = np.where(np.isfinite(norms), new, old)
        row.set(numbers, self._average[numbers].tolist())

    def _take(self, tensor: Tensor) -> Tensor:
        """A flat copy of the tensor's sample, or of all of it. Small ones are in float64."""
        if self._exact or tensor.numel() <= SAMPLE:
            whole = tensors.real(tensor).clone(memory_format=torch.contiguous_format).view(-1)
            return whole if whole.numel() > SAMPLE else tensors.widened(whole)
        places = self._sample(tensor.numel(), tensor.device)
        if tensor.is_complex():
            places = torch.stack([2 * places, 2 * places + 1], dim=1).view(-1)
        elif tensor.is_sparse:
            return tensors.widened(_take_sparse(tensor, places))
        return tensors.widened(tensors.real(tensor).take(places))

    def _sample(self, size: int, device: torch.device) -> Tensor:
        """One random place in each of `SAMPLE` equal stretches: a stride would follow the rows."""
        if (size, device) not in self._samples:
            bounds = np.arange(SAMPLE + 1, dtype=np.int64) * size // SAMPLE
            places = np.random.default_rng(size).integers(bounds[:-1], bounds[1:])
            self._samples[size, device] = torch.from_numpy(places).to(device)
        return self._samples[size, device]


def _density(values: Tensor, gradient: Tensor) -> float:
    nonzero = values.view(-1, 2).ne(0).any(dim=1) if gradient.is_complex() else values
    return int(nonzero.count_nonzero()) / len(nonzero)


def _take_sparse(gradient: Tensor, places: Tensor) -> Tensor:
    """The sample of a sparse gradient, whose dense form may not fit in memory."""
    gradient = gradient.detach().coalesce()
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
