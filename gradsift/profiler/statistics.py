"""Reads gradients and weights around each update, and turns the readings into series."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from gradsift.attach import tensors
from gradsift.attach.attention import Attention, find_attention
from gradsift.attach.clock import Clock
from gradsift.attach.draft import Draft
from gradsift.attach.target import Target
from gradsift.attach.tensors import Values
from gradsift.profiler import formulas, heads
from gradsift.profiler.plan import Depth
from gradsift.records import MAGNITUDE_BINS, Floats

_DECAY = 0.99


@dataclass
class _Reading:
    """Copies, as the optimizer may overwrite `.grad` and the loop may reuse it."""

    depth: Depth
    numbers: list[int]
    norms: Callable[[], Floats]
    #: What the gradients are still multiplied by: a fused optimizer unscales them itself.
    scale: Tensor | float
    gradients: list[Values] = field(default_factory=list)
    weight_norms: Callable[[], Floats] | None = None
    weights_before: list[Values] = field(default_factory=list)
    weights_after: list[Values] = field(default_factory=list)
    heads: list[tuple[Attention, Values]] = field(default_factory=list)


class Statistics:
    """Norms are of whole tensors. Unless `exact`, the rest uses a fixed sample of each."""

    def __init__(self, target: Target, clock: Clock, *, exact: bool) -> None:
        self._target = target
        self._clock = clock
        self._exact = exact
        self._width = len(target.parameters)
        self._sampler = tensors.Sampler(clock, exact=exact)
        self._attention: list[Attention] | None = None
        self._reading: _Reading | None = None
        # Moving averages of the norm, and of its square.
        self._averages = np.full((2, self._width), np.nan)
        # Each parameter's last kept gradient: its step, its values and its loss scale.
        self._kept: dict[int, tuple[int, Values, float]] = {}
        self._noise: dict[int, formulas.Noise] = defaultdict(formulas.Noise)

    def before_update(self, optimizer: int, depth: Depth) -> None:
        parameters = self._target.parameters
        gradients = {
            number: gradient
            for number in self._target.held_by(optimizer)
            if (gradient := parameters[number].grad) is not None and gradient.numel()
        }
        scale = getattr(self._target.optimizers[optimizer], "grad_scale", None)
        reading = self._reading = _Reading(
            depth=depth,
            numbers=list(gradients),
            norms=tensors.norms(list(gradients.values()), self._clock, exact=self._exact),
            scale=self._clock.fetch(scale) if isinstance(scale, Tensor) else 1.0,
        )
        if depth >= Depth.KEEP:
            reading.gradients = [self._sampler.take(gradient) for gradient in gradients.values()]
        if depth >= Depth.STATISTICS:
            weights = [parameters[number] for number in gradients]
            reading.weight_norms = tensors.norms(weights, self._clock, exact=self._exact)
            reading.weights_before = [self._sampler.take(weight) for weight in weights]
            if self._attention is None:  # Only now do lazy modules have their shapes.
                self._attention = find_attention(self._target)
            for attention in self._attention:
                if values := heads.read_heads(attention, gradients, self._sampler, self._clock):
                    reading.heads.append((attention, values))

    def after_update(self, draft: Draft) -> None:
        reading, self._reading = self._reading, None
        if reading is not None:
            if reading.depth >= Depth.STATISTICS:
                weights = (self._target.parameters[number] for number in reading.numbers)
                reading.weights_after = [self._sampler.take(weight) for weight in weights]
            draft.jobs.append(lambda done: self._store(reading, done))

    def release(self) -> None:
        self._kept.clear()
        self._sampler = tensors.Sampler(self._clock)

    def _store(self, reading: _Reading, draft: Draft) -> None:
        with np.errstate(all="ignore"):
            scale = float(reading.scale)
            self._store_norms(reading.numbers, reading.norms() / scale, draft)
            if reading.weight_norms is not None:
                self._store_rest(reading, reading.weight_norms(), scale, draft)
            for attention, values in reading.heads:
                heads.store_heads(attention, values, draft, len(self._target.modules))
        for number, values in zip(reading.numbers, reading.gradients, strict=False):
            self._kept[number] = (draft.step, values, scale)

    def _store_norms(self, numbers: list[int], norms: Floats, draft: Draft) -> None:
        """An average starts at its first value. One that is not finite leaves it as it was."""
        old, now = self._averages[:, numbers], np.stack([norms, norms**2])
        new = np.where(np.isnan(old), now, _DECAY * old + (1 - _DECAY) * now)
        self._averages[:, numbers] = np.where(np.isfinite(now), new, old)
        draft.row("grad_norm", self._width).set(numbers, norms)
        draft.row("grad_norm_ema", self._width).set(numbers, self._averages[0, numbers])

    def _store_rest(
        self, reading: _Reading, weight_norms: Floats, scale: float, draft: Draft
    ) -> None:
        for position, number in enumerate(reading.numbers):
            size = self._target.parameters[number].numel()
            gradient = reading.gradients[position]() / scale
            change = reading.weights_after[position]() - reading.weights_before[position]()
            found = formulas.of_update(gradient, change, size, weight_norms[position])
            found["weight_norm"] = weight_norms[position]
            found["fisher"] = self._averages[1, number] / size
            if number in self._kept and self._kept[number][0] == draft.step - 1:
                _, last, last_scale = self._kept[number]
                found |= formulas.of_pair(gradient, last() / last_scale, self._noise[number])
            for name, value in found.items():
                if value is not None:
                    draft.row(name, self._width).set(number, value)
            if reading.depth is Depth.HISTOGRAM:
                shares = formulas.histogram(gradient)
                filled = np.flatnonzero(shares)
                row = draft.row("histogram", self._width * MAGNITUDE_BINS)
                row.set(number * MAGNITUDE_BINS + filled, shares[filled])
