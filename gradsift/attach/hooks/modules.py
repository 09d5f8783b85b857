"""Tells listeners of module calls, through one pair of global hooks that is on only while needed.

Hooks stored on the modules would break `torch.save(model)`, `deepcopy` and scripting. A listener
hears of every module in the process, and picks out its own by identity.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradsift.attach.compat.locks import PATCHING
from gradsift.attach.compat.modules import GlobalHooks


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

    def start(self) -> None:
        global _listeners
        with PATCHING:
            if self not in _listeners:
                _listeners = (*_listeners, self)
                _global_hooks.install()

    def stop(self) -> None:
        global _listeners
        if self in _listeners or (_global_hooks.installed and not _listeners):
            with PATCHING:
                _listeners = tuple(one for one in _listeners if one is not self)
                if not _listeners:
                    _global_hooks.remove()


# A tuple, as one thread may be going through it while another starts or stops a listener.
_listeners: tuple[ModuleListener, ...] = ()


def compilations() -> int:
    """How many times `torch.compile` has set to work while a listener was on."""
    return _global_hooks.compilations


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
    # One may start another, as when a run attaches at a script's first forward pass.
    while listener := next((one for one in _listeners if one not in told), None):
        told.append(listener)
        if listener.enter is not None and listener.pid == os.getpid():
            listener.enter(module)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _tell_leave(module: nn.Module, output: Any) -> None:
    for listener in _listeners:
        if listener.leave is not None and listener.pid == os.getpid():
            listener.leave(module, output)


_global_hooks = GlobalHooks(_on_enter, _on_leave)
