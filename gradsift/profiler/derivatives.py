"""Notices whether the loop takes any derivative other than that of its training pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.engine import EngineCall
from gradsift.attach.compat.patches import ENGINE
from gradsift.attach.hooks.errors import HookErrorHandler


class DerivativeWatch:
    """Sees `autograd.grad`, `torch.func.grad`, and `backward` with `inputs` or `create_graph`.

    The advisor lets a policy clear `requires_grad` only if there was none.
    """

    def __init__(self, error_handler: HookErrorHandler, is_own_work: Callable[[], bool]) -> None:
        self.seen = False
        self._is_own_work = is_own_work
        self._listener = error_handler.wrap(self._on_pass)
        ENGINE.listen(self._listener)

    def remove(self) -> None:
        ENGINE.stop(self._listener)

    def _on_pass(self, *args: Any, **options: Any) -> None:
        if not (EngineCall.of(print, *args, **options).plain or self._is_own_work()):
            # Inside a pass it is a custom function's way of giving that pass's gradient.
            self.seen = self.seen or not autograd.in_backward()
