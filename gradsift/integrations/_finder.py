"""Finds the optimizer that a script trains with, and the model that owns its parameters."""

from __future__ import annotations

import gc
import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsift.attach.compat import autograd, engines
from gradsift.attach.compat.modules import is_initialized
from gradsift.attach.compat.patches import BACKWARD, OPTIMIZER_INIT
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Modules
from gradsift.errors import GradsiftError
from gradsift.integrations._by_hand import HandUpdates


class Finder:
    """Calls `found` as a new optimizer's first training pass begins, or `failed` if it is unclear.

    `names` are the script's variables that hold the model, if the user has said.
    """

    def __init__(
        self,
        names: Sequence[str],
        found: Callable[[Modules, list[Optimizer]], None],
        failed: Callable[[Exception], None],
    ) -> None:
        self._names = names
        self._found = found
        self._failed = failed
        self._pid = os.getpid()
        self._optimizers: list[weakref.ref[Optimizer]] = []
        # Modules that hold nothing of those optimizers.
        self._strangers: set[int] = set()
        self._first = True
        self._saw_call = False
        self._listener = ModuleListener(enter=self._on_call)
        OPTIMIZER_INIT.listen_to_results(self._on_creation)

    @property
    def looking(self) -> bool:
        """Whether there is an optimizer whose model has not been run yet."""
        return bool(self._alive())

    def look_for(self, optimizer: Optimizer) -> None:
        """Find this optimizer's model when it is next run."""
        self._optimizers = [*map(weakref.ref, dict.fromkeys([*self._alive(), optimizer]))]
        self._strangers.clear()
        self._listener.start()
        BACKWARD.stop(self._on_backward)
        if not self._saw_call:
            BACKWARD.listen(self._on_backward)

    def model_of(self, parameters: Sequence[Tensor]) -> Modules:
        """The model that these parameters are trained as, when no optimizer holds them."""
        return self._named() if self._names else _owner([set(map(id, parameters))], None)

    def stop(self) -> None:
        OPTIMIZER_INIT.stop(self._on_creation)
        self._stop_looking()

    def _stop_looking(self) -> None:
        BACKWARD.stop(self._on_backward)
        self._listener.stop()

    def _on_creation(self, _: None, optimizer: Optimizer, *__: Any, **___: Any) -> None:
        if not isinstance(optimizer, HandUpdates) and (self._first or trains_weights(optimizer)):
            self.look_for(optimizer)

    def _on_call(self, module: nn.Module) -> None:
        if autograd.in_training_pass() and id(module) not in self._strangers:
            if any(not held_by(one).isdisjoint(owned_by(module)) for one in self._alive()):
                self._saw_call = True
                self._decide(module)
            else:
                self._strangers.add(id(module))

    def _on_backward(self, *_: Any, **__: Any) -> None:
        """A model that is compiled in place shows no call."""
        if os.getpid() == self._pid and self._alive():
            self._decide(None)

    def _alive(self) -> list[Optimizer]:
        optimizers = (reference() for reference in self._optimizers)
        return [one for one in optimizers if one is not None and hasattr(one, "param_groups")]

    def _decide(self, called: nn.Module | None) -> None:
        self._stop_looking()
        first, self._first = self._first, False
        try:
            gc.collect()  # An optimizer that was replaced may linger in a cycle with its schedule.
            optimizers, self._optimizers = self._alive(), []
            engines.refuse_deepspeed(optimizers)
            model = self._named() if self._names else _owner([*map(held_by, optimizers)], called)
            owned = owned_by(model)
            ours = [one for one in optimizers if not held_by(one).isdisjoint(owned)]
            if ours or first:
                self._found(model, ours or optimizers)
        except Exception as error:
            self._failed(error)

    def _named(self) -> Modules:
        known = dict(reversed(list(_variables())))
        if missing := [name for name in self._names if name not in known]:
            raise GradsiftError(
                f"No variable named {missing[0]!r} holds a model when training starts. "
                f"For --model, choose from: {', '.join(known) or 'none'}."
            )
        named = {name: known[name] for name in self._names}
        return named if len(named) > 1 else known[self._names[0]]


def trains_weights(optimizer: Optimizer) -> bool:
    """False for one that optimizes only plain tensors, such as an adversarial input."""
    groups = optimizer.param_groups
    return any(isinstance(one, nn.Parameter) for group in groups for one in group["params"])


def held_by(optimizer: Optimizer) -> set[int]:
    """The ids of its parameters."""
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def owned_by(model: Modules) -> set[int]:
    """The ids of its parameters."""
    if not isinstance(model, nn.Module):
        return set[int]().union(*map(owned_by, model.values()))
    gathered_copies = engines.gathered_copies(model.modules())
    return {id(gathered_copies.get(id(parameter), parameter)) for parameter in model.parameters()}


def _variables() -> Iterator[tuple[str, nn.Module]]:
    """The modules that the running functions have names for, the innermost function's first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "gradsift"):
            for name, value in (frame.f_globals | dict(frame.f_locals)).items():
                if issubclass(type(value), nn.Module) and name != "self":
                    yield name, value
        frame = frame.f_back


def _owner(trained: Sequence[set[int]], called: nn.Module | None) -> Modules:
    """`trained` has the ids of each optimizer's parameters."""
    held = set[int]().union(*trained)
    if called is not None and held <= owned_by(called):
        return called
    # By type: isinstance would wake the lazy objects that some libraries keep.
    modules = [one for one in gc.get_objects() if issubclass(type(one), nn.Module)]
    owners = [one for one in modules if is_initialized(one) and not held.isdisjoint(owned_by(one))]
    inner = {id(child) for one in owners for child in one.children()}
    roots = [one for one in owners if id(one) not in inner]
    if not roots:
        raise GradsiftError("No torch.nn.Module owns the trained parameters. Put them in one.")
    if len(roots) == 1:
        return roots[0]
    names = {id(module): name for name, module in _variables()}
    named = {names.get(id(root), type(root).__name__): root for root in roots}
    apart = sum(len(owned_by(root)) for root in roots) == len(
        set[int]().union(*map(owned_by, roots))
    )
    # Parts that one optimizer trains together are one model.
    if apart and len(named) == len(roots) and held in trained:
        return dict(sorted(named.items()))
    raise GradsiftError(
        f"It is unclear which model is meant: {' or '.join(sorted(named))}. "
        "Name its variable with --model, which may be given more than once."
    )
