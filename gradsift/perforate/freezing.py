"""Freezes parameters for one step at a time."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor, nn

from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Target


class Freezer:
    """Clears `requires_grad` from a training forward pass to the end of its backward pass.

    Otherwise the flags are the user's own, so a copy or an EMA of the model is not misled, even
    after a step that a scaler threw away. Putting them back before the backward pass would corrupt
    a checkpoint's recomputation.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._wanted: Collection[int] = ()
        # What this step cleared last, and whether it still is.
        self._cleared: list[Tensor] = []
        self._engaged = False
        self._listener = ModuleListener(enter=self._on_forward)

    def arm(self, parameters: Collection[int]) -> None:
        """Restore the flags, and clear these ones at the next training forward pass."""
        self._wanted = parameters
        self.after_backward()
        self._cleared = []

    def before_backward(self) -> None:
        """A second graph of this step may have been built while the flags were cleared."""
        if self._cleared:
            self._clear()

    def after_backward(self) -> None:
        if self._engaged:
            for parameter in self._cleared:
                parameter.requires_grad_(True)
        self._engaged = False
        if self._wanted:
            self._listener.start()
        else:
            self._listener.stop()

    def _on_forward(self, module: nn.Module) -> None:
        if torch.is_grad_enabled() and self._target.module_number(module) is not None:
            self._clear()

    def _clear(self) -> None:
        if self._engaged:
            return
        self._listener.stop()
        wanted = (self._target.parameters[number] for number in self._wanted)
        self._cleared = [p for p in wanted if p.requires_grad and not nn.parameter.is_lazy(p)]
        self._engaged = True
        for parameter in self._cleared:
            parameter.requires_grad_(False)
