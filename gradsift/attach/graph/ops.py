"""One backward pass's autograd graph, as a plain list."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from gradsift.attach.compat import autograd, node_names
from gradsift.attach.compat.optimizers import loss_scale
from gradsift.attach.compat.tensors import tensors_in
from gradsift.attach.graph.folds import folded_inputs
from gradsift.attach.model.target import Target


class Backward(NamedTuple):
    """A call of `torch.autograd.backward` that is about to start."""

    roots: list[Tensor]
    #: The gradient that each root starts with. None stands for a loss's 1.
    seeds: list[Tensor | None]
    #: It has neither `create_graph` nor `inputs`.
    plain: bool

    @classmethod
    def of(
        cls,
        tensors: Any = (),
        grad_tensors: Any = None,
        retain_graph: Any = None,
        create_graph: Any = False,
        *_: Any,
        inputs: Any = None,
        **__: Any,
    ) -> Backward:
        roots = [tensors] if isinstance(tensors, Tensor) else list(tensors_in(tensors))
        several = isinstance(grad_tensors, list | tuple)
        seeds = list(grad_tensors) if several else [grad_tensors] * len(roots)
        return cls(roots, seeds, not create_graph and inputs is None)

    def loss(self) -> Tensor | None:
        """The one number that it starts from, without a gradient scaler's factor."""
        if (
            len(self.roots) != 1
            or self.roots[0].numel() != 1
            or not self.roots[0].is_floating_point()
        ):
            return None
        loss, scale = self.roots[0].detach(), loss_scale(self.roots[0])
        if scale is None:
            return loss
        # A scaler that overflows again and again halves its factor down to 0.
        return loss / scale.masked_fill(scale == 0, 1).to(loss.device)


class Op(NamedTuple):
    """One autograd node as plain data, which keeps no tensor alive."""

    name: str
    #: The order in which the forward pass made it. None for a leaf tensor's accumulator.
    sequence: int | None
    #: For each forward argument, the op that gets its gradient, or None if it needs none.
    slots: tuple[int | None, ...]
    #: The slots that are not None.
    inputs: tuple[int, ...]
    parameter: int | None
    #: A Python autograd function, which may run a backward pass of its own.
    custom: bool

    @property
    def folded(self) -> bool:
        """It stands for all the nodes of a recurrent call, and its slots are not its own node's."""
        return self.name == node_names.FOLDED

    @property
    def heavy(self) -> bool:
        return node_names.is_heavy(self.name)


def walk(
    roots: list[Tensor], target: Target, offset: int = 0, *, unfold: bool = False
) -> tuple[list[Op], list[Any]]:
    """The ops, latest first and each before its inputs, with their live autograd nodes.

    The nodes keep activations alive: let go of them when the pass ends. `offset` is added to their
    sequence numbers.
    """
    edges: dict[Any, list[Any]] = {}
    folded: set[Any] = set()
    folds = target.folded and not unfold
    pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    while pending:
        node = pending.pop()
        if node not in edges:
            if folds and (inputs := folded_inputs(node)) is not None:
                folded.add(node)
                edges[node] = inputs
            else:
                edges[node] = [below for below, _ in node.next_functions]
            pending += [below for below in edges[node] if below is not None]

    target.refresh_gathered_copies()
    leaves = {
        node: target.parameter_number(autograd.leaf_of(node))
        for node in edges
        if autograd.is_accumulator(node)
    }
    # Parameters go last, so that a weight shared by two paths is never taken for their fork.
    rank = {
        node: (1 + (leaves[node] is not None), 0, found)
        if node in leaves
        else (0, -autograd.sequence_number(node), found)
        for found, node in enumerate(edges)
    }
    waiting = Counter(below for slots in edges.values() for below in slots)
    ready = [(rank[node], node) for node in edges if not waiting[node]]
    heapq.heapify(ready)
    order: dict[Any, int] = {}
    while ready:
        _, node = heapq.heappop(ready)
        order[node] = len(order)
        for below in edges[node]:
            waiting[below] -= 1
            if below is not None and not waiting[below]:
                heapq.heappush(ready, (rank[below], below))

    ops = []
    for node in order:
        slots = tuple(map(order.get, edges[node]))
        ops.append(
            Op(
                node_names.FOLDED if node in folded else node.name(),
                None if node in leaves else offset - rank[node][1],
                slots,
                tuple([below for below in slots if below is not None]),
                leaves.get(node),
                autograd.is_custom_function(node),
            )
        )
    return ops, list(order)


def nodes_behind(roots: Iterable[Tensor], *, folded: bool = False) -> Iterator[Any]:
    """Each node of the roots' graph once, nearest first. It reads no further than it is asked."""
    nodes: list[Any] = [*dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None)]
    seen: set[Any] = {None, *nodes}
    for node in nodes:
        yield node
        inputs = folded_inputs(node) if folded else None
        for below in inputs or [below for below, _ in node.next_functions]:
            if below not in seen:
                seen.add(below)
                nodes.append(below)
