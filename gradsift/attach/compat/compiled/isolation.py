"""Runs compiled code eagerly, cut off from the parts of torch that act outside the model."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils import _pytree

from gradsift.attach.compat.backward.engine import EngineCall
from gradsift.attach.compat.locks import PATCHING


class _State(threading.local):
    """What this thread is doing."""

    in_extra_pass = False


_state = _State()
# The stance is that of all threads, so two passes could put back each other's.
_ONE_AT_A_TIME = threading.Lock()
_UPDATE = Optimizer.profile_hook_step(lambda: None).__code__
_unwatched: set[CodeType] = set()
_F = TypeVar("_F", bound=Callable[..., Any])


class BackwardCall(BaseException):
    """The code called `backward()`, which has not run. No `except Exception` catches this."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.given = args, kwargs


def in_extra_pass() -> bool:
    return _state.in_extra_pass


def in_another_threads_pass() -> bool:
    return _ONE_AT_A_TIME.locked() and not _state.in_extra_pass


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Within it, nothing is compiled, logged or warned of, and `backward()` raises `BackwardCall`.

    DDP only calls its module, and autograd stays on this thread.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_ONE_AT_A_TIME)
        _state.in_extra_pass = True
        stack.callback(setattr, _state, "in_extra_pass", False)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(_replaced(logging.Logger, "handle", lambda *_: None))
        stack.enter_context(_replaced(DistributedDataParallel, "forward", _without_ddp))
        stack.enter_context(_replaced(torch.autograd, "backward", _stop))
        stack.enter_context(_replaced(torch.autograd, "_engine_run_backward", _only_grad))
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """For this thread alone. The replacement gets the original, and then the call's arguments."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        function = functools.partial(replacement, original) if in_extra_pass() else original
        return function(*args, **kwargs)

    with PATCHING:
        original = getattr(owner, name)
        setattr(owner, name, wrapper)
    try:
        yield
    finally:
        with PATCHING:
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)


def _without_ddp(_: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        args, kwargs = map_tensors(lambda one: one.to(wrapper.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


def _stop(_: Any, *args: Any, **kwargs: Any) -> None:
    raise BackwardCall(args, kwargs)


def _only_grad(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """For a `backward` that was imported by name. Any other pass leaves `.grad` alone."""
    if options.get("accumulate_grad"):
        call = EngineCall.of(original, *args, **options)
        raise BackwardCall((call.roots, call.seeds), {})
    return original(*args, **options)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of nested lists, tuples and dicts, with the function applied to each tensor."""
    return _pytree.tree_map_only(Tensor, function, value)


def global_module_hooks() -> list[Any]:
    return [table for name, table in vars(torch_module).items() if name.startswith("_global_")]


def leaves_of(value: Any) -> list[Any]:
    return _pytree.tree_leaves(value)


def is_compiler_object(value: object) -> bool:
    return str(type(value).__module__).startswith(
        ("torch._dynamo", "torch._inductor", "torch._ops")
    )


def is_update(code: CodeType) -> bool:
    """Whether it is the wrapper that every optimizer's `step` has."""
    return code is _UPDATE


def unwatched(function: _F) -> _F:
    """Marks work of our own inside an extra pass, of which nothing has to be checked or undone."""
    _unwatched.add(function.__code__)
    return function


def is_unwatched(code: CodeType) -> bool:
    return code in _unwatched
