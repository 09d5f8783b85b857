"""Lets mechanisms change the model for the length of one forward call, and no longer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn

from gradsift.attach.compat.backward.engine import is_transformed
from gradsift.attach.compat.backward.hooks import ModuleHook
from gradsift.attach.compat.modules import compiled_original
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Target


class CallListener(Protocol):
    """Is told when an outermost call starts, and when it ends."""

    def enter(self, module: nn.Module) -> None: ...

    def leave(self) -> None: ...


class ForwardCalls:
    """Tells listeners of each outermost call of a part of the model that builds a graph.

    Global module hooks find the call. They are off while it runs, as every layer would pay for
    them. A call that is being traced or transformed is left alone.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._listeners: list[CallListener] = []
        self._entered: tuple[CallListener, ...] = ()
        self._ignoring = 0
        self._global_hooks = ModuleListener(enter=self._on_enter)
        self._end_hook = ModuleHook(self._on_leave)

    def listen(self, listener: CallListener, *, on: bool) -> None:
        if self._entered:  # Ctrl-C skips a module's closing hooks.
            self._on_leave()
        if on != (listener in self._listeners):
            (self._listeners.append if on else self._listeners.remove)(listener)
            self._switch_global_hooks()

    @contextlib.contextmanager
    def ignored(self) -> Iterator[None]:
        """Within it, no call counts as outermost."""
        self._ignoring += 1
        try:
            yield
        finally:
            self._ignoring -= 1

    def _on_enter(self, module: nn.Module) -> None:
        if not torch.is_grad_enabled() or self._ignoring or self._entered:
            return
        if not self._is_ours(module) or is_transformed():
            return
        self._entered = tuple(self._listeners)
        self._global_hooks.stop()
        for listener in self._entered:
            listener.enter(module)
        self._end_hook.add_always_called(module)

    def _on_leave(self, *_: Any) -> None:
        entered, self._entered = self._entered, ()
        self._end_hook.remove()
        self._switch_global_hooks()
        for listener in entered:
            listener.leave()

    def _is_ours(self, module: nn.Module) -> bool:
        if self._target.module_number(module) is not None:
            return True
        original = compiled_original(module)
        return original is not None and (
            self._target.notice_compiled(module) or self._target.is_wrapper(original)
        )

    def _switch_global_hooks(self) -> None:
        if self._listeners:
            self._global_hooks.start()
        else:
            self._global_hooks.stop()
