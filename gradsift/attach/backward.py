"""Tells listeners of each backward pass, by wrapping `torch.autograd.backward`.

Module backward hooks would change gradients' bits and fail on in-place operations, and by the
optimizer's hooks the graph is gone. The wrapper passes its arguments on untouched.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsift.attach import internals

#: Called with a pass's roots before it starts. What it returns is called when the pass ends.
Listener = Callable[[list[Tensor]], Callable[[], None] | None]

_listeners: list[Listener] = []
_wrapped: list[tuple[Callable[..., None], Callable[..., None]]] = []


def listen(listener: Listener) -> None:
    _listeners.append(listener)
    if not _wrapped:
        original = torch.autograd.backward
        torch.autograd.backward = _wrap(original)
        _wrapped.append((torch.autograd.backward, original))


def stop_listening(listener: Listener) -> None:
    with contextlib.suppress(ValueError):
        _listeners.remove(listener)
    # If another library has wrapped ours since, ours stays under it and does nothing.
    if not _listeners and _wrapped and torch.autograd.backward is _wrapped[0][0]:
        torch.autograd.backward = _wrapped.pop()[1]


def _wrap(original: Callable[..., None]) -> Any:
    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        roots = list(internals.tensors_in(tensors))
        with contextlib.ExitStack() as endings:
            for listener in tuple(_listeners):
                if (ending := listener(roots)) is not None:
                    endings.callback(ending)
            original(tensors, *args, **kwargs)

    return torch.compiler.disable(backward)
