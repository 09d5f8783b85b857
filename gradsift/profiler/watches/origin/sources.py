"""Follows non-finite values through the operators of a repeated pass, to where each was made."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.operands import running_node
from gradsift.attach.compat.compiled.isolation import unwatched
from gradsift.attach.compat.tensors import has_no_data, has_storage, tensors_in
from gradsift.attach.graph.calls import ModuleCalls
from gradsift.profiler.watches.events import users_line

NAN, PLUS, MINUS = "NaN", "inf", "-inf"
_FILLING = ("fill", "full", "scalar_tensor", "pad")


def nonfinite_value(tensor: Tensor) -> str | None:
    """The worst value in it. None also for one that cannot be read."""
    if tensor.is_sparse:
        tensor = tensor.detach().coalesce().values()
    if not has_storage(tensor) or has_no_data(tensor) or not tensor.numel():
        return None
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point():
        return None
    least, most = map(float, (tensor if tensor.element_size() > 1 else tensor.float()).aminmax())
    if math.isnan(least) or math.isnan(most):
        return NAN
    return PLUS if most == math.inf else MINUS if least == -math.inf else None


def address_of(tensor: Tensor) -> int:
    """Views share it. A sparse tensor has no one storage, so its id stands in."""
    return tensor.untyped_storage().data_ptr() if has_storage(tensor) else id(tensor)


@dataclass(frozen=True)
class Source:
    """An operator that made a non-finite value, or first read one that was there before."""

    #: "forward" or "backward" if it made the value. Otherwise "input", "weights" or "held".
    arose: str
    operation: str
    value: str
    dtype: str
    module: int | None
    line: str | None
    order: int
    #: Of the tensor that was there before.
    address: int = 0
    #: An infinity that the code asked for, or memory that it has yet to fill.
    intended: bool = False
    #: It made a NaN of such an infinity.
    from_mask: bool = False


class Sources:
    """Knows for each non-finite tensor which source it stems from.

    Many come to nothing, as a mask does in a softmax. Only one that reaches a result counts.
    """

    def __init__(self, given: Mapping[int, str], modules: ModuleCalls) -> None:
        self._modules = modules
        # By address: "input" or "weights".
        self._given = given
        self._found: dict[int, Source] = {}
        self._order = itertools.count()
        # For each node, the line that made it. Inside library code, only the loop's is the user's.
        self._lines: dict[int, str | None] = {}
        self._loops_line = users_line()

    def first_of(self, tensors: Iterable[Tensor]) -> Source | None:
        """The likeliest source of what is non-finite in them."""
        source = _likeliest(self._stemming(tensors, ""))
        # No operator has touched it, so nothing is known of it.
        return None if source and source.arose == "held" and not source.operation else source

    @unwatched
    def on_operator(self, name: str, arguments: list[Any]) -> Callable[[Any], None]:
        if running_node() is None:
            self._lines.setdefault(autograd.next_sequence_number() - 1, self._line())
        # One such as `zeros_like` reads only the shape.
        shaped = name.endswith("like") or name.startswith("new_")
        read = self._stemming(() if shaped else tensors_in(arguments), name)
        asked = any(isinstance(one, float) and math.isinf(one) for one in arguments)
        given = {address_of(one) for one in tensors_in(arguments)}
        return functools.partial(self._on_result, name, read, given, asked)

    @unwatched
    def _on_result(
        self, name: str, read: list[tuple[str, Source]], given: set[int], asked: bool, result: Any
    ) -> None:
        for tensor in tensors_in(result):
            address = address_of(tensor)
            if (value := nonfinite_value(tensor)) is None:
                if address not in given:  # A write in place may have been to a part of it.
                    self._found.pop(address, None)
                continue
            source, values = _likeliest(read), {one for one, _ in read}
            if source is None:
                fills = value == MINUS or any(word in name for word in _FILLING)
                intended = (asked and fills and value != NAN) or "empty" in name
                source = dataclasses.replace(self._here(name, value, tensor), intended=intended)
            elif source.intended and NAN not in values and value != MINUS:
                if source.arose == "input" and "softmax" not in name and "attention" not in name:
                    source = dataclasses.replace(source, intended=False)
                elif value == NAN:
                    source = dataclasses.replace(self._here(name, value, tensor), from_mask=True)
            self._found[address] = source

    def _stemming(self, tensors: Iterable[Tensor], name: str) -> list[tuple[str, Source]]:
        found = []
        for tensor in tensors:
            if (value := nonfinite_value(tensor)) is None:
                continue
            if (address := address_of(tensor)) not in self._found:
                arose = self._given.get(address, "held")
                self._found[address] = dataclasses.replace(
                    self._here(name, value, tensor),
                    arose=arose,
                    address=address,
                    intended=value == MINUS and arose != "weights",
                )
            found.append((value, self._found[address]))
        return found

    def _here(self, name: str, value: str, tensor: Tensor) -> Source:
        arose, sequence, line = "forward", autograd.next_sequence_number(), self._line()
        if (node := running_node()) is not None:
            arose, (name, sequence) = "backward", node
            line = line or self._lines.get(sequence)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Source(
            arose, name, value, dtype, self._modules.owner(sequence), line, next(self._order)
        )

    def _line(self) -> str | None:
        line = users_line()
        return None if line == self._loops_line else line


def _likeliest(found: list[tuple[str, Source]]) -> Source | None:
    """A tensor with only -inf may be a mask, and the real pass may have spoilt a held one."""

    def rank(pair: tuple[str, Source]) -> tuple[bool, bool, bool, int]:
        value, source = pair
        return source.intended, value == MINUS, source.arose == "held", source.order

    return min(found, key=rank)[1] if found else None
