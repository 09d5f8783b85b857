"""Takes residual branches out of the backward pass, one step at a time."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch import nn

from gradsift.attach.compat.tensors import detached
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Target


class Dropper:
    """Detaches the output of each dropped branch's last layer. The values stay as they were."""

    def __init__(self, target: Target) -> None:
        self._modules = dict(zip(target.module_names, target.modules, strict=True))
        self._dropped: set[int] = set()
        self._listener = ModuleListener(leave=self._on_output)

    def arm(self, branches: Collection[str]) -> None:
        """Drop these until the next call, so that a checkpoint's recomputation agrees."""
        self._dropped = {id(self._modules[name]) for name in branches}
        self._listener.only = self._dropped
        if self._dropped:
            self._listener.start()
        else:
            self._listener.stop()

    def _on_output(self, module: nn.Module, output: Any) -> Any:
        return detached(output) if id(module) in self._dropped else None
