"""Stands in for the optimizer of a script that updates its weights itself."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradsift.attach.compat import autograd, shards
from gradsift.attach.graph.ops import nodes_behind
from gradsift.attach.hooks.modules import ModuleListener

NOTE = (
    "The script updates its weights without a torch.optim optimizer. All the time from a step's "
    "last backward pass to the next forward pass counts as the optimizer's, also that for data."
)
# An update is noticed by the first elements of a few parameters. Writing to `.data` leaves no
# other trace.
_SAMPLED_PARAMETERS, _SAMPLED_ELEMENTS = 8, 256


class HandUpdates(Optimizer):
    """An optimizer that changes nothing, and calls its step hooks around the script's own update.

    The update begins after as many backward passes as the last one needed. It has ended when a
    module is called and the weights are found changed.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__(parameters, {})
        self.updates = 0
        #: The backward passes since the last update.
        self.passes = 0
        #: Whether one of its own layers was the first module to be called since the last pass.
        self.in_use = True
        self._ids = set(map(id, parameters))
        self._pre_hooks: OrderedDict[int, Callable[..., Any]] = OrderedDict()
        self._post_hooks: OrderedDict[int, Callable[..., Any]] = OrderedDict()
        self._passes_per_update = 1
        self._begun = False
        self._samples: list[tuple[Tensor, Tensor]] = []
        self._listener = ModuleListener(enter=self._on_call)

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return _register(self._pre_hooks, hook)

    def register_step_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return _register(self._post_hooks, hook)

    def holds_any(self, parameters: Sequence[Tensor]) -> bool:
        return not self._ids.isdisjoint(map(id, parameters))

    def after_backward(self) -> None:
        self.passes += 1
        self.in_use = False
        reached = [one for one in self.param_groups[0]["params"] if one.grad is not None]
        spread = reached[:: -max(1, len(reached) // _SAMPLED_PARAMETERS)]
        self._samples = [(one, _sample(one).clone()) for one in spread]
        if self.passes >= self._passes_per_update:
            self._begin()
        self._listener.start()

    def look_for_update(self) -> None:
        self._listener.stop()
        if all(torch.equal(_sample(one), before.to(one.device)) for one, before in self._samples):
            return
        self._begin()
        self.updates += 1
        self._passes_per_update, self.passes = self.passes, 0
        self._begun, self._samples = False, []
        self._call(self._post_hooks)

    def _on_call(self, module: nn.Module) -> None:
        self.in_use = next(module.parameters(), None) is not None and self.holds_any(
            [next(module.parameters())]
        )
        self.look_for_update()

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._call(self._pre_hooks)

    def _call(self, hooks: OrderedDict[int, Callable[..., Any]]) -> None:
        with torch.no_grad():
            for hook in tuple(hooks.values()):
                hook(self, (self,), {})


def parameters_behind(roots: Sequence[Tensor]) -> list[Tensor]:
    """The parameters that a backward pass from these tensors would reach."""
    leaves = map(autograd.leaf_of, filter(autograd.is_accumulator, nodes_behind(roots)))
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]


def _register(hooks: OrderedDict[int, Any], hook: Callable[..., Any]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def _sample(parameter: Tensor) -> Tensor:
    """NaN would never equal itself."""
    return shards.local(parameter.detach()).flatten()[:_SAMPLED_ELEMENTS].nan_to_num()
