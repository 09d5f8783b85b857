"""What a policy has to know about activation checkpoints."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from gradsift.attach.compat.tensors import tensors_in

# Transformers and PEFT define the hook inside a function, so only its name identifies it.
_REQUIRING_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad")


def recompute_within(frame: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have a non-reentrant checkpoint, as `CHECKPOINT_FRAME` reports it, recompute in a context."""
    recompute = frame.recompute_fn

    def wrapped(*args: Any) -> Any:
        with context():
            return recompute(*args)

    frame.recompute_fn = wrapped


def checkpointed_module(node: Any) -> nn.Module | None:
    """The module that a reentrant checkpoint's node runs, if it plainly runs nothing else."""
    function = getattr(node, "run_function", None)
    bound: tuple[Any, ...] = ()
    while isinstance(function, functools.partial):
        if any(one.requires_grad for one in tensors_in((function.args, function.keywords))):
            return None
        bound = function.args + bound
        function = function.func
    module = getattr(function, "__self__", function)
    if bound and inspect.isfunction(function) and function.__name__ == "forward":
        module = bound[0]
    return module if isinstance(module, nn.Module) else None


def with_output_requiring_grad(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The embeddings whose output is made to require a gradient, for reentrant checkpoints."""
    return [
        module
        for module in modules
        for hook in module._forward_hooks.values()
        if getattr(hook, "__name__", "") in _REQUIRING_HOOKS
    ]
