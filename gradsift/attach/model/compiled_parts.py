"""Which parts of a model are compiled, and how often Dynamo will still compile them again."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import nn

from gradsift.attach.compat.compiled import cache
from gradsift.attach.compat.compiled.calls import CompiledCall
from gradsift.attach.compat.modules import is_compiled
from gradsift.records import ancestors


class CompiledParts:
    """Collects the compiled modules and functions as they show. It never forgets one."""

    def __init__(self) -> None:
        self.scripted = False
        self._modules: dict[int, nn.Module] = {}
        # The code of the compiled functions that may hide the model's forward pass.
        self._functions: set[object] = set()
        self._files: set[str] = set()
        self._limits: set[int | None] = set()

    @property
    def count(self) -> int:
        return len(self._modules) + bool(self._functions)

    def add(self, module: nn.Module, original: nn.Module) -> None:
        """Note the original, if the module that stands for it is compiled."""
        if id(original) not in self._modules and is_compiled(module):
            self.scripted |= isinstance(module, torch.jit.ScriptModule)
            self._add(original, cache.callback_of(module))

    def add_call(self, call: CompiledCall, module: nn.Module) -> None:
        """A call of the module, or of one of its methods, that went through compiled code."""
        if id(module) not in self._modules:
            self._add(module, call.callback)

    def add_function(self, call: CompiledCall, modules: Sequence[nn.Module]) -> None:
        """A function in which the model's forward pass may be hidden."""
        self._functions.add(_code(call))
        self._limits.add(cache.own_limit(call.callback))
        functions = [call.function, *(module.forward for module in modules)]
        self._files.update(*map(cache.source_files, functions))

    def has(self, call: CompiledCall) -> bool:
        return _code(call) in self._functions

    def names(self, names: Sequence[str], modules: Sequence[nn.Module]) -> tuple[str, ...]:
        """The value of `Model.compiled`."""
        if self._functions:
            return ("",)
        found = {name for name, one in zip(names, modules, strict=True) if id(one) in self._modules}
        return tuple(name for name in names if found.intersection(ancestors(name)) == {name})

    def entries(self) -> int:
        """The most versions that Dynamo holds of any one of these parts."""
        return cache.most_entries(self._files)

    def room(self, growth: int | None = None) -> int:
        """How many more sets of frozen layers can be compiled, with one version to spare.

        `growth` is the number of versions that each set takes, if an earlier one has shown that.
        Until then, half of the versions are taken to be for evaluation, or for outdated shapes.
        """
        used = self.entries()
        free = min((own or cache.default_limit() for own in self._limits), default=0) - used - 1
        if growth is None:
            return free if free >= math.ceil(used / 2) else 0
        return max(0, free // max(1, growth))

    def compile_seconds(self) -> float:
        return cache.compile_seconds(self._files)

    def _add(self, module: nn.Module, callback: object) -> None:
        self._modules[id(module)] = module
        self._limits.add(cache.own_limit(callback))
        for inside in () if self.scripted else module.modules():
            self._files.update(cache.source_files(inside.forward))


def _code(call: CompiledCall) -> object:
    """Dynamo wraps some modules and callable objects in one function that they all share."""
    function = getattr(call.function, "__wrapped__", call.function)
    owner = getattr(function, "__self__", None)
    return getattr(function, "__code__", type(function)), type(owner)
