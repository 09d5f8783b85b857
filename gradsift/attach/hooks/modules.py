"""Tells listeners of module calls, through one pair of global hooks that is on only while needed.

Hooks stored on the modules would break `torch.save(model)`, `deepcopy` and scripting. A listener
hears of every module in the process, and picks out its own by identity. It hears of no module
inside compiled code, but it can hear of the call of that code.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradsift.attach.compat.compiled.calls import (
    CompiledCall,
    CompiledCalls,
    without_traced_patches,
)
from gradsift.attach.compat.compiled.isolation import in_extra_pass
from gradsift.attach.compat.locks import PATCHING
from gradsift.attach.compat.modules import GlobalHooks, compiled_original
from gradsift.attach.compat.patches import EXPORT


@dataclass(eq=False)
class ModuleListener:
    """A pair of functions to call before and after every module call, from `start` to `stop`."""

    enter: Callable[[nn.Module], None] | None = None
    #: Also called when the module raised.
    leave: Callable[[nn.Module, Any], None] | None = None
    #: The ids of the modules that `leave` is for, if not all. The others then cost next to nothing.
    only: Collection[int] | None = None
    #: A forked DataLoader worker inherits the hooks.
    pid: int = field(default_factory=os.getpid)
    enter_compiled: Callable[[CompiledCall], None] | None = None
    #: One that was made in an extra pass hears only those, and the others hear none.
    extra: bool = field(default_factory=in_extra_pass)
    #: The thread that started it.
    thread: int = 0

    def start(self) -> None:
        global _listeners
        with PATCHING:
            if self not in _listeners:
                _listeners, self.thread = (*_listeners, self), threading.get_ident()
                _compiled_calls.install()
                if len(_listeners) == 1:
                    EXPORT.listen(_on_export)
                if self.enter or self.leave:
                    _global_hooks.install()

    def stop(self) -> None:
        global _listeners
        if self in _listeners or (_global_hooks.installed and not _listeners):
            with PATCHING:
                _listeners = tuple(one for one in _listeners if one is not self)
                if not any(one.enter or one.leave for one in _listeners):
                    _global_hooks.remove()
                if not _listeners:
                    _compiled_calls.remove()
                    EXPORT.stop(_on_export)


# A tuple, as one thread may be going through it while another starts or stops a listener.
_listeners: tuple[ModuleListener, ...] = ()


def _on_export(*_: Any, **__: Any) -> Callable[[], None]:
    """A strict export fails on global hooks, and its traced calls are not the model's own."""
    _global_hooks.begin_compiled_call()
    return _global_hooks.end_compiled_call


def compilations() -> int:
    """How many times `torch.compile` has set to work while a listener was on."""
    return _global_hooks.compilations


def modules_heard() -> contextlib.AbstractContextManager[None]:
    """Within it, module calls are heard although a compiled call is under way."""
    return _global_hooks.shown()


def _on_enter(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        for listener in _listeners:
            if listener.enter is not None:
                _tell_enter(module)
                return


def _on_leave(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        for listener in _listeners:
            if listener.leave is not None and (
                listener.only is None or id(module) in listener.only
            ):
                _tell_leave(module, output)
                return


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _tell_enter(module: nn.Module) -> None:
    told: list[ModuleListener] = []
    listeners = None
    # One may start another, as when a run attaches at a script's first forward pass.
    while listeners is not _listeners:
        for listener in (listeners := _listeners):
            if listener.enter is not None and listener not in told and listener in _listeners:
                told.append(listener)
                if _hears(listener, module):
                    listener.enter(module)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _tell_leave(module: nn.Module, output: Any) -> None:
    for listener in _listeners:
        if listener.leave is not None and _hears(listener, module):
            listener.leave(module, output)


def _hears(listener: ModuleListener, module: nn.Module) -> bool:
    if listener.pid != os.getpid() or listener.extra != in_extra_pass():
        return False
    return not listener.extra or compiled_original(module) is None


def _tell_compiled(call: CompiledCall) -> None:
    told: list[ModuleListener] = []
    while listener := next((one for one in _listeners if one not in told), None):
        told.append(listener)
        if listener.enter_compiled and listener.pid == os.getpid() and not call.exports:
            listener.enter_compiled(call)
    # Hooks and patches serve all threads, so another thread's compiled call must leave them on.
    if any(listener.thread == threading.get_ident() for listener in told):
        without_traced_patches(call)
        _global_hooks.begin_compiled_call()
        call.endings.append(_global_hooks.end_compiled_call)


_global_hooks = GlobalHooks(_on_enter, _on_leave)
_compiled_calls = CompiledCalls(_tell_compiled)
