"""Lets a run see calls of a few torch functions, by wrapping them while it is attached.

The wrappers pass arguments and results on untouched.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradsift.attach.compat import engines
from gradsift.records import Engine

#: Gets a call's arguments before it starts. What it returns is called when the call ends.
Listener = Callable[..., Callable[[], None] | None]


class FunctionPatch:
    def __init__(self, owner: Any, name: str) -> None:
        self._owner = owner
        self._name = name
        self._listeners: list[Listener] = []
        self._wrapper: Any = None
        self._inherited = name not in vars(owner)

    def listen(self, listener: Listener) -> None:
        self._listeners.append(listener)
        if self._wrapper is None and hasattr(self._owner, self._name):
            self._wrapper = self._wrap(getattr(self._owner, self._name))
            setattr(self._owner, self._name, self._wrapper)

    def stop(self, listener: Listener) -> None:
        with contextlib.suppress(ValueError):
            self._listeners.remove(listener)
        # If another library has wrapped ours since, ours stays under it and does nothing.
        outermost = self._wrapper is not None and getattr(self._owner, self._name) is self._wrapper
        if outermost and not self._listeners:
            if self._inherited:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._wrapper.__wrapped__)
            self._wrapper = None

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def tell(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as endings:
                for listener in tuple(self._listeners):
                    if (ending := listener(*args, **kwargs)) is not None:
                        endings.callback(ending)
                return original(*args, **kwargs)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (original if torch.compiler.is_compiling() else tell)(*args, **kwargs)

        return wrapper


# Module backward hooks would change gradients' bits and fail on in-place operations, and by the
# optimizer's hooks the graph is gone.
BACKWARD = FunctionPatch(torch.autograd, "backward")
# A graph does not show the hooks on its tensors, nor which of them retain their gradient.
REGISTER_HOOK = FunctionPatch(Tensor, "register_hook")
RETAIN_GRAD = FunctionPatch(Tensor, "retain_grad")
# `clip_grad_norm_` looks the first up at each call, however it was itself imported.
CLIP_BY_NORM = (
    FunctionPatch(torch.nn.utils.clip_grad, "_clip_grads_with_norm_"),
    FunctionPatch(torch.nn.utils, "clip_grads_with_norm_"),
)
CLIP_BY_VALUE = FunctionPatch(torch.nn.utils, "clip_grad_value_")
# After it, the ranks can no longer send each other their last steps.
DESTROY_PROCESS_GROUP = FunctionPatch(torch.distributed, "destroy_process_group")
# `gradsift run` learns of a script's optimizers as they are made.
OPTIMIZER_INIT = FunctionPatch(Optimizer, "__init__")


@functools.cache
def collective_patches(engine: Engine) -> list[FunctionPatch]:
    """Made on demand, as FSDP2 is slow to import."""
    return [FunctionPatch(owner, name) for owner, name in engines.collective_calls(engine)]
