"""Sees each operator that a pass runs, with the tensors that it is about to change."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradsift.attach.compat.tensors import tensors_in

_COLLECTIVES = ("c10d", "_c10d_functional", "_dtensor", "symm_mem")
# Batch normalization changes these, although its schema does not say so.
_RUNNING = ("running_mean", "running_var")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


class Operator(NamedTuple):
    """One call of an operator that has not run yet."""

    name: str
    collective: bool
    written: list[Tensor]
    generator: torch.Generator | None
    #: The size of its result, where that can be far larger than its arguments. Otherwise 0.
    growth: int


class _Schema(NamedTuple):
    """What an operator's calls have in common."""

    name: str
    collective: bool
    #: The places and names of the arguments that it changes.
    written: tuple[tuple[int, str], ...]
    pointwise: bool
    product: bool


@functools.cache
def _schema(function: Any) -> _Schema:
    namespace, _, name = function._schema.name.partition("::")
    written = tuple(
        (place, one.name)
        for place, one in enumerate(function._schema.arguments)
        if (one.alias_info is not None and one.alias_info.is_write) or one.name in _RUNNING
    )
    pointwise = torch.Tag.pointwise in function.tags
    collective = namespace.startswith(_COLLECTIVES)
    return _Schema(f"{namespace}.{name}", collective, written, pointwise, name in _PRODUCTS)


def _growth(schema: _Schema, args: Sequence[Any]) -> int:
    if not schema.pointwise and not schema.product:
        return 0
    tensors = [one for one in args if isinstance(one, Tensor) and not one.is_nested]
    if len(tensors) < 2:
        return 0
    if schema.product:
        left, right = tensors[-2:]
        return left.shape[:-1].numel() * right.shape[-1] * right.element_size()
    elements = 1
    for back in range(1, 1 + max(one.ndim for one in tensors)):
        elements *= max(one.shape[-back] for one in tensors if one.ndim >= back)
    return elements * tensors[0].element_size()


class OperatorMode(TorchDispatchMode):
    """Calls `before` with each operator, and `after` with it and its result."""

    def __init__(self, before: Callable[[Operator], None], after: Callable[[Any, Any], None]):
        super().__init__()
        self._before = before
        self._after = after

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, schema = kwargs or {}, _schema(function)
        given = [args[n] if n < len(args) else kwargs.get(name) for n, name in schema.written]
        written = [*tensors_in(given)] if given else []
        generators = (one for one in (*args, *kwargs.values()) if isinstance(one, torch.Generator))
        growth = _growth(schema, args)
        self._before(
            Operator(schema.name, schema.collective, written, next(generators, None), growth)
        )
        result = function(*args, **kwargs)
        self._after(args, result)
        return result


def version_kept(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """On leaving it, autograd forgets that the tensor has been changed since this call."""
    if tensor.is_inference():
        return contextlib.nullcontext()
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)
