"""Lets mechanisms change the model for the length of one forward call, and no longer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn

from gradsift.attach.compat.backward.engine import is_transformed
from gradsift.attach.compat.backward.hooks import ModuleHook
from gradsift.attach.compat.compiled.calls import CompiledCall
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Target


class CallListener(Protocol):
    """Is told when an outermost call starts, and when it ends."""

    def enter(self, module: nn.Module | None) -> None:
        """None stands for a compiled function, which may call any part of the model."""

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
        self._global_hooks = ModuleListener(self._on_enter, enter_compiled=self._on_compiled)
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
        if self._is_outermost() and self._is_ours(module):
            self._enter(module)
            self._end_hook.add_always_called(module)

    def _on_compiled(self, call: CompiledCall) -> None:
        if self._is_outermost() and self._target.runs_model(call):
            self._enter(self._target.own_module(call.module))
            call.endings.append(self._on_leave)

    def _is_outermost(self) -> bool:
        inner = self._ignoring or self._entered
        return torch.is_grad_enabled() and not inner and not is_transformed()

    def _enter(self, module: nn.Module | None) -> None:
        self._entered = tuple(self._listeners)
        self._global_hooks.stop()
        for listener in self._entered:
            listener.enter(module)

    def _on_leave(self, *_: Any) -> None:
        entered, self._entered = self._entered, ()
        self._end_hook.remove()
        self._switch_global_hooks()
        for listener in entered:
            listener.leave()

    def _is_ours(self, module: nn.Module) -> bool:
        target = self._target
        return target.module_number(module) is not None or target.notice_compiled(module)

    def _switch_global_hooks(self) -> None:
        if self._listeners:
            self._global_hooks.start()
        else:
            self._global_hooks.stop()
