"""Repeats one call of the model with every operator checked, and leaves no trace of that."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.operands import OperandMode
from gradsift.attach.compat.compiled import isolation
from gradsift.attach.graph.calls import ModuleCalls
from gradsift.attach.graph.ops import Backward
from gradsift.attach.model.target import Target
from gradsift.profiler.compiled import extra_pass
from gradsift.profiler.compiled.python_guard import PythonGuard
from gradsift.profiler.compiled.real_pass import RealPass
from gradsift.profiler.compiled.refusal import Refusal
from gradsift.profiler.compiled.tensor_state import TensorState
from gradsift.profiler.watches.origin.calls import KeptCall, outputs_of
from gradsift.profiler.watches.origin.sources import Source, Sources, address_of, nonfinite_value


class Replayed(NamedTuple):
    """What a repeated call showed."""

    #: That of its outputs, or with `backward` of its gradients. None if all were finite.
    source: Source | None
    #: The parameters whose gradients were not finite.
    parameters: set[int]


class _OneCall(RealPass):
    """All that `ExtraPasses` asks of a pass in order to guard it."""

    def __init__(self, kept: KeptCall, parameters: frozenset[int]) -> None:
        self.calls, self.parameters = [kept.call], parameters


class Replay(extra_pass.ExtraPasses):
    """With `backward`, the call's backward pass is repeated too.

    The real gradient of its outputs is gone by then, and keeping it would cost every step memory.
    That of their mean stands in for it: an infinite derivative spoils any gradient.
    """

    def __init__(self, target: Target, kept: KeptCall, *, backward: bool) -> None:
        super().__init__(target)
        self._kept = kept
        self._backward = backward
        self._replayed = Replayed(None, set())

    def result(self, devices: set[torch.device]) -> Replayed:
        """Raises `Refusal` if the call cannot be repeated safely."""
        if why := extra_pass.why_impossible(self._target) or extra_pass.why_not_now():
            raise Refusal(why)
        if not self._kept.intact:
            raise Refusal("its input has since been changed in place")
        numbered = enumerate(self._target.parameters)
        trained = frozenset(n for n, one in numbered if one.requires_grad and self._backward)
        self.run(_OneCall(self._kept, trained), devices, lambda: lambda roots: None)
        return self._replayed

    def _both_passes(
        self, real: RealPass, guard: PythonGuard, tensors: TensorState, on_backward: object
    ) -> None:
        target, call = self._target, self._kept.call
        given = {address_of(one): "input" for one, _ in self._kept.tensors}
        given |= {address_of(one): "weights" for one in target.parameters}
        # The model may change a list or a dict that it is given.
        args, kwargs = isolation.map_tensors(lambda tensor: tensor, call.arguments)
        first, modules = autograd.next_sequence_number(), ModuleCalls(target)
        sources = Sources(given, modules)

        @contextlib.contextmanager
        def watched() -> Iterator[None]:
            with OperandMode(sources.on_operator), tensors.watching(), guard.watching():
                yield

        try:
            with call.as_it_ran(), watched():
                result = call.function(*args, **kwargs)
            shown, spoilt = outputs_of(result), {}
            if self._backward:
                spoilt = _nonfinite_gradients(shown, first, watched())
                shown = [*spoilt.values()]
        except isolation.BackwardCall:
            raise Refusal("the model's code calls backward() itself") from None
        finally:
            modules.remove()
        if (source := sources.first_of(shown)) is not None:
            numbers = {n for leaf in spoilt if (n := target.parameter_number(leaf)) is not None}
            self._replayed = Replayed(source, numbers)


def _nonfinite_gradients(
    outputs: list[Tensor], first: int, watched: contextlib.AbstractContextManager[None]
) -> dict[Tensor, Tensor]:
    """By leaf. It leaves `.grad` alone."""
    roots = [one for one in outputs if one.grad_fn is not None]
    if not roots:
        return {}
    seeds = [torch.full_like(one, 1 / max(1, one.numel())) for one in roots]
    leaves = extra_pass._leaves(Backward(roots, [*seeds], plain=True), first)
    with autograd.hooks_muted(leaves), watched:
        found = torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
    pairs = zip(leaves, found, strict=True)
    return {leaf: one for leaf, one in pairs if one is not None and nonfinite_value(one)}
