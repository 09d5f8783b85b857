"""Reports each call of one optimizer's `step`, once."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from gradsift.attach.compat.optimizers import run_last, runs_last, step_depth
from gradsift.attach.hooks.errors import HookErrorHandler

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class UpdateHooks:
    """Reports the start and the end of each update by one optimizer.

    It calls `before` when the gradients are final and, if that returns true, `after` at the end.
    In between, it calls `around_closure` before and after each further call of a closure.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        error_handler: HookErrorHandler,
        before: Callable[[], bool | None],
        around_closure: Callable[[], None],
        after: Callable[[], None],
    ) -> None:
        self._before = before
        self._around_closure = around_closure
        self._after = after
        self._pid = os.getpid()
        self._active = True
        self._depth = 0
        self._updating = False
        self._dispatching: object = None
        self._error_handler = error_handler
        self._pre = optimizer.register_step_pre_hook(
            torch.compiler.disable(error_handler.wrap(self._on_pre))
        )
        self._post = optimizer.register_step_post_hook(
            torch.compiler.disable(error_handler.wrap(self._on_post))
        )

    def remove(self) -> None:
        """Safe inside a hook too, where one that cannot go yet stays idle until the next call."""
        self._active = False
        for handle in (self._pre, self._post):
            # The optimizer loops over the hook dict itself, which only its last entry may leave.
            if handle is not self._dispatching or runs_last(handle):
                handle.remove()

    def _on_pre(self, optimizer: Optimizer, args: Any, kwargs: Any) -> _Call | None:
        if not self._active or os.getpid() != self._pid:
            return None
        # A subclass that calls super().step() fires hooks twice; a step that raised never ended.
        self._depth = max(1, step_depth(optimizer)) if self._depth else 1
        if self._depth > 1:
            return None
        self._updating = False
        run_last(self._post)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watch(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watch(args[1]), *args[2:]), kwargs
        self._dispatching = self._pre
        try:
            self._updating = bool(self._before())
        finally:
            self._dispatching = None
        return None

    def _watch(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """With a closure, the gradients exist only after its first call."""

        def before() -> None:
            if self._updating:
                self._around_closure()

        def after() -> None:
            if self._updating:
                self._around_closure()
            elif self._active:
                self._updating = bool(self._before())

        entering, leaving = self._error_handler.wrap(before), self._error_handler.wrap(after)

        def watched(*args: Any, **kwargs: Any) -> Any:
            entering()
            loss = closure(*args, **kwargs)
            leaving()
            return loss

        return watched

    def _on_post(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if self._active and not self._depth and self._updating:
            self._updating = False
            self._dispatching = self._post
            try:
                self._after()
            finally:
                self._dispatching = None
