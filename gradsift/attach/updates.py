"""Reports each real weight update of one optimizer, once."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from gradsift.attach import internals

_Call = tuple[tuple[Any, ...], dict[str, Any]]


def loss_scale(optimizer: Optimizer) -> float:
    """What the gradients are still multiplied by: a fused optimizer unscales them itself."""
    scale = getattr(optimizer, "grad_scale", None)
    return 1.0 if scale is None else float(scale)


def _overflowed(optimizer: Optimizer) -> bool:
    found = getattr(optimizer, "found_inf", None)
    return found is not None and bool(found)


class UpdateHooks:
    """Calls `before` when the gradients are final, and `after` with the update's seconds."""

    def __init__(
        self, optimizer: Optimizer, before: Callable[[], None], after: Callable[[float], None]
    ) -> None:
        self._before = before
        self._after = after
        self._pid = os.getpid()
        self._active = True
        self._depth = 0
        self._started: float | None = None
        self._pre = optimizer.register_step_pre_hook(torch.compiler.disable(self._on_pre))
        self._post = optimizer.register_step_post_hook(torch.compiler.disable(self._on_post))
        self._dispatching: object = None

    def remove(self) -> None:
        """Safe inside a hook too, where one that cannot go yet stays idle until the next call."""
        self._active = False
        for handle in (self._pre, self._post):
            # The optimizer loops over the hook dict itself, which only its last entry may leave.
            if handle is not self._dispatching or internals.runs_last(handle):
                handle.remove()

    def _on_pre(self, optimizer: Optimizer, args: Any, kwargs: Any) -> _Call | None:
        if not self._active or os.getpid() != self._pid:
            return None
        # A subclass that calls super().step() fires hooks twice; a step that raised never ended.
        self._depth = max(1, internals.step_depth(optimizer)) if self._depth else 1
        if self._depth > 1:
            return None
        self._started = None
        internals.run_last(self._post)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watch(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watch(optimizer, args[1]), *args[2:]), kwargs
        self._dispatching = self._pre
        try:
            self._begin(optimizer)
        finally:
            self._dispatching = None
        return None

    def _watch(self, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
        """With a closure, the gradients exist only after its first call."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            called = time.perf_counter()
            loss = closure(*args, **kwargs)
            if self._started is not None:
                self._started += time.perf_counter() - called
            elif self._active:
                self._begin(optimizer)
            return loss

        return watched

    def _begin(self, optimizer: Optimizer) -> None:
        if not _overflowed(optimizer):
            self._before()
            self._started = time.perf_counter()

    def _on_post(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depth = max(0, self._depth - 1)
        if self._active and not self._depth and self._started is not None:
            seconds, self._started = time.perf_counter() - self._started, None
            self._dispatching = self._post
            try:
                self._after(seconds)
            finally:
                self._dispatching = None
