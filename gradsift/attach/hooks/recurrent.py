"""Sees, and can stand in for, the one torch call that an `nn.GRU` or an `nn.LSTM` makes.

The module itself is never touched, so a copy or a saved file of it is plain, and its subclasses
and parametrizations work as they are.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradsift.attach.compat import internals
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Target

_ARGUMENTS = 9


@dataclass(frozen=True)
class Recurrence:
    """The arguments of `torch.gru` or `torch.lstm`."""

    function: Callable[..., tuple[Tensor, ...]]
    x: Tensor
    #: The first hidden state, and an LSTM's first cell state.
    first: Sequence[Tensor]
    weights: Sequence[Tensor]
    bias: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def length(self) -> int:
        return self.x.shape[self.batch_first]

    def tensors(self) -> list[Tensor]:
        return [self.x, *self.first, *self.weights]

    def on(self, tensors: Sequence[Tensor]) -> Recurrence:
        """The same call on other tensors, in the order of `tensors()`."""
        weights = 3 if self.function is torch.lstm else 2
        return dataclasses.replace(
            self, x=tensors[0], first=tensors[1:weights], weights=tensors[weights:]
        )

    def one_layer(self) -> Recurrence:
        """A time-first call of a single layer, to be given its tensors by `on`."""
        blank = self.on([torch.empty(0)])
        return dataclasses.replace(blank, layers=1, dropout=0.0, batch_first=False)

    def stock(self) -> tuple[Tensor, ...]:
        first = self.first if self.function is torch.lstm else self.first[0]
        options = (self.bias, self.layers, self.dropout, self.training, self.bidirectional)
        return self.function(self.x, first, self.weights, *options, self.batch_first)


class RecurrenceWatch:
    """Hands each call that needs a gradient to `handle`, with the layer's name.

    A call of a kind that Highway-BP does not cover runs as stock, and `declined` is told why.
    """

    def __init__(
        self,
        target: Target,
        handle: Callable[[str, Recurrence], tuple[Tensor, ...]],
        declined: Callable[[str, str], None],
    ) -> None:
        self._modules = dict(zip(target.module_names, target.modules, strict=True))
        self._handle = handle
        self._declined = declined
        self._names: dict[int, str] = {}
        # By thread, as torch keeps its modes.
        self._modes: dict[int, _Mode] = {}
        self._removers = target.error_handler.removers
        self._read = target.error_handler(self._as_recurrence)
        self._listener = ModuleListener(
            target.error_handler(self._enter), target.error_handler(self._leave)
        )

    def arm(self, layers: Collection[str]) -> None:
        self._leave()
        self._names = {id(self._modules[name]): name for name in layers}
        self._listener.only = self._names
        if layers:
            self._removers.add(self.remove)
            self._listener.start()
        else:
            self._listener.stop()
            self._removers.discard(self.remove)

    def remove(self) -> None:
        self.arm(())

    def _enter(self, module: nn.Module) -> None:
        if id(module) in self._names:
            self._leave()  # Ctrl-C skips a module's closing hooks.
            name = self._names[id(module)]
            mode = _Mode(lambda function, args: self._call(name, module, function, args))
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
        tensors = list(internals.tensors_in(args))
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return None
        if not isinstance(args[3], bool):
            why = "its input is a packed sequence"
        elif getattr(module, "proj_size", 0):
            why = "it has a projection (proj_size)"
        elif not all(map(internals.is_plain, tensors)) or not args[0].numel():
            why = "its tensors are complex, empty or of a subclass, or under torch.func"
        else:
            first = tuple(internals.tensors_in(args[1]))
            return Recurrence(function, args[0], first, *args[2:])
        self._declined(name, why)
        return None


class _Mode(TorchFunctionMode):
    def __init__(self, call: Callable[[Any, Sequence[Any]], Any]) -> None:
        self._call = call

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (func is torch.gru or func is torch.lstm) and len(args) == _ARGUMENTS:
            return self._call(func, args)
        return func(*args, **(kwargs or {}))
