"""Finds the optimizer that a script trains with, and the model that owns its parameters."""

from __future__ import annotations

import gc
import inspect
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradsift.attach.compat import autograd, engines
from gradsift.attach.compat.modules import is_initialized
from gradsift.attach.compat.patches import BACKWARD, OPTIMIZER_INIT
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Modules
from gradsift.errors import GradsiftError


class Finder:
    """Calls `found` as the first training pass begins, or `failed` if it cannot tell what is meant.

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
        # Modules that hold nothing of the optimizers made so far.
        self._strangers: set[int] = set()
        self._listener = ModuleListener(enter=self._on_call)
        OPTIMIZER_INIT.listen(self._on_creation)

    def stop(self) -> None:
        OPTIMIZER_INIT.stop(self._on_creation)
        BACKWARD.stop(self._on_backward)
        self._listener.stop()

    def _on_creation(self, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        self._optimizers.append(weakref.ref(optimizer))
        self._strangers.clear()
        if len(self._optimizers) == 1:
            self._listener.start()
            BACKWARD.listen(self._on_backward)

    def _on_call(self, module: nn.Module) -> None:
        if autograd.in_training_pass() and id(module) not in self._strangers:
            if any(not _held(one).isdisjoint(_owned(module)) for one in self._alive()):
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
        self.stop()
        try:
            gc.collect()  # An optimizer that was replaced may linger in a cycle with its schedule.
            optimizers = self._alive()
            model = self._named() if self._names else _owner(optimizers, called)
            roots = [model] if isinstance(model, nn.Module) else model.values()
            owned = set[int]().union(*map(_owned, roots))
            ours = [one for one in optimizers if not _held(one).isdisjoint(owned)]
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


def _held(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _owned(module: nn.Module) -> set[int]:
    gathered_copies = engines.gathered_copies(module.modules())
    return {id(gathered_copies.get(id(parameter), parameter)) for parameter in module.parameters()}


def _variables() -> Iterator[tuple[str, nn.Module]]:
    """The modules that the running functions have names for, the innermost function's first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "gradsift"):
            for name, value in (frame.f_globals | dict(frame.f_locals)).items():
                if issubclass(type(value), nn.Module) and name != "self":
                    yield name, value
        frame = frame.f_back


def _owner(optimizers: Sequence[Optimizer], called: nn.Module | None) -> Modules:
    held = set[int]().union(*map(_held, optimizers))
    if called is not None and held <= _owned(called):
        return called
    # By type: isinstance would wake the lazy objects that some libraries keep.
    modules = [one for one in gc.get_objects() if issubclass(type(one), nn.Module)]
    owners = [one for one in modules if is_initialized(one) and not held.isdisjoint(_owned(one))]
    inner = {id(child) for one in owners for child in one.children()}
    roots = [one for one in owners if id(one) not in inner]
    if not roots:
        raise GradsiftError("No torch.nn.Module owns the optimizer's parameters. Put them in one.")
    if len(roots) == 1:
        return roots[0]
    names = {id(module): name for name, module in _variables()}
    named = {names.get(id(root), type(root).__name__): root for root in roots}
    apart = sum(len(_owned(root)) for root in roots) == len(set[int]().union(*map(_owned, roots)))
    # Parts that one optimizer trains together are one model.
    if apart and len(named) == len(roots) and any(held <= _held(one) for one in optimizers):
        return dict(sorted(named.items()))
    raise GradsiftError(
        f"It is unclear which model is meant: {' or '.join(sorted(named))}. "
        "Name its variable with --model, which may be given more than once."
    )
