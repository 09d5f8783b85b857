"""Intercepts the one undocumented torch call that an `nn.GRU` or an `nn.LSTM` makes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ARGUMENTS = 9


@dataclass(frozen=True)
class Recurrence:
    """One call of `torch.gru` or `torch.lstm`, with its arguments in their order."""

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
    #: It is one layer of a module that has more.
    from_stack: bool = False

    @property
    def is_lstm(self) -> bool:
        return self.function is torch.lstm

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def length(self) -> int:
        return self.x.shape[self.batch_first]

    def weights_of(self, direction: int) -> Sequence[Tensor]:
        """Of the first layer: the input's and the hidden state's weights, then any biases."""
        count = 4 if self.bias else 2
        return self.weights[direction * count :][:count]

    def tensors(self) -> list[Tensor]:
        return [self.x, *self.first, *self.weights]

    def on(self, tensors: Sequence[Tensor]) -> Recurrence:
        """The same call on other tensors, in the order of `tensors()`."""
        weights = 3 if self.is_lstm else 2
        return dataclasses.replace(
            self, x=tensors[0], first=tensors[1:weights], weights=tensors[weights:]
        )

    def one_layer(self) -> Recurrence:
        """A time-first call of a single layer, to be given its tensors by `on`."""
        blank = self.on([torch.empty(0)])
        return dataclasses.replace(
            blank, layers=1, dropout=0.0, batch_first=False, from_stack=self.layers > 1
        )

    def native(self) -> tuple[Tensor, ...]:
        first = self.first if self.function is torch.lstm else self.first[0]
        options = (self.bias, self.layers, self.dropout, self.training, self.bidirectional)
        return self.function(self.x, first, self.weights, *options, self.batch_first)


class RecurrenceMode(TorchFunctionMode):
    """While it is entered, hands each `torch.gru` or `torch.lstm` call to `call` instead."""

    def __init__(self, call: Callable[[Any, Sequence[Any]], Any]) -> None:
        self._call = call

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (func is torch.gru or func is torch.lstm) and len(args) == _ARGUMENTS:
            return self._call(func, args)
        return func(*args, **(kwargs or {}))


def is_packed(args: Sequence[Any]) -> bool:
    """A packed sequence's call has its batch sizes second, so its weights are where `bias` is."""
    return not isinstance(args[3], bool)
