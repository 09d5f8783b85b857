"""Learns a model's structure by watching one real step: execution order, and branches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradsift.attach.compat import autograd, node_names
from gradsift.attach.compat.tensors import unnested
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.timeline import Timeline
from gradsift.attach.graph.calls import ModuleCalls
from gradsift.attach.graph.ops import Op, walk
from gradsift.attach.graph.residuals import Join, Residual, find_residuals, only_through
from gradsift.attach.model.target import Target
from gradsift.records import Branch, Model, ancestors

_RECURRENT = (nn.RNNBase, nn.RNNCellBase)


@dataclass
class Pass:
    """One backward pass through the model."""

    ops: list[Op]
    #: All that look like one. `joins` and `residuals` leave out those that the pass has refuted.
    possible_joins: list[Join]
    possible_residuals: list[Residual]
    #: It runs inside another pass, as under a reentrant checkpoint.
    nested: bool
    #: Autograd's own nodes, one for each op, until the pass ends.
    nodes: list[Any]
    #: The ops that gave a single number, and that the roots reach through no other kind.
    scalars: set[int]
    handles: list[RemovableHandle] = field(default_factory=list)
    #: For in-place operations that the pass has run: nonzero if it behaved as an add.
    is_add: dict[int, SupportsFloat] = field(default_factory=dict)

    @property
    def joins(self) -> list[Join]:
        return [join for join in self.possible_joins if float(self.is_add.get(join.op, 1))]

    @property
    def residuals(self) -> list[Residual]:
        return [one for one in self.possible_residuals if float(self.is_add.get(one.join, 1))]

    def release(self) -> None:
        for handle in self.handles:
            handle.remove()
        self.handles, self.nodes = [], []


class GraphTracer:
    """Watches from now until `remove`. Its owner calls `add_pass` before each backward pass."""

    def __init__(
        self, target: Target, timeline: Timeline | None = None, *, bounded: bool = True
    ) -> None:
        self.calls = ModuleCalls(target, timeline, bounded=bounded)
        self.passes: list[Pass] = []
        self._target = target
        self._clock = Clock(target.anchor) if timeline is None else timeline.clock
        self._layers = {
            number
            for number, module in enumerate(target.modules)
            if next(module.parameters(recurse=False), None) is not None
        }

    def remove(self) -> None:
        self.calls.remove()
        for seen in self.passes:
            seen.release()

    def add_pass(self, roots: list[Tensor]) -> Pass | None:
        """Read the pass's graph. The caller releases the pass when it ends."""
        if not self.calls.calls:
            return None
        seen = self._read(roots, unfold=False)
        # A residual connection's edges are hooked on the very nodes that a fold leaves out.
        if (seen.possible_joins or seen.possible_residuals) and any(op.folded for op in seen.ops):
            seen = self._read(roots, unfold=True)
        joins, residuals = seen.possible_joins, seen.possible_residuals
        for op in {*(join.op for join in joins), *(residual.join for residual in residuals)}:
            if seen.ops[op].name == node_names.IN_PLACE:
                confirm = self._target.error_handler.wrap(_confirmer(seen, op, self._clock))
                seen.handles.append(seen.nodes[op].register_hook(confirm))
        self.passes.append(seen)
        return seen

    def _read(self, roots: list[Tensor], *, unfold: bool) -> Pass:
        ops, nodes = walk(roots, self._target, self.calls.offset(), unfold=unfold)

        def may_join(op: int) -> bool:
            # Losses are summed as scalars, and a recurrent layer's gates only look like joins.
            owner = self.calls.owner(ops[op].sequence or 0)
            recurrent = owner is not None and isinstance(self._target.modules[owner], _RECURRENT)
            return not recurrent and not autograd.yields_scalar(nodes[op])

        joins, residuals = find_residuals(ops, self.calls.calls, self._layers, may_join)
        return Pass(ops, joins, residuals, autograd.in_backward(), nodes, _top_scalars(ops, nodes))

    def name_of(self, seen: Pass, join: Join) -> str:
        """That of the module that ends its branch, or else of the one that was running there."""
        last = seen.ops[seen.ops[join.op].inputs[join.slot]]
        module = self.calls.owner(last.sequence or 0) if join.module is None else join.module
        return "" if module is None else self._target.module_names[module]

    @property
    def reentrant(self) -> bool:
        return any(seen.nested for seen in self.passes)

    def feeding_checkpoints(self) -> set[int]:
        """The parameters upstream of a reentrant checkpoint.

        One whose inputs need no gradient silently gives none to the layers inside it.
        """
        parameters = set()
        for seen in self.passes if self.reentrant else ():
            upstream: set[int] = set()
            for index, op in enumerate(seen.ops):
                if op.custom or index in upstream:
                    upstream.update(op.inputs)
                    if op.parameter is not None:
                        parameters.add(op.parameter)
        return parameters

    def model(self) -> Model:
        model = self._target.describe()
        if not self.passes:
            return model
        position = self._positions(model)
        exclusive: dict[str, set[int]] = {}
        for seen in self.passes:
            for module, parameters in only_through(seen.ops, seen.residuals).items():
                exclusive.setdefault(model.modules[module], set()).update(parameters)
        branches = (Branch(name, tuple(sorted(exclusive[name]))) for name in exclusive)
        joins = {self.name_of(seen, join) for seen in self.passes for join in seen.joins}
        reached = {op.parameter for seen in self.passes for op in seen.ops}
        return dataclasses.replace(
            model,
            parameters=tuple(
                dataclasses.replace(parameter, unused=parameter.trainable and number not in reached)
                for number, parameter in enumerate(model.parameters)
            ),
            layers=tuple(sorted(model.layers, key=position)),
            branches=tuple(sorted(branches, key=lambda branch: position(branch.name))),
            joins=tuple(sorted(joins, key=lambda name: (position(name), name))),
        )

    def _positions(self, model: Model) -> Callable[[str], tuple[float, float]]:
        """A sort key: when a layer's parameters were first used, or else when it was called."""
        called: dict[str, tuple[float, float]] = {}
        for order, call in enumerate(self.calls.calls):
            called.setdefault(model.modules[call.module], (call.first, order))
        # A module may use its own parameters late, or a child's without calling that child.
        used: dict[str, int] = {}
        for seen in self.passes:
            for op in seen.ops if not seen.nested else ():
                for below in op.inputs:
                    if (
                        number := seen.ops[below].parameter
                    ) is not None and op.sequence is not None:
                        layer = model.parameters[number].layer
                        used[layer] = min(op.sequence, used.get(layer, op.sequence))
        tied = {parameter.layer for parameter in model.parameters if parameter.aliases}
        never = (float("inf"), 0.0)

        def position(name: str) -> tuple[float, float]:
            if name in used and not (name in tied and name in called):
                return used[name], float("inf")
            near = (called[above] for above in ancestors(name) if above and above in called)
            return next(near, called.get(name, never))

        return position


def _top_scalars(ops: list[Op], nodes: list[Any]) -> set[int]:
    scalars: set[int] = set()
    waiting = {0}
    for index, op in enumerate(ops):
        if index in waiting and autograd.yields_scalar(nodes[index]):
            scalars.add(index)
            waiting.update(op.inputs)
    return scalars


def _confirmer(seen: Pass, op: int, clock: Clock) -> Callable[[Any, Any], None]:
    def confirm(sent: Any, received: Any) -> None:
        # An add hands the gradient on unchanged.
        here, there = sent[0], received[0]
        if here is not None and there is not None and op not in seen.is_add:
            same = torch.isclose(unnested(here), unnested(there), 0, 0, equal_nan=True).all()
            seen.is_add[op] = clock.fetch(same, fresh=True)

    return confirm
