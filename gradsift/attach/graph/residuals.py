"""Finds residual connections in a backward pass, and the module that ends each one's branch."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from gradsift.attach.compat import node_names
from gradsift.attach.graph.calls import Call
from gradsift.attach.graph.ops import Op

_ADDS = (node_names.ADD, node_names.IN_PLACE)
_SEARCHES = 10

#: An op, and one of its slots.
Edge = tuple[int, int]


@dataclass(frozen=True)
class Join:
    """An add of a branch and its skip path."""

    op: int
    #: The slot that leads into the branch.
    slot: int
    #: The module that ends the branch, if one does.
    module: int | None


@dataclass(frozen=True)
class Residual:
    """A residual connection whose branch can be dropped from the backward pass."""

    join: int
    #: The module whose output can be detached to drop the branch, and that output's op.
    module: int
    cut: int
    #: The edges by which each side's gradient reaches the fork.
    branch_edges: tuple[Edge, ...]
    skip_edges: tuple[Edge, ...]


@dataclass(frozen=True)
class _Side:
    """One of the two paths between a residual add and its fork."""

    #: The join's slot that leads into it.
    slot: int
    #: Its ops that depend on the fork.
    ops: frozenset[int]
    heavy: int


def find_residuals(
    ops: Sequence[Op],
    calls: Sequence[Call],
    layers: Container[int],
    may_join: Callable[[int], bool],
) -> tuple[list[Join], list[Residual]]:
    """The outermost residual connections, and those whose branch can be dropped. Latest first."""
    by_sequence = {op.sequence: index for index, op in enumerate(ops)}
    consumers = Counter(below for op in ops for below in op.inputs)
    uses: Counter[int] = Counter()
    makers: dict[int, list[int]] = {}  # Innermost module first.
    for call in reversed(calls):
        present = ([by_sequence[s] for s in output if s in by_sequence] for output in call.outputs)
        used = {found[0] for found in present if found}
        uses[call.module] += bool(used)
        if len(used) == 1:
            makers.setdefault(used.pop(), []).append(call.module)

    joins, found = [], []
    inside: set[int] = set()
    # In a recurrent loop each add leads back to the start, which would take quadratic time.
    budget = _SEARCHES * len(ops)
    for join, op in enumerate(ops):
        if op.name not in _ADDS or len(op.slots) != 2 or len(set(op.inputs)) != 2:
            continue
        if join in inside or budget < 0 or not may_join(join):
            continue
        fork, reached = _fork(ops, join)
        budget -= len(reached)
        if fork is None or ops[fork].parameter is not None:
            continue
        skip, branch = _sides(ops, fork, reached)
        # A skip path is an identity or one projection. Ties come from hand-written activations.
        if skip.heavy > 1 or skip.heavy == branch.heavy:
            continue
        inside |= branch.ops
        ends = [
            (module, cut)
            for cut in _tail(ops, op.inputs[branch.slot], branch.ops, consumers)
            for module in makers.get(cut, ())
        ]
        module = None
        if ends:
            module, cut = next((end for end in ends if end[0] in layers), ends[-1])
            edges = [_edges(ops, join, side, fork) for side in (branch, skip)]
            found.append(Residual(join, module, cut, *edges))
        # Two linear maps side by side are one layer with an adapter, as in LoRA.
        if not skip.heavy or not all(node_names.is_linear(ops[index].name) for index in branch.ops):
            joins.append(Join(join, branch.slot, module))

    # Dropping detaches every call of the module, so each of them has to end a branch.
    ending = Counter(residual.module for residual in found)
    return joins, [one for one in found if ending[one.module] == uses[one.module]]


def only_through(ops: Sequence[Op], residuals: Sequence[Residual]) -> dict[int, set[int]]:
    """For each branch's module, the parameters that the loss reaches by no other way."""
    bits = {module: 1 << n for n, module in enumerate({r.module for r in residuals})}
    cuts = {residual.cut: bits[residual.module] for residual in residuals}
    lost: dict[int, int] = {}  # For each op, the branches whose loss cuts it off.
    parameters: dict[int, set[int]] = {module: set() for module in bits}
    for index, op in enumerate(ops):
        here = lost.get(index, 0) | cuts.get(index, 0)
        for below in op.inputs:
            lost[below] = lost.get(below, here) & here
        if op.parameter is not None and here:
            for module, bit in bits.items():
                if here & bit:
                    parameters[module].add(op.parameter)
    return parameters


def _fork(ops: Sequence[Op], join: int) -> tuple[int | None, dict[int, set[int]]]:
    """The latest op that both inputs of an add come from, and which slots reach each op so far."""
    reached = {below: {slot} for slot, below in enumerate(ops[join].inputs)}
    frontier = sorted(reached)
    while frontier:
        index = heapq.heappop(frontier)
        if len(reached[index]) == 2:
            return index, reached
        for below in ops[index].inputs:
            if below not in reached:
                heapq.heappush(frontier, below)
            reached.setdefault(below, set()).update(reached[index])
    return None, reached


def _sides(ops: Sequence[Op], fork: int, reached: dict[int, set[int]]) -> list[_Side]:
    """The two ways from a join to its fork, the cheaper first."""
    dependent = {fork}
    for index in sorted(reached, reverse=True):
        if not dependent.isdisjoint(ops[index].inputs):
            dependent.add(index)
    sides = []
    for slot in (0, 1):
        members = frozenset(index for index in dependent if reached[index] == {slot})
        sides.append(_Side(slot, members, sum(ops[index].heavy for index in members)))
    return sorted(sides, key=lambda side: side.heavy)


def _tail(ops: Sequence[Op], last: int, branch: Container[int], uses: Counter[int]) -> list[int]:
    """The branch's final ops, for as long as they form one line that nothing else reads."""
    tail = []
    line = [last]
    while len(line) == 1 and uses[line[0]] == 1:
        tail.append(line[0])
        if ops[line[0]].heavy:
            break
        line = [below for below in ops[line[0]].inputs if below in branch]
    return tail


def _edges(ops: Sequence[Op], join: int, side: _Side, fork: int) -> tuple[Edge, ...]:
    if not side.ops:
        return ((join, side.slot),)
    return tuple(
        (index, slot)
        for index in side.ops
        for slot, below in enumerate(ops[index].slots)
        if below == fork
    )
