"""`fill: stale`: hands a skipped parameter's optimizer the last gradient that was computed."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from gradsift.attach.model.target import Target


class StaleGradients:
    """Keeps copies of the gradients that the next step may reuse."""

    def __init__(self, target: Target) -> None:
        self._target = target
        #: Copies as the optimizer consumed them: after clipping, and free of loss scaling.
        self.kept: dict[int, Tensor] = {}

    @torch.no_grad()
    def before_update(self, optimizer: int, stale: Collection[int], keep: Collection[int]) -> None:
        """Fill in for `stale`, and copy the fresh gradients of `keep`."""
        if not keep and not self.kept:
            return
        scale = self._target.gradient_scale(optimizer)
        for number in self._target.held_by(optimizer):
            parameter = self._target.parameters[number]
            last = self.kept.pop(number, None)
            if number in stale and last is not None and parameter.requires_grad:
                # A product, and so a copy: the optimizer or the loop may overwrite `.grad`.
                last = last.to(parameter.device, parameter.dtype)
                parameter.grad = last * _on(scale, last)
                if number in keep:
                    self.kept[number] = last
            elif number in keep and (gradient := parameter.grad) is not None:
                self.kept[number] = gradient / _on(scale, gradient)


def _on(scale: Tensor | float, other: Tensor) -> Tensor | float:
    return scale.to(other.device).reshape(()) if isinstance(scale, Tensor) else scale
