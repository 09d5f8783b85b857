"""Sees, and can stand in for, the one torch call that an `nn.GRU` or an `nn.LSTM` makes.

The module itself is never touched, so a copy or a saved file of it is plain, and its subclasses
and parametrizations work as they are.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradsift.attach.compat.recurrent import Recurrence, RecurrenceMode, is_packed
from gradsift.attach.compat.tensors import has_no_data, is_plain, tensors_in
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Target


class RecurrenceWatch:
    """Hands each call that needs a gradient to `handle`, with the layer's name.

    A call of a kind that Highway-BP does not cover runs unchanged, and `declined` is told why.
    """

    def __init__(
        self,
        target: Target,
        handle: Callable[[str, Recurrence], tuple[Tensor, ...]],
        declined: Callable[[str, str], None],
    ) -> None:
        self._target = target
        self._handle = handle
        self._declined = declined
        self._names: dict[int, str] = {}
        # By thread, as torch keeps its modes.
        self._modes: dict[int, RecurrenceMode] = {}
        self._removers = target.error_handler.removers
        self._read = target.error_handler.wrap(self._as_recurrence)
        self._listener = ModuleListener(
            target.error_handler.wrap(self._enter), target.error_handler.wrap(self._leave)
        )

    def watch(self, layers: Collection[str]) -> None:
        self._leave()
        modules, names = self._target.modules, self._target.module_names
        self._names = {id(modules[names.index(name)]): name for name in layers}
        self._listener.only = self._names
        if layers:
            self._removers.add(self.remove)
            self._listener.start()
        else:
            self._listener.stop()
            self._removers.discard(self.remove)

    def remove(self) -> None:
        self.watch(())

    def _enter(self, module: nn.Module) -> None:
        if id(module) in self._names:
            self._leave()  # Ctrl-C skips a module's closing hooks.
            name = self._names[id(module)]
            mode = RecurrenceMode(lambda function, args: self._call(name, module, function, args))
            self._modes[threading.get_ident()] = mode.__enter__()

    def _leave(self, module: nn.Module | None = None, output: Any = None) -> None:
        ours = module is None or id(module) in self._names
        if ours and (mode := self._modes.pop(threading.get_ident(), None)) is not None:
            mode.__exit__(None, None, None)

    def _call(self, name: str, module: nn.Module, function: Any, args: Sequence[Any]) -> Any:
        call = self._read(name, module, function, args)
        return function(*args) if call is None else self._handle(name, call)

    def _as_recurrence(
        self, name: str, module: nn.Module, function: Any, args: Sequence[Any]
    ) -> Recurrence | None:
        tensors = list(tensors_in(args))
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return None
        if any(map(has_no_data, tensors)):
            return None
        if is_packed(args):
            why = "its input is a packed sequence"
        elif getattr(module, "proj_size", 0):
            why = "it has a projection (proj_size)"
        elif not all(map(is_plain, tensors)) or not args[0].numel():
            why = "its tensors are complex, empty or of a subclass, or under torch.func"
        else:
            first = tuple(tensors_in(args[1]))
            return Recurrence(function, args[0], first, *args[2:])
        self._declined(name, why)
        return None
