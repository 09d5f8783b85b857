"""Freezes parameters for one step at a time."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor, nn

from gradsift.attach.modules import ModuleListener
from gradsift.attach.target import Target


class Freezer:
    """Clears `requires_grad` from a step's first forward pass until its update.

    Between steps the flags are the user's own, so a copy or an EMA of the model is not misled.
    Putting them back before the backward pass would corrupt a checkpoint's recomputation.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._wanted: Collection[int] = ()
        self._cleared: list[Tensor] = []
        self._listener = ModuleListener(enter=self._on_forward)

    def arm(self, parameters: Collection[int]) -> None:
        """Restore the flags, and clear these ones at the next training forward pass."""
        self._listener.stop()
        for parameter in self._cleared:
            parameter.requires_grad_(True)
        self._cleared, self._wanted = [], parameters
        if parameters:
            self._listener.start()

    def _on_forward(self, module: nn.Module) -> None:
        if torch.is_grad_enabled() and self._target.module_number(module) is not None:
            self._listener.stop()
            for number in self._wanted:
                parameter = self._target.parameters[number]
                if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                    self._cleared.append(parameter)
                    parameter.requires_grad_(False)
