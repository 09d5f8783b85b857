"""Reads how the user's backward pass enters the recorded calls, and builds an eager copy of it.

The loss, and whatever else the loop computes between the calls, is not run again. One node stands
for each such stretch, and hands on the gradients that the real one did.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.attach.compat.compiled import isolation
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp
from gradsift.attach.graph.ops import Backward, nodes_behind
from gradsift.attach.model.target import Target
from gradsift.profiler.compiled.real_calls import Place, RealCall, shape_of, tensors_of
from gradsift.profiler.compiled.refusal import Refusal

_UNSEEN_OUTPUT = (
    "the loss uses a value that the compiled call does not return, such as one that the model "
    "keeps in an attribute or gives to a hook"
)


class StandIn(torch.autograd.Function):
    """Gives a value that is known, and sends known gradients to the tensors that it came from."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor | None], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients


@dataclass(eq=False)
class _Entry:
    """One edge by which a gradient enters a call."""

    place: Place
    gradient: Tensor | None = None


@dataclass
class _Stretch:
    """Where the gradient goes from the loss, or from a call's input, up to the next calls."""

    entries: list[_Entry]
    #: The model's parameters on the way, and None for each other tensor that wants a gradient.
    leaves: list[Tensor | None]


class RealPass:
    """One of the user's backward passes, read just before it starts."""

    def __init__(
        self, backward: Backward, recorded: Iterable[RealCall], target: Target, clock: Clock
    ) -> None:
        self._backward: Backward | None = backward
        self._target = target
        self._clock = clock
        self._handles: list[Any] = []
        self._loss = _Stretch([], [])
        self._stretches: dict[Place, _Stretch] = {}
        #: When the gradient reached the first call. Before that, the pass was in the loss.
        self.entered: Stamp | None = None
        self._nodes, leaves = {}, {}
        for node in nodes_behind(backward.roots):
            if not autograd.is_accumulator(node):
                self._nodes[autograd.sequence_number(node)] = node
            elif (number := target.parameter_number(autograd.leaf_of(node))) is not None:
                leaves[node] = number
        self.parameters = frozenset(leaves.values())
        weighted = [
            sequence
            for sequence, node in self._nodes.items()
            if any(below in leaves for below, _ in node.next_functions)
        ]
        #: The calls that it goes through.
        self.passed = [call for call in recorded if any(map(call.made, self._nodes))]
        #: Those that are run again. Compiled code that uses no parameter, like a loss, is not.
        self.calls = [call for call in self.passed if call.ours or any(map(call.made, weighted))]

    def watch(self) -> None:
        """Have the pass note each gradient that enters a call."""
        assert self._backward is not None
        if not self.calls:
            raise Refusal("a backward pass goes through no call of the model that could be seen")
        if self.calls[-1].stop is None:
            return  # The compiled code calls `backward()` itself, so all of it is run again.
        if any(call.outputs is None for call in self.calls):
            raise Refusal("a Python profiler is running")
        entries: dict[tuple[Any, int], _Entry] = {}
        for root, seed in zip(self._backward.roots, self._backward.seeds, strict=True):
            if root.grad_fn is not None and (entry := self._entry(root.grad_fn, root.output_nr)):
                entry.gradient = torch.ones_like(root) if seed is None else seed.detach()
                self._loss.entries.append(entry)
        self._follow([root.grad_fn for root in self._backward.roots], self._loss, entries)
        for place in {place for call in self.calls for place in call.inputs.values()}:
            node = self._nodes.get(place[0])
            if node is not None and self._entry(node, place[1]) is None:
                self._stretches[place] = _Stretch([], [])
                self._follow([node], self._stretches[place], entries)
        if not self._loss.entries or self._loss.entries[0].gradient is None:
            arrive = self._target.error_handler.wrap(self._arrive)
            for sequence in {entry.place[0] for entry in self._loss.entries}:
                self._handles.append(self._nodes[sequence].register_prehook(arrive))

    def release(self) -> None:
        """Let go of the real graph."""
        for handle in self._handles:
            handle.remove()
        self._handles, self._nodes, self._backward = [], {}, None

    def run_again(self) -> Backward:
        """Make the calls eagerly. Returns the backward pass that stands for the real one."""
        made: dict[Place, Tensor] = {}
        given: set[_Entry] = set()
        for call in self.calls:
            arguments: dict[int, Tensor] = {}
            argument = functools.partial(self._argument, call, made, given, arguments)
            args, kwargs = isolation.map_tensors(argument, call.arguments)
            try:
                with call.as_it_ran():
                    outputs = tensors_of(call.function(*args, **kwargs))
            except isolation.BackwardCall as stopped:
                if self.calls != [call] or call.stop is not None:
                    raise Refusal("the model's code calls backward() in the middle") from None
                return Backward.of(*stopped.given[0], **stopped.given[1])
            real = [(place, shape) for place, shape in call.outputs or () if place is not None]
            # Compiled code may give a gradient to an output that needs none, and the reverse.
            if len(outputs) == len(call.outputs or ()):
                real = call.outputs or []  # type: ignore[assignment]
            else:
                outputs = [one for one in outputs if one.grad_fn is not None]
            if call.outputs is None or [*map(shape_of, outputs)] != [shape for _, shape in real]:
                raise Refusal("the model gave other outputs when it was called a second time")
            made |= {place: one for (place, _), one in zip(real, outputs, strict=True) if place}
        loss = self._stand_in(torch.zeros(()), self._loss, made, given)
        return Backward([loss], [None], plain=True)

    def _argument(
        self,
        call: RealCall,
        made: dict[Place, Tensor],
        given: set[_Entry],
        done: dict[int, Tensor],
        copy: Tensor,
    ) -> Tensor:
        if id(copy) not in done:
            place = call.inputs.get(id(copy))
            if place in self._stretches:
                done[id(copy)] = self._stand_in(copy.detach(), self._stretches[place], made, given)
            elif place in made:
                done[id(copy)] = made[place]
            else:  # A leaf that requires a gradient could not be changed in place.
                done[id(copy)] = copy if place is None else copy.clone()
        return done[id(copy)]

    def _stand_in(
        self, value: Tensor, stretch: _Stretch, made: dict[Place, Tensor], given: set[_Entry]
    ) -> Tensor:
        sources = [made[entry.place] for entry in stretch.entries]
        gradients = [None if entry in given else entry.gradient for entry in stretch.entries]
        given.update(stretch.entries)
        for leaf in stretch.leaves:
            sources.append(torch.zeros((), requires_grad=True) if leaf is None else leaf)
            gradients.append(None)
        return StandIn.apply(value, gradients, *sources)

    def _entry(self, node: Any, output: int) -> _Entry | None:
        """None if the node is outside the calls."""
        sequence = autograd.sequence_number(node)
        call = next((call for call in self.calls if call.made(sequence)), None)
        if call is None:
            return None
        if all(place != (sequence, output) for place, _ in call.outputs or ()):
            raise Refusal(_UNSEEN_OUTPUT)
        return _Entry((sequence, output))

    def _follow(
        self, starts: Sequence[Any], stretch: _Stretch, entries: dict[tuple[Any, int], _Entry]
    ) -> None:
        def outside(node: Any) -> bool:
            return not any(call.made(autograd.sequence_number(node)) for call in self.calls)

        nodes = [node for node in dict.fromkeys(starts) if node is not None and outside(node)]
        seen, others = set(nodes), itertools.count()
        for node in nodes:
            for slot, (below, output) in enumerate(node.next_functions):
                if below is None or below in seen:
                    continue
                if autograd.is_accumulator(below):
                    seen.add(below)
                    leaf = autograd.leaf_of(below)
                    if self._target.parameter_number(leaf) is not None:
                        stretch.leaves.append(leaf)
                    elif next(others) == 0:
                        stretch.leaves.append(None)
                elif (entry := self._entry(below, output)) is None:
                    seen.add(below)
                    nodes.append(below)
                else:
                    if entries.setdefault((node, slot), entry) is entry:
                        keep = self._target.error_handler.wrap(_keep)
                        self._handles.append(
                            node.register_hook(functools.partial(keep, entry, slot))
                        )
                    stretch.entries.append(entries[node, slot])

    def _arrive(self, gradients: object) -> None:
        self.entered = self.entered or self._clock.stamp()


def _keep(entry: _Entry, slot: int, sent: Sequence[Tensor | None], received: object) -> None:
    if (gradient := sent[slot]) is not None:
        entry.gradient = gradient.detach()
