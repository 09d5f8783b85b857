"""Extra backward passes over the graph of one that is about to start."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.attach.graph.ops import Backward
from gradsift.attach.graph.tracer import Pass
from gradsift.attach.hooks.activations import ActivationWatch

#: By parameter. One that no path reached is absent.
Gradients = dict[int, Tensor]


class Passes:
    """They keep the graph, and touch no `.grad`."""

    def __init__(self, backward: Backward, seen: Pass, skipped: Collection[int] = ()) -> None:
        self.backward = backward
        self.seen = seen
        pairs = zip(seen.ops, seen.nodes, strict=True)
        self._leaves = [(op, autograd.leaf_of(node)) for op, node in pairs if op.sequence is None]
        self.parameters: dict[int, Tensor] = {
            op.parameter: leaf
            for op, leaf in self._leaves
            if op.parameter is not None and leaf.requires_grad and leaf.numel()
            if op.parameter not in skipped
        }
        #: Each node's place in `seen.ops`.
        self.places = {node: place for place, node in enumerate(seen.nodes)}

    @contextlib.contextmanager
    def unseen(self, activations: ActivationWatch) -> Iterator[None]:
        """Within it, passes fire no parameter's hook and leave retained gradients as they were."""
        with autograd.hooks_muted(leaf for _, leaf in self._leaves), activations.retained_kept():
            yield

    def to(self, inputs: Sequence[Any]) -> tuple[Tensor | None, ...]:
        """The gradients at these tensors or edges."""
        roots, seeds, _ = self.backward
        return push(roots, seeds, inputs)

    def gradients(self) -> Gradients:
        found = zip(self.parameters, self.to(list(self.parameters.values())), strict=True)
        return {number: gradient for number, gradient in found if gradient is not None}


def push(
    roots: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    if not roots or not inputs:
        return (None,) * len(inputs)
    return torch.autograd.grad(roots, inputs, seeds, retain_graph=True, allow_unused=True)
