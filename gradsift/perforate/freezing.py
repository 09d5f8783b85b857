"""Freezes parameters for one step at a time."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from gradsift.attach.target import Target


class Freezer:
    """Clears `requires_grad` from a step's first forward pass until its update.

    Between steps the flags are the user's own, so a copy or an EMA of the model is not misled.
    Putting them back before the backward pass would corrupt a checkpoint's recomputation.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._pid = os.getpid()
        self._wanted: Collection[int] = ()
        self._cleared: list[Tensor] = []
        self._hook: RemovableHandle | None = None

    def arm(self, parameters: Collection[int]) -> None:
        """Restore the flags, and clear these ones at the next training forward pass."""
        self._unhook()
        for parameter in self._cleared:
            parameter.requires_grad_(True)
        self._cleared, self._wanted = [], parameters
        if parameters:
            self._hook = register_module_forward_pre_hook(self._on_forward)

    def _on_forward(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if self._target.module_number(module) is not None and os.getpid() == self._pid:
            self._unhook()
            for number in self._wanted:
                parameter = self._target.parameters[number]
                if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                    self._cleared.append(parameter)
                    parameter.requires_grad_(False)

    def _unhook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
