"""Finds the rows of a linear layer's gradient that are zero, and says when that is worth doing.

The `rows` rule and the profiler, which predicts that rule's saving, both go by this.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from gradsift.attach.compat import node_names
from gradsift.attach.compat.backward.products import linear_of, normalizes_rows, shape_of
from gradsift.attach.compat.tensors import has_no_data, has_storage, is_plain
from gradsift.attach.graph.ops import Op

#: Under this share of zero rows, gathering the others costs about as much as it saves.
FEWEST_ZERO_ROWS = 0.08
#: On an accelerator, what a wait for a count is taken to cost, and the arithmetic that fits in that
#: time at 50 TFLOP/s. Both are estimates, which no GPU has confirmed.
WAIT_MS, WAIT_FLOPS = 0.2, 10**10
#: Their products are one for each time step, and too small to gain anything.
RECURRENT = (nn.RNNBase, nn.RNNCellBase)


def has_rows(gradient: Tensor | None) -> bool:
    """Whether it is an ordinary gradient, whose values can be read."""
    if gradient is None:
        return False
    return has_storage(gradient) and is_plain(gradient) and not has_no_data(gradient)


def nonzero_rows(gradient: Tensor) -> Tensor:
    """A flag for each row. One with a NaN is not zero."""
    # A norm would underflow, and on a CPU `any` and `aminmax` take five to twenty times as long.
    return gradient.amax(1).logical_or(gradient.amin(1))


def row_sources(
    ops: Sequence[Op], nodes: Sequence[Any], hooked: Callable[[int], bool] = lambda op: False
) -> dict[int, frozenset[int]]:
    """For each linear op that has any: the linear ops from which all of its gradient comes.

    Each operation between them treats rows apart, and is linear in the gradient. So a row that is
    zero in all of those gradients is zero in its own, unless a value on the way is not finite.
    `hooked` says whether a hook may change the gradients that go through an op.
    """
    # None stands for a gradient that may have any row.
    arriving: dict[int, frozenset[int] | None] = {}
    found: dict[int, frozenset[int]] = {}
    for index, (op, node) in enumerate(zip(ops, nodes, strict=True)):
        sources, linear = arriving.get(index), linear_of(node)
        clear = (sources is not None or linear is not None) and not hooked(index)
        if clear and linear is not None and sources is not None:
            found[index] = sources
        for slot, below in enumerate(op.slots):
            if below is None or arriving.get(below, ()) is None:
                continue
            if linear is not None:
                sent = frozenset([index]) if clear and slot == linear.input_slot else None
            else:
                sent = sources if clear and _keeps_rows(op, node, slot, nodes[below]) else None
            arriving[below] = None if sent is None else sent | (arriving.get(below) or sent)
    return found


def _keeps_rows(op: Op, node: Any, slot: int, below: Any) -> bool:
    reshapes, norm = node_names.only_reshapes(op.name), node_names.is_row_norm(op.name)
    if not (reshapes or norm or node_names.is_pointwise(op.name)):
        return False
    # Only the first of a node's results has its shape read.
    if node.next_functions[slot][1]:
        return False
    ours, theirs = shape_of(node), shape_of(below)
    if not ours or not theirs:
        return False
    if reshapes:
        return ours[-1] == theirs[-1]
    return ours[:-1] == theirs[:-1] and (not norm or (slot == 0 and normalizes_rows(node)))
