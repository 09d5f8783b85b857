"""Counts the zero rows of each linear layer's gradient, and what leaving them out would cost."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsFloat

import torch

from gradsift.attach.compat import node_names
from gradsift.attach.compat.backward.products import Linear, linear_of, shape_of
from gradsift.attach.device.timeline import Timeline
from gradsift.attach.graph import zero_rows
from gradsift.attach.graph.tracer import Pass
from gradsift.attach.model.target import Target

# The `rows` rule's Python for one layer, in its forward and its backward pass.
_HOOKS_MS = 0.25
# A head on pooled states has no padding, and is told apart by its small share of the arithmetic.
_NEGLIGIBLE = 0.005


class RowCount(NamedTuple):
    """One linear op in one step."""

    module: int
    rows: int
    #: How many of them the `rows` rule would leave out, and what that would cost.
    left_out: float
    cost_ms: float


@dataclass
class _Product:
    """One linear op whose gradient is counted."""

    module: int
    linear: Linear
    #: Its rows are the positions of a batch of sequences.
    in_sequence: bool
    #: On an accelerator: the ops from whose zero rows its own follow, with no count.
    sources: frozenset[int]
    kept: SupportsFloat | None = None
    element_size: int = 4
    on_cpu: bool = True

    @property
    def share(self) -> float:
        return 0.0 if self.kept is None else 1 - float(self.kept) / self.linear.rows


class ZeroRows:
    """Reads the gradients of a timed step's own backward passes."""

    def __init__(self, target: Target, timeline: Timeline) -> None:
        self._target = target
        self._timeline = timeline
        self._passes: list[dict[int, _Product]] = []

    def watch(self, seen: Pass, owner: Callable[[int], int | None]) -> None:
        """Call it for each traced pass. `owner` gives the module that made a node."""
        number, products = len(self._passes), dict[int, _Product]()
        self._passes.append(products)
        lags = self._timeline.clock.lags
        sources = zero_rows.row_sources(seen.ops, seen.nodes) if lags else {}
        reshaped = {
            op.slots[0]: n for n, op in enumerate(seen.ops) if node_names.only_reshapes(op.name)
        }
        count = self._target.error_handler.wrap(self._count)
        for index, op in enumerate(seen.ops):
            module = owner(op.sequence or 0) if op.name in node_names.PRODUCT_SLOTS else None
            if module is None or isinstance(self._target.modules[module], zero_rows.RECURRENT):
                continue
            if linear := linear_of(seen.nodes[index]):
                shape = shape_of(seen.nodes[reshaped.get(index, index)]) or ()
                found = _Product(module, linear, len(shape) > 2, sources.get(index, frozenset()))
                products[index] = found
                hook = functools.partial(count, found, (Timeline.OWN, (number, index)))
                seen.handles.append(seen.nodes[index].register_prehook(hook))

    def seconds(self, totals: Mapping[Hashable, float]) -> float:
        """What counting took."""
        accounts = ((n, op) for n, products in enumerate(self._passes) for op in products)
        return sum(totals.get((Timeline.OWN, account), 0.0) for account in accounts)

    def by_module(self) -> dict[int, float]:
        """The share of each module's rows that were zero."""
        zero, rows = defaultdict[int, float](float), defaultdict[int, int](int)
        for one in self._counted():
            zero[one.module] += one.share * one.linear.rows
            rows[one.module] += one.linear.rows
        return {module: zero[module] / rows[module] for module in rows}

    def padding(self) -> float:
        """The share of the sequences' positions at which no linear layer got a gradient."""
        least = _NEGLIGIBLE * sum(one.linear.flops for one in self._counted())
        large = [one for one in self._counted() if one.linear.flops >= least]
        return min(one.share for one in large) if any(one.in_sequence for one in large) else 0.0

    def counts(self, number: int, totals: Mapping[Hashable, float]) -> dict[int, RowCount]:
        """By op, for one pass."""
        products = {op: one for op, one in self._passes[number].items() if one.kept is not None}
        if not products:
            return {}
        # A count reads its gradient twice, and the largest shows the speed of memory best.
        largest = max(
            products, key=lambda op: products[op].linear.rows * products[op].linear.outputs
        )
        rows, _, outputs, *_ = products[largest].linear
        seconds = totals.get((Timeline.OWN, (number, largest)), 0.0)
        byte_ms = 1e3 * seconds / (2 * rows * outputs * products[largest].element_size)
        found: dict[int, RowCount] = {}
        for op, one in products.items():
            follows = bool(one.sources) and all(
                source in found and found[source].left_out for source in one.sources
            )
            found[op] = _priced(one, byte_ms, waits=not one.on_cpu and not follows)
        return found

    def _counted(self) -> Sequence[_Product]:
        return [one for each in self._passes for one in each.values() if one.kept is not None]

    def _count(self, product: _Product, account: Hashable, gradients: tuple[Any]) -> None:
        [gradient] = gradients
        if zero_rows.has_rows(gradient):
            running = self._timeline.switch(account)
            kept = zero_rows.nonzero_rows(gradient.detach()).sum(dtype=torch.float32)
            product.kept = self._timeline.clock.fetch(kept, fresh=True)
            product.element_size, product.on_cpu = gradient.element_size(), gradient.is_cpu
            self._timeline.switch(running)


def _priced(product: _Product, byte_ms: float, *, waits: bool) -> RowCount:
    linear, share = product.linear, product.share
    too_small = waits and share * linear.flops < zero_rows.WAIT_FLOPS
    if share < zero_rows.FEWEST_ZERO_ROWS or too_small:
        return RowCount(product.module, linear.rows, 0.0, 0.0)
    # The gradient is counted and gathered. For each product, a matrix as wide as the layer's input
    # is read or written whole, and has its kept rows copied.
    kept = 1 - share
    elements = linear.outputs * (2 + 2 * kept) + linear.products * linear.inputs * (1 + 2 * kept)
    cost_ms = byte_ms * product.element_size * linear.rows * elements
    cost_ms += _HOOKS_MS if product.on_cpu else zero_rows.WAIT_MS * waits
    return RowCount(product.module, linear.rows, share * linear.rows, cost_ms)
