"""Sees the tensors that go into each operator and come out of it, and the node that runs it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradsift.attach.compat.autograd import saved_names, sequence_number
from gradsift.attach.compat.backward.saved_tensors import READABLE, UnpackHooks

#: Gets an operator's name and arguments. What it returns gets the operator's result.
OnOperator = Callable[[str, list[Any]], Callable[[Any], None]]

# While it trains, a batch norm writes these, and its result does not depend on them.
_RUNNING = ("running_mean", "running_var")


class OperandMode(TorchDispatchMode):
    """Tells of each operator that computes something, which a view does not."""

    def __init__(self, tell: OnOperator) -> None:
        super().__init__()
        self._tell = tell

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function.is_view:
            return function(*args, **kwargs)
        given = dict(zip(_argument_names(function), args, strict=False)) | kwargs
        training = given.get("training", given.get("train", True))
        read = [value for name, value in given.items() if not (training and name in _RUNNING)]
        on_result = self._tell(function.overloadpacket.__name__, read)
        result = function(*args, **kwargs)
        on_result(result)
        return result


@functools.cache
def _argument_names(function: Any) -> list[str]:
    return [argument.name for argument in function._schema.arguments]


def running_node() -> tuple[str, int] | None:
    """Inside a backward pass: the name and the sequence number of the node that is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node.name(), sequence_number(node))


def saved_constants(node: Any) -> list[Tensor]:
    """What a node has saved that needs no gradient. Nothing, if a hook may hold its tensors."""
    try:
        if not READABLE or UnpackHooks().used_by(node):
            return []
        saved = [
            getattr(node, name.removeprefix("_raw"), None) for name in saved_names(node.__class__)
        ]
    except RuntimeError:  # One was freed, or changed in place.
        return []
    return [one for one in saved if isinstance(one, Tensor) and not one.requires_grad]


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def operation_of(name: str) -> str:
    """The operation that a node is named after. A custom function's node has no number."""
    if (found := re.fullmatch(r"(\w+)Backward(\d*)", name)) is None:
        return name
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", found[1]).lower() if found[2] else found[1]
