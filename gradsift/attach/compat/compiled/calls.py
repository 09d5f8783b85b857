"""Sees each call of compiled code from outside, where Dynamo traces nothing.

Whatever was compiled, and whenever, its call goes through one wrapper of Dynamo's. That asks
`_callback_from_stance` how to run it, and calls `_maybe_set_eval_frame` before and after.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import eval_frame

from gradsift.attach.compat import patches
from gradsift.attach.compat.compiled.isolation import in_another_threads_pass
from gradsift.attach.compat.locks import PATCHING

_callback_from_stance = eval_frame._callback_from_stance
_maybe_set_eval_frame = eval_frame._maybe_set_eval_frame
_WRAPPERS = [
    code
    for code in eval_frame._TorchDynamoContext.__call__.__code__.co_consts
    if inspect.iscode(code) and "_callback_from_stance" in code.co_names
    # If torch renames these, no call is seen, which is better than an error in the user's loop.
    if {"fn", "args", "kwargs"} <= {*code.co_varnames, *code.co_freevars, *code.co_cellvars}
]


@dataclass(eq=False)
class CompiledCall:
    """An outermost call of compiled code that is about to start."""

    #: What was compiled. Calling it runs it eagerly.
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Dynamo's compiler for it.
    callback: Any
    #: It only traces the function, for `torch.export`, and leaves it uncompiled.
    exports: bool = False
    #: A listener adds to these. They are called when it ends, also if it raised.
    endings: list[Callable[[], None]] = field(default_factory=list)
    #: And these after that, with its result. They are not called under a Python profiler.
    on_result: list[Callable[[Any], object]] = field(default_factory=list)

    @property
    def module(self) -> nn.Module | None:
        """The module that it is a call of, or one of whose methods it is."""
        function = self.function
        while inspect.isfunction(function) and hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        owner = function.__self__ if inspect.ismethod(function) else function
        return owner if isinstance(owner, nn.Module) else None


class _Open(threading.local):
    """This thread's outermost call of compiled code."""

    frame: FrameType | None = None
    call: CompiledCall | None = None


def never_compiled(function: Any) -> Any:
    """Dynamo runs the function's own frame as it is, but may still inline it into a caller's."""
    eval_frame.skip_code(function.__code__)
    return function


never_compiled(in_another_threads_pass)
# Compiled, a patch's wrapper would call the original alone, and `backward()` in a compiled training
# step would go unseen.
for _code in filter(inspect.iscode, patches.FunctionPatch._wrap.__code__.co_consts):
    eval_frame.skip_code(_code)


def without_traced_patches(call: CompiledCall) -> None:
    """For the length of the call, take off the patches of functions that Dynamo traces into.

    It would compile again each time that they came on or off.
    """
    traced = (*patches.CLIP_BY_NORM, patches.CLIP_BY_VALUE, *patches.scaler_patches())
    with PATCHING:
        wrappers = {patch: getattr(patch.owner, patch.name) for patch in traced if patch.installed}
        for patch, wrapper in wrappers.items():
            setattr(patch.owner, patch.name, wrapper.__wrapped__)

    def put_back() -> None:
        with PATCHING:
            for patch, wrapper in wrappers.items():
                untouched = getattr(patch.owner, patch.name) is wrapper.__wrapped__
                if untouched and patch in patches._in_use:
                    setattr(patch.owner, patch.name, wrapper)

    call.endings.append(put_back)


class CompiledCalls:
    """Calls `tell` as each outermost call of compiled code starts, from `install` to `remove`."""

    def __init__(self, tell: Callable[[CompiledCall], None]) -> None:
        self._tell = tell
        self._open = _Open()
        self._unfinished = 0

    def install(self) -> None:
        eval_frame._callback_from_stance = self._on_entry

    def remove(self) -> None:
        """A call that has started is still followed to its end."""
        eval_frame._callback_from_stance = _callback_from_stance

    @never_compiled
    def _on_entry(self, callback: Any) -> Any:
        frame = sys._getframe(1)
        # An extra pass sets a stance for all threads, but means only its own.
        chosen = callback if in_another_threads_pass() else _callback_from_stance(callback)
        # None stands for `torch.compiler.disable`, or for a stance that runs everything eagerly.
        if chosen is not None and self._open.frame is None and frame.f_code in _WRAPPERS:
            prior = set_eval_frame(None)
            try:
                self._begin(frame, callback)
            finally:
                set_eval_frame(prior)
        return chosen

    def _begin(self, frame: FrameType, callback: Any) -> None:
        given = frame.f_locals
        call = CompiledCall(given["fn"], given["args"], given["kwargs"], callback)
        call.exports = given["self"].export
        self._tell(call)
        if call.endings or call.on_result:
            self._open.frame, self._open.call = frame, call
            with PATCHING:
                self._unfinished += 1
                # The wrapper has already looked it up for the call that comes before.
                eval_frame._maybe_set_eval_frame = self._on_exit

    @never_compiled
    def _on_exit(self, callback: Any) -> Any:
        if sys._getframe(1) is self._open.frame:
            set_eval_frame(None)
            self._end()
        return _maybe_set_eval_frame(callback)

    def _end(self) -> None:
        frame, call = self._open.frame, self._open.call
        assert call is not None
        self._open.frame = self._open.call = None
        with PATCHING:
            self._unfinished -= 1
            if not self._unfinished:
                eval_frame._maybe_set_eval_frame = _maybe_set_eval_frame
        for ending in call.endings:
            ending()

        # Older wrappers keep the result in no variable, so only their return shows it.
        def on_event(current: FrameType, event: str, result: Any) -> None:
            if event == "return" and current is frame:
                sys.setprofile(None)
                for tell in call.on_result:
                    tell(result)

        if call.on_result and sys.getprofile() is None:
            sys.setprofile(never_compiled(on_event))
