"""Extra backward passes that keep a sample of each parameter's gradient, and free the rest."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsift.attach.device.clock import Clock
from gradsift.attach.device.tensors import Sampler
from gradsift.highway.agreement import sample_size
from gradsift.highway.passes import Passes


class SampledPasses(Passes):
    """Whole gradients would double or treble the memory that the weights take."""

    def __init__(self, passes: Passes, clock: Clock) -> None:
        super().__init__(passes.backward, passes.seen)
        self._size = sample_size(len(self.parameters))
        self._sampler = Sampler(clock, size=self._size)

    def to(self, inputs: Sequence[Any]) -> tuple[Tensor | None, ...]:
        samples: dict[int, Tensor] = {}
        with contextlib.ExitStack() as hooks:
            for place, leaf in enumerate(inputs):
                if isinstance(leaf, Tensor) and leaf.numel() > self._size:
                    hook = functools.partial(self._sample, samples, place)
                    hooks.callback(leaf.register_hook(hook).remove)
            found = super().to(inputs)
        return tuple(samples.get(place, gradient) for place, gradient in enumerate(found))

    def _sample(self, samples: dict[int, Tensor], place: int, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None
        samples[place] = self._sampler.select(gradient)
        if gradient.layout != torch.strided:
            return None
        return gradient.new_zeros(()).expand_as(gradient)  # Autograd keeps this in its place.
