"""Highway-BP through the residual joins of an unmodified model, by repeating its backward pass.

In each pass a join sends its branch what arrived in the pass before. So in pass `k` the trunk
carries the paths that cross at most `k` branches, and in pass `k + 1` the branches take theirs
from that.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradsift.attach.graph.residuals import Edge, Join
from gradsift.highway.passes import Gradients, Passes

_Sent = tuple[Tensor | None, ...]


class ResidualChain:
    """The joins that the loss reaches without entering a branch."""

    def __init__(self, passes: Passes, joins: Sequence[Join]) -> None:
        self._passes = passes
        self._ops, self._nodes = passes.seen.ops, passes.seen.nodes
        candidates = {join.op: join for join in joins}
        roots = (root.grad_fn for root in passes.backward.roots if root.grad_fn is not None)
        self._trunk = {passes.places[root] for root in roots}
        # For each op, bit d is set if a path from the loss passes d joins on the way.
        depths = dict.fromkeys(self._trunk, 1)
        self.joins: list[Join] = []
        for index, op in enumerate(self._ops):
            join = candidates.get(index) if index in self._trunk else None
            self.joins += [join] if join else []
            for slot, below in enumerate(op.slots):
                if below is not None:
                    depths[below] = depths.get(below, 0) | depths[index] << (join is not None)
                    if index in self._trunk and (join is None or slot != join.slot):
                        self._trunk.add(below)
        self.length = max(depths.values(), default=1).bit_length() - 1
        places = {op.parameter: n for n, op in enumerate(self._ops) if op.parameter is not None}
        #: The parameters that the loss reaches only through a branch.
        self.in_branches = frozenset(n for n in passes.parameters if places[n] not in self._trunk)
        # A branch's own join is not crossed on the way to its parameters.
        self._depths = {n: depths[places[n]] >> (n in self.in_branches) for n in passes.parameters}

    def depths(self) -> dict[int, int] | None:
        """How many joins stand above each parameter. None if that depends on the path.

        A weight that is also used above all joins, as a tied head is, counts at its deep place.
        """
        for number, bits in self._depths.items():
            if (bits if number in self.in_branches else bits >> 1).bit_count() > 1:
                return None
        return {number: bits.bit_length() - 1 for number, bits in self._depths.items()}

    def above_joins(self) -> Gradients:
        """The part of the gradient that passes no join, for weights that have a deep part too."""
        shared = [n for n, bits in self._depths.items() if bits & 1 and bits > 1]
        with contextlib.ExitStack() as hooks:
            for join in self.joins:
                hooks.callback(self._nodes[join.op].register_prehook(lambda _: (None,)).remove)
            found = self._passes.to([self._passes.parameters[number] for number in shared])
        return {
            n: gradient for n, gradient in zip(shared, found, strict=True) if gradient is not None
        }

    def levels(self, gamma: float) -> Iterator[Gradients]:
        """The gradients at k = 0, 1 and so on: one pass each, and one more for the first."""
        delays = _DelayHooks(self._nodes, self.joins, gamma)

        def run() -> Gradients:
            with delays.attached():
                return self._passes.gradients()

        found = run()
        while True:
            trunk = {n: gradient for n, gradient in found.items() if n not in self.in_branches}
            del found
            found = run()
            yield trunk | {n: gradient for n, gradient in found.items() if n in self.in_branches}

    def carry(self) -> None:
        """One plain pass that computes no branch's weight gradients."""
        self._passes.to(self._ends())

    def carry_trunk(self, at_join: Callable[[], None]) -> None:
        """The same with the branches left out, calling `at_join` on the way."""
        with _DelayHooks(self._nodes, self.joins, 0.0).attached() as hooks:
            for join in self.joins:
                hooks.callback(self._nodes[join.op].register_prehook(lambda _: at_join()).remove)
            self.carry()

    def truncate(self, k: int, gamma: float) -> Callable[[], None]:
        """Make the coming pass give the gradient at level `k`. Call the result when it ends.

        That pass is number `k + 1`, except that all which enters the trunk is as in pass `k`.
        """
        delays, held = (
            _DelayHooks(self._nodes, self.joins, gamma),
            _EdgeRecorder(self._nodes, self._entries()),
        )
        for _ in range(k):
            with delays.attached():
                self.carry()
        with delays.attached(), held.attached(replay=False):
            self.carry()
        hooks = contextlib.ExitStack()
        hooks.enter_context(delays.attached())
        hooks.enter_context(held.attached(replay=True))
        return hooks.close

    def _entries(self) -> list[Edge]:
        """The edges into the trunk from a join or a branch."""
        joins = {join.op for join in self.joins}
        return [
            (index, slot)
            for index, op in enumerate(self._ops)
            if index in joins or index not in self._trunk
            for slot, below in enumerate(op.slots)
            if below in self._trunk
        ]

    def _ends(self) -> list[GradientEdge]:
        edges = (self._nodes[index].next_functions[slot] for index, slot in self._entries())
        return [GradientEdge(*edge) for edge in dict.fromkeys(edges)]


class _DelayHooks:
    """The joins' hooks. They remember one pass."""

    def __init__(self, nodes: Sequence[Any], joins: Sequence[Join], gamma: float) -> None:
        self._joins = [(nodes[join.op], join) for join in joins]
        self._gamma = gamma
        self._before: dict[Join, _Sent] = {}

    @contextlib.contextmanager
    def attached(self) -> Iterator[contextlib.ExitStack]:
        with contextlib.ExitStack() as hooks:
            for node, join in self._joins:
                hooks.callback(node.register_hook(functools.partial(self._send, join)).remove)
            yield hooks

    def _send(self, join: Join, now: _Sent, received: Any) -> _Sent:
        before, self._before[join] = self._before.get(join, (None, None)), now
        # None stands for zero, and spares the work below it.
        branch = None if now[join.slot] is None else before[join.slot]
        skip, earlier = now[1 - join.slot], before[1 - join.slot]
        if skip is not None and self._gamma:
            skip = skip * (1 - self._gamma) if earlier is None else skip.lerp(earlier, self._gamma)
        return (skip, branch) if join.slot else (branch, skip)


class _EdgeRecorder:
    """Records what some edges carry in one pass, and makes them carry that in a later one."""

    def __init__(self, nodes: Sequence[Any], edges: Sequence[Edge]) -> None:
        self._nodes = nodes
        self._slots: dict[int, list[int]] = {}
        for index, slot in edges:
            self._slots.setdefault(index, []).append(slot)
        self._sent: dict[int, dict[int, Tensor | None]] = {}

    @contextlib.contextmanager
    def attached(self, *, replay: bool) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for index in self._slots:
                hook = functools.partial(self._replay if replay else self._record, index)
                hooks.callback(self._nodes[index].register_hook(hook).remove)
            yield

    def _record(self, index: int, sent: _Sent, received: Any) -> None:
        self._sent[index] = {slot: sent[slot] for slot in self._slots[index]}

    def _replay(self, index: int, sent: _Sent, received: Any) -> _Sent:
        held = self._sent.pop(index)
        return tuple(one if one is None else held.get(slot, one) for slot, one in enumerate(sent))
