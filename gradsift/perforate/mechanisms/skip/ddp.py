"""Tells DDP of the skipped parameters. It waits for every parameter before it reduces a bucket."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.perforate.mechanisms.skip.pruning import PrunedPass


class _NoGradient(torch.autograd.Function):
    """Its backward pass reaches each input's hooks, with a gradient that is None."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count


class DdpWrapper:
    """One `DistributedDataParallel` of the model."""

    def __init__(self, wrapper: Any) -> None:
        self._finds_unused = wrapper.find_unused_parameters
        self._parameters = {id(one): one for one in wrapper.parameters()}

    def awaited(
        self, pruned: PrunedPass, skipped: Collection[int], cleared: Collection[int]
    ) -> list[Tensor]:
        """The skipped parameters that it expects to hear of in this pass. The sets hold ids."""
        own = self._parameters
        if self._finds_unused:  # It has noted those that its forward pass did not use.
            return [one for one in pruned.cut if id(one) in own and id(one) not in cleared]
        if pruned.reentrant or any(id(leaf) in own for leaf in (*pruned.kept, *pruned.cut)):
            return [one for key, one in own.items() if key in skipped and one.requires_grad]
        return []


def report_skipped(parameters: Sequence[Tensor], run: Callable[[Tensor], None]) -> None:
    """DDP then sends zeros for them. `run` starts a pass from a root."""
    if parameters:
        with torch.enable_grad(), autograd.hooks_muted(parameters):
            run(_NoGradient.apply(*parameters))
