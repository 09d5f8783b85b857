"""Records the model's module calls during one step.

The hooks are global and filter by identity. Hooks stored on the modules would break
`torch.save(model)`, `deepcopy` and scripting.
"""

from __future__ import annotations

import bisect
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from gradsift.attach import internals
from gradsift.attach.target import Target


@dataclass
class Call:
    module: int
    #: Autograd's sequence number when the call began.
    first: int
    #: For each output, its node's sequence number, then its base's if it is a view.
    #: Numbers, because holding a node would keep its activations alive.
    outputs: tuple[tuple[int, ...], ...] = ()


class ModuleCalls:
    """An error in a hook is kept in `error`, and never reaches the user's forward pass."""

    def __init__(self, target: Target, clock: Callable[[], float]) -> None:
        self.calls: list[Call] = []
        #: Each module's own seconds, without those of the modules it calls.
        self.forward_s: dict[int, float] = {}
        #: The same for forward passes that a checkpoint runs again during the backward pass.
        self.recompute_s: dict[int, float] = {}
        self.recompute_total_s = 0.0
        self.overhead_s = 0.0
        self.first_call_at: float | None = None
        self.error: Exception | None = None
        self._target = target
        self._clock = clock
        self._pid = os.getpid()
        self._thread: int | None = None
        self._stack: list[Call] = []
        self._since = 0.0
        self._boundaries: list[int] = []
        self._owners: list[int | None] = []
        self._handles = [
            register_module_forward_pre_hook(self._on_enter),
            register_module_forward_hook(self._on_leave, always_call=True),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def owner(self, sequence: int) -> int | None:
        """The innermost module that was running when an autograd node was made."""
        position = bisect.bisect_right(self._boundaries, sequence)
        return self._owners[position - 1] if position else None

    def _on_enter(self, module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling():
            self._safely(self._enter, module, None)

    def _on_leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._safely(self._leave, module, output)

    def _safely(self, action: Callable[[int, Any], None], module: nn.Module, output: Any) -> None:
        if os.getpid() != self._pid or self._thread not in (None, threading.get_ident()):
            return
        try:
            if (number := self._target.module_number(module)) is not None:
                action(number, output)
            elif self._target.module_number(internals.compiled_original(module)) is not None:
                # Left on, the hooks would be compiled in, and taking them off would recompile.
                self._target.compiled = True
                self.remove()
        except Exception as error:
            self.error = error
            self.remove()

    def _enter(self, module: int, _: None) -> None:
        if not self._stack and not torch.is_grad_enabled():
            return  # An evaluation pass.
        now = self._book()
        if self._thread is None:
            self._thread, self.first_call_at = threading.get_ident(), now
        call = Call(module, internals.next_sequence_number())
        self._stack.append(call)
        self.calls.append(call)
        self._hand_over(now)

    def _leave(self, module: int, output: Any) -> None:
        if not self._stack or self._stack[-1].module != module:
            return
        now = self._book()
        self._stack.pop().outputs = tuple(
            tuple(
                internals.sequence_number(part.grad_fn)
                for part in (tensor, internals.view_base(tensor))
                if part is not None and part.grad_fn is not None
            )
            for tensor in internals.tensors_in(output)
            if tensor.requires_grad
        )
        self._hand_over(now)

    def _book(self) -> float:
        now = self._clock()
        if self._stack:
            module, seconds = self._stack[-1].module, now - self._since
            book = self.forward_s
            if internals.in_backward():
                book = self.recompute_s
                self.recompute_total_s += seconds
            book[module] = book.get(module, 0.0) + seconds
        return now

    def _hand_over(self, began: float) -> None:
        self._boundaries.append(internals.next_sequence_number())
        self._owners.append(self._stack[-1].module if self._stack else None)
        self._since = self._clock()
        self.overhead_s += self._since - began
