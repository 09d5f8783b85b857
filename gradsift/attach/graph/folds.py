"""Lets a reader of the graph take a GRU's or an LSTM's call as one node.

Without a fused kernel, such a call makes about twenty nodes for each time step. Reading them all
would take longer than the training step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.saved_tensors import hooks_are_on
from gradsift.attach.compat.recurrent import Recurrence
from gradsift.attach.hooks.recurrent import RecurrenceWatch
from gradsift.attach.model.target import Target

_INPUTS = "gradsift.folded_inputs"
_FEWEST_NODES = 200


class CallFolder:
    """Notes on the nodes of a call's outputs which nodes its inputs have."""

    def __init__(self, target: Target) -> None:
        #: By layer, its first folded call, with tensors that have shapes but no data.
        self.calls: dict[str, Recurrence] = {}
        self._target = target
        self._next_number = target.error_handler.wrap(autograd.next_sequence_number)
        self._mark = target.error_handler.wrap(self._mark_outputs)
        self._watch = RecurrenceWatch(target, self._on_call, lambda layer, why: None)

    def fold(self, layers: Sequence[str]) -> None:
        """Fold the calls of these layers from now on, and those of no others."""
        if layers or self._target.folded:
            self._target.folded = bool(layers)
            self._watch.watch(layers)

    def _on_call(self, layer: str, call: Recurrence) -> tuple[Tensor, ...]:
        first = self._next_number()
        outputs = call.native()
        self._mark(layer, call, outputs, first)
        return outputs

    def _mark_outputs(
        self, layer: str, call: Recurrence, outputs: Sequence[Tensor], first: int | None
    ) -> None:
        if first is None or autograd.next_sequence_number() - first < _FEWEST_NODES:
            return
        # A fold would hide from a probe that reading a saved tensor calls a hook.
        if hooks_are_on() or not call.x.is_cpu:
            return
        tensors = call.tensors()
        inputs = [get_gradient_edge(one).node if one.requires_grad else None for one in tensors]
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.metadata[_INPUTS] = inputs  # type: ignore[index]
        if layer not in self.calls:
            self.calls[layer] = call.on(
                [one.new_empty(one.shape, device="meta") for one in tensors]
            )


def folded_inputs(node: Any) -> list[Any] | None:
    """If it is the node of a folded call's output: the node of each input, or None."""
    return node.metadata.get(_INPUTS)


def nodes_inside(node: Any) -> Iterator[Any]:
    """Those that the node of a folded call's output stands for."""
    pending, seen = [node], {None, node, *(folded_inputs(node) or ())}
    for one in pending:
        yield one
        for below, _ in one.next_functions:
            if below not in seen:
                seen.add(below)
                pending.append(below)
