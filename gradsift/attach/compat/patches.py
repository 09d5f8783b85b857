"""Lets a run see calls of a few torch functions, by wrapping them while it is attached.

The wrappers pass arguments and results on untouched, unless an applied run intercepts the call.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.checkpoint import _CheckpointFrame

from gradsift.attach.compat import engines, locks
from gradsift.records import Engine

#: Gets a call's arguments before it starts. What it returns is called when the call ends.
Listener = Callable[..., Callable[[], None] | None]
#: Gets a call's result, and then its arguments.
ResultListener = Callable[..., None]
#: Gets the function and then a call's arguments, and makes the call in its own way.
Interceptor = Callable[..., Any]

_in_use: dict[FunctionPatch, None] = {}


class _Running(threading.local):
    """Which of a patch's wrappers this thread entered last and is still in, or 0 for none."""

    number = 0


class FunctionPatch:
    """Tells listeners of each call of a function, by wrapping it for as long as there are any.

    Another library may patch the same function. Nothing shows whether its replacement calls ours,
    so we wrap that one too, and only the newest of our wrappers in a call tells the listeners.
    """

    def __init__(self, owner: Any, name: str) -> None:
        self.owner = owner
        self.name = name
        self._listeners: list[Listener] = []
        self._result_listeners: list[ResultListener] = []
        self._interceptors: list[Interceptor] = []
        # Each wrapper that is still held somewhere, and whether it hides an inherited method.
        self._wrappers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        self._running = _Running()

    @property
    def installed(self) -> bool:
        """Whether a call of the function goes straight to one of our wrappers."""
        current = getattr(self.owner, self.name, None)
        return isinstance(current, FunctionType) and current in self._wrappers

    def listen(self, listener: Listener) -> None:
        with locks.PATCHING:
            self._listeners.append(listener)
            self._install()

    def listen_to_results(self, listener: ResultListener) -> None:
        with locks.PATCHING:
            self._result_listeners.append(listener)
            self._install()

    def intercept(self, interceptor: Interceptor) -> None:
        with locks.PATCHING:
            self._interceptors = [*self._interceptors, interceptor]
            self._install()

    def stop(self, listener: Listener | ResultListener | Interceptor) -> None:
        with locks.PATCHING:
            self._interceptors = [one for one in self._interceptors if one != listener]
            self._listeners = [one for one in self._listeners if one != listener]
            self._result_listeners = [one for one in self._result_listeners if one != listener]
            if not self._listeners and not self._result_listeners and not self._interceptors:
                self._uninstall()

    def _uninstall_if_unused(self) -> None:
        with locks.PATCHING:
            if self not in _in_use:
                self._uninstall()

    def _install(self) -> None:
        _in_use[self] = None
        if not self.installed and hasattr(self.owner, self.name):
            wrapper = self._wrap(getattr(self.owner, self.name), next(self._numbers))
            self._wrappers[wrapper] = self.name not in vars(self.owner)
            setattr(self.owner, self.name, wrapper)

    def _uninstall(self) -> None:
        """A wrapper that another library has wrapped has to stay, and only passes calls on."""
        _in_use.pop(self, None)
        while self.installed:
            wrapper = getattr(self.owner, self.name)
            if self._wrappers[wrapper]:
                delattr(self.owner, self.name)
                return
            setattr(self.owner, self.name, wrapper.__wrapped__)

    def _wrap(self, original: Callable[..., Any], number: int) -> Callable[..., Any]:
        running = self._running

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def tell(*args: Any, **kwargs: Any) -> Any:
            if self not in _in_use:  # Another library has put this wrapper back, or kept it.
                self._uninstall_if_unused()
            # A newer wrapper has told of this call. A nested call starts at the newest again.
            outer, running.number = running.number, number
            silent = outer > number
            endings = []
            try:
                try:
                    for listener in () if silent else tuple(self._listeners):
                        if (ending := listener(*args, **kwargs)) is not None:
                            endings.append(ending)
                    function = original
                    for interceptor in () if silent else self._interceptors:
                        function = functools.partial(interceptor, function)
                    result = function(*args, **kwargs)
                finally:
                    if endings:
                        _end(endings)
                for on_result in () if silent else tuple(self._result_listeners):
                    on_result(result, *args, **kwargs)
                return result
            finally:
                running.number = outer

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (original if torch.compiler.is_compiling() else tell)(*args, **kwargs)

        return wrapper


def _end(endings: list[Callable[[], None]]) -> None:
    """Call each, the latest first, even if one raises. An `ExitStack` takes far longer."""
    try:
        endings.pop()()
    finally:
        if endings:
            _end(endings)


def reinstall() -> None:
    """Put back each patch that is listened to, if another library has replaced it."""
    with locks.PATCHING:
        for patch in tuple(_in_use):
            patch._install()


# Module backward hooks would change gradients' bits and fail on in-place operations, and by the
# optimizer's hooks the graph is gone.
BACKWARD = FunctionPatch(torch.autograd, "backward")
# Both `backward` and `grad` call it, however they were themselves imported.
ENGINE = FunctionPatch(torch.autograd, "_engine_run_backward")
# A reentrant checkpoint asks it whether the pass has `inputs`, and raises an error if so.
CHECKPOINT_VALID = FunctionPatch(torch.autograd, "_is_checkpoint_valid")
# A non-reentrant checkpoint must recompute under the flags that its forward pass had.
CHECKPOINT_FRAME = FunctionPatch(_CheckpointFrame, "__init__")
# Before torch 2.8, a graph does not show which of its saved tensors are held by hooks.
SAVED_TENSOR_HOOKS = FunctionPatch(torch.autograd.graph.saved_tensors_hooks, "__enter__")
# A scaler raises an error for an optimizer that has no gradient at all.
UNSCALE = FunctionPatch(GradScaler, "_unscale_grads_")
# A graph does not show the hooks on its tensors, nor which of them retain their gradient.
REGISTER_HOOK = FunctionPatch(Tensor, "register_hook")
RETAIN_GRAD = FunctionPatch(Tensor, "retain_grad")
# `clip_grad_norm_` looks the first up at each call, however it was itself imported.
CLIP_BY_NORM = (
    FunctionPatch(torch.nn.utils.clip_grad, "_clip_grads_with_norm_"),
    FunctionPatch(torch.nn.utils, "clip_grads_with_norm_"),
)
CLIP_BY_VALUE = FunctionPatch(torch.nn.utils, "clip_grad_value_")
# It traces the model with Dynamo, but tells none of Dynamo's callbacks.
EXPORT = FunctionPatch(torch.export, "export")
# After it, the ranks can no longer send each other their last steps.
DESTROY_PROCESS_GROUP = FunctionPatch(torch.distributed, "destroy_process_group")
# `gradsift run` learns of a script's optimizers as they are made.
OPTIMIZER_INIT = FunctionPatch(Optimizer, "__init__")


# One patch for each method, which overlapping runs share.
_method_patch = functools.cache(FunctionPatch)


def trainer_patch(owner: type, name: str) -> FunctionPatch:
    """For a method of Lightning, Transformers or Accelerate, which this module must not import."""
    return _method_patch(owner, name)


def collective_patches(engine: Engine) -> list[FunctionPatch]:
    """Made on demand, as FSDP2 is slow to import."""
    return [_method_patch(owner, name) for owner, name in engines.collective_calls(engine)]


def scaler_patches(kind: Any = GradScaler) -> list[FunctionPatch]:
    """`GradScaler.scale`, and the same method of each subclass that has its own, as FSDP's has."""
    own = [_method_patch(kind, "scale")] if "scale" in vars(kind) else []
    return own + [patch for child in kind.__subclasses__() for patch in scaler_patches(child)]
