"""Highway-BP through the recurrent layers of a graph that was built with PyTorch's own.

Each call is run again beside the graph. A pass then goes in stages: from the loss to the calls'
outputs, through a call's replica, and on from that call's inputs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradsift.attach.compat.recurrent import Recurrence
from gradsift.highway import recurrent
from gradsift.highway.passes import Gradients, Passes, push
from gradsift.records import Level

_Key = tuple[Any, int]


@dataclass(frozen=True)
class RecordedCall:
    """One call of a recurrent layer, as PyTorch ran it."""

    layer: str
    call: Recurrence
    #: None where a tensor needs no gradient.
    inputs: list[GradientEdge | None]
    outputs: list[GradientEdge]
    #: The state that the CPU's generator had, from which dropout drew its masks.
    random: Tensor
    autocast: torch.dtype | None

    def detached(self) -> tuple[Recurrence, list[Tensor]]:
        """The call on new leaves, and those of them that need a gradient."""
        tensors = [
            tensor.detach().requires_grad_(edge is not None)
            for tensor, edge in zip(self.call.tensors(), self.inputs, strict=True)
        ]
        return self.call.on(tensors), [tensor for tensor in tensors if tensor.requires_grad]

    def as_called(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(torch.enable_grad())
        kind, enabled = self.call.x.device.type, self.autocast is not None
        stack.enter_context(torch.autocast(kind, self.autocast, enabled, cache_enabled=False))
        return stack


def observe(
    layer: str, call: Recurrence, outputs: Sequence[Tensor], random: Tensor
) -> RecordedCall:
    kind = call.x.device.type
    return RecordedCall(
        layer,
        call,
        inputs=[get_gradient_edge(t) if t.requires_grad else None for t in call.tensors()],
        outputs=[GradientEdge(tensor.grad_fn, tensor.output_nr) for tensor in outputs],  # type: ignore[arg-type]
        random=random,
        autocast=torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None,
    )


class Replay:
    """Gives the parameters' gradients at any level, from a second run of each recorded call."""

    def __init__(self, passes: Passes, calls: Sequence[RecordedCall]) -> None:
        self._passes = passes
        self._current = recurrent.MutableLevel(Level())
        self._calls = [(one, *self._replica(one)) for one in reversed(calls)]
        self._outputs = [edge for one in calls for edge in one.outputs if self._live(edge)]
        self._leaves = {n: get_gradient_edge(leaf) for n, leaf in passes.parameters.items()}
        self._first = self._reached([root.grad_fn for root in passes.backward.roots])
        self._later = [
            self._reached([edge.node for edge in one.inputs if edge]) for one, *_ in self._calls
        ]
        # The way from the loss to the calls is the same at every level.
        self._start: dict[_Key, Tensor] = {}
        with self._cut():
            _add(self._start, self._first, passes.to(self._first))

    def gradients(self, level: Level) -> Gradients:
        self._current.level = level
        found = dict(self._start)
        with self._cut():
            for (one, outputs, leaves), targets in zip(self._calls, self._later, strict=True):
                seeds = [found.pop(_key(edge), None) for edge in one.outputs]
                inputs = [edge for edge in one.inputs if edge is not None]
                below = push(*_present(outputs, seeds), leaves)
                _add(found, targets, push(*_present(inputs, below), targets))
        return {n: found[_key(edge)] for n, edge in self._leaves.items() if _key(edge) in found}

    def _live(self, edge: GradientEdge) -> bool:
        return edge.node in self._passes.places

    def _replica(self, one: RecordedCall) -> tuple[tuple[Tensor, ...], list[Tensor]]:
        call, leaves = one.detached()

        @functools.cache
        def generator() -> torch.Generator:
            """Ours leaves the user's alone. On a CPU it draws the very same masks."""
            own = torch.Generator(call.x.device)
            return own.set_state(one.random) if call.x.is_cpu else own

        def dropout(x: Tensor) -> Tensor:
            kept = 1 - call.dropout
            return x * torch.empty_like(x).bernoulli_(kept, generator=generator()).div_(kept or 1)

        with one.as_called():
            return recurrent.run(call, self._current, dropout), leaves

    def _reached(self, nodes: Sequence[Any]) -> list[GradientEdge]:
        """The outputs and parameters below these nodes, short of going through a call."""
        places, ops = self._passes.places, self._passes.seen.ops
        stops = {places[edge.node] for edge in self._outputs}
        reached: set[int] = set()
        pending = [places[node] for node in nodes if node in places]
        while pending:
            if (index := pending.pop()) not in reached:
                reached.add(index)
                pending += [] if index in stops else ops[index].inputs
        edges = (*self._outputs, *self._leaves.values())
        return [edge for edge in edges if places[edge.node] in reached]

    def _cut(self) -> contextlib.ExitStack:
        """No gradient enters a native call, though autograd may walk it to reach a tied weight."""
        hooks = contextlib.ExitStack()
        for node in {edge.node for edge in self._outputs}:
            hooks.callback(node.register_prehook(lambda given: (None,) * len(given)).remove)
        return hooks


def _key(edge: GradientEdge) -> _Key:
    return edge.node, edge.output_nr


def _present(roots: Sequence[Any], seeds: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    pairs = [pair for pair in zip(roots, seeds, strict=True) if pair[1] is not None]
    return [root for root, _ in pairs], [seed for _, seed in pairs]


def _add(
    totals: dict[_Key, Tensor], edges: Sequence[GradientEdge], found: Sequence[Tensor | None]
) -> None:
    for edge, gradient in zip(*_present(edges, found), strict=True):
        key = _key(edge)
        if key in totals:  # Dense plus sparse works, and the reverse does not.
            first, second = sorted((totals[key], gradient), key=lambda one: one.is_sparse)
            gradient = first + second
        totals[key] = gradient
