"""Finds the nodes of linear layers in the graph, while the forward pass makes them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gradsift.attach.compat import autograd, node_names
from gradsift.attach.compat.backward.products import Linear, linear_of, shape_of
from gradsift.attach.graph.zero_rows import RECURRENT
from gradsift.attach.model.target import Target
from gradsift.perforate.mechanisms.rows.products import KeptRows
from gradsift.perforate.passes.outputs import ModuleOutputs
from gradsift.records import ancestors

_KEY = "gradsift_rows"
# A module's name, autograd's sequence number when its call began, and the nodes of its outputs.
_Call = tuple[str, int, list[Any]]


@dataclass(eq=False)
class LinearNode:
    """What is known of one hooked node. It does not hold the node, which holds it."""

    layer: str
    linear: Linear
    #: Whether its second matrix is a parameter, and not an activation.
    has_weight: bool
    #: How many of its rows, one after another, belong to one example.
    rows_in_example: int
    hook_id: int = 0
    #: In the current pass: the nodes from which its gradient comes, if that is known, and then
    #: the rows of that gradient that may be nonzero.
    sources: Collection[LinearNode] = ()
    kept: KeptRows | None = None


def record_of(node: Any) -> LinearNode | None:
    return node.metadata.get(_KEY) if linear_of(node) else None


class LinearNodes(ModuleOutputs):
    """Hooks them when the outermost call ends. Each belongs to the innermost module around it."""

    def __init__(self, target: Target, hook: Callable[[LinearNode], Callable[..., Any]]) -> None:
        super().__init__(self._note_call)
        self._target = target
        self._hook = hook
        self._wanted: frozenset[str] = frozenset()
        self._calls: list[_Call] = []

    def choose(self, wanted: frozenset[str], compiled: Collection[str]) -> None:
        """The modules inside those are followed too, to tell their nodes apart."""
        named = zip(self._target.module_names, self._target.modules, strict=True)
        above = ((name, module, {*ancestors(name)}) for name, module in named)
        self.names = {
            module: name
            for name, module, path in above
            if not path.isdisjoint(wanted) and path.isdisjoint(compiled)
        }
        recurrent = (name for module, name in self.names.items() if isinstance(module, RECURRENT))
        self._wanted = wanted.difference(recurrent)

    def leave(self) -> None:
        super().leave()
        calls, self._calls, inputs = self._calls, [], dict[Any, list[Any]]()
        # All at once: between two layers' arithmetic, the same Python takes five times as long.
        for call in calls:
            self._hook_nodes(call, inputs)

    def _note_call(self, name: str, first: int, tensors: list[Tensor]) -> None:
        if nodes := [node for tensor in tensors if (node := tensor.grad_fn) is not None]:
            self._calls.append((name, first, nodes))

    def _hook_nodes(self, call: _Call, inputs: dict[Any, list[Any]]) -> None:
        """For each node of the calls before this one, `inputs` has those that fed its call."""
        name, first, nodes = call
        visited, older = set(nodes), []
        for node in nodes:
            if autograd.sequence_number(node) < first:
                older.append(node)
                continue
            following = inputs.get(node)
            if following is None:
                following = [below for below, _ in node.next_functions if below is not None]
                if name in self._wanted and (linear := linear_of(node)):
                    self._add(node, name, linear, nodes[0])
                inputs[node] = older
            for below in following:
                if below not in visited:
                    visited.add(below)
                    nodes.append(below)

    def _add(self, node: Any, layer: str, linear: Linear, output: Any) -> None:
        # Examples are along the first dimension. In a batch of one, each row counts as an example.
        batch, *_ = shape_of(output) or (1,)
        each = linear.rows // batch if batch > 1 and linear.rows % batch == 0 else 1
        weight = node.next_functions[linear.weight_slot][0]
        record = node.metadata[_KEY] = LinearNode(layer, linear, _is_parameter(weight), each)
        record.hook_id = node.register_prehook(self._hook(record)).id


def _is_parameter(node: Any) -> bool:
    """Or a part of one, also if it was cast or transposed."""
    while node is not None and node_names.only_rearranges(node.name()):
        node = node.next_functions[0][0]
    return autograd.is_accumulator(node) and isinstance(autograd.leaf_of(node), nn.Parameter)
