"""Reads one backward graph for faults in how the model and its loss are put together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from gradsift.attach.compat import autograd, node_names
from gradsift.attach.graph.calls import ModuleCalls
from gradsift.attach.graph.ops import Backward, Op, walk
from gradsift.attach.graph.pass_selector import PassSelector
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.profiler.watches.base import Watch, WatchContext
from gradsift.profiler.watches.events import users_line
from gradsift.records import Event

_MOST_NODES = 20_000


class FirstGraphWatch(Watch):
    """Looks at the first step whose forward pass the profile sees, and again after a change."""

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        self._calls: ModuleCalls | None = None
        self._selector = PassSelector(self._target, _MOST_NODES)

    def begin_step(self, step: int) -> None:
        self.remove()
        if step == self._context.plan.first_traced and self._sees_modules:
            self._calls = ModuleCalls(self._target)
            self._selector = PassSelector(self._target, _MOST_NODES)

    def on_backward(self, backward: Backward) -> None:
        if self._calls is None:
            return
        traced = self._selector.choose(backward.roots).traced
        self._calls.on_backward(traced=traced)
        if traced:
            ops, nodes = walk(backward.roots, self._target)
            self._find_double_softmax(ops, self._calls)
            self._find_unregistered(ops, nodes, self._calls)

    def after_update(self, optimizer: int, pending: PendingStep) -> None:
        if optimizer == 0:
            self.remove()

    def remove(self) -> None:
        calls, self._calls = self._calls, None
        if calls is not None:
            calls.remove()

    def _find_double_softmax(self, ops: Sequence[Op], calls: ModuleCalls) -> None:
        for op in ops:
            if op.name not in node_names.TAKES_LOGITS or op.slots[0] is None:
                continue
            source = ops[op.slots[0]]
            while node_names.only_rearranges(source.name) and source.inputs:
                source = ops[source.inputs[0]]
            loss, node, function = node_names.TAKES_LOGITS[op.name]
            if source.name == node and source.sequence is not None:
                owner = calls.owner(source.sequence)
                layers = () if owner is None else (self._target.module_names[owner],)
                names = {"loss": loss, "function": function}
                self._events.put(
                    Event("double_softmax", self._step, layers, users_line(), {}, names)
                )

    def _find_unregistered(
        self, ops: Sequence[Op], nodes: Sequence[Any], calls: ModuleCalls
    ) -> None:
        """Parameters that the model's own code uses, and that nothing will train or save."""
        target = self._target
        groups = (group for one in target.optimizers for group in one.param_groups)
        held = {id(parameter) for group in groups for parameter in group["params"]}
        strays = {
            index: leaf
            for index, op in enumerate(ops)
            if op.sequence is None and op.parameter is None
            if isinstance(leaf := autograd.leaf_of(nodes[index]), nn.Parameter)
            if id(leaf) not in held
        }
        if not strays or target.parallelism is not None:
            return
        users: dict[int, list[Tensor]] = {}
        for op in ops:
            owner = None if op.sequence is None else calls.owner(op.sequence)
            if owner is not None and (used := [strays[n] for n in op.inputs if n in strays]):
                users.setdefault(owner, []).extend(used)
        found = {
            target.module_names[owner]: attribute
            for owner in sorted(users)
            for attribute in _attributes_holding(target.modules[owner], users[owner])
        }
        if found:
            names = {"attribute": next(iter(found.values()))}
            self._events.put(Event("unregistered", self._step, tuple(found), names=names))


def _attributes_holding(module: nn.Module, parameters: list[Tensor]) -> Iterator[str]:
    """Plain containers of the module's that hold any of them, themselves or in a module."""
    wanted = {*map(id, parameters)}
    for name, value in vars(module).items():
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, list | tuple | set | dict) else ():
            held = item.parameters() if isinstance(item, nn.Module) else [item]
            if not name.startswith("_") and not wanted.isdisjoint(map(id, held)):
                yield name
