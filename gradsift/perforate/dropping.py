"""Takes residual branches out of the backward pass, one step at a time."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle

from gradsift.attach import internals
from gradsift.attach.target import Target


class Dropper:
    """Detaches the output of each dropped branch's last layer. The values stay as they were."""

    def __init__(self, target: Target) -> None:
        self._modules = dict(zip(target.module_names, target.modules, strict=True))
        self._dropped: set[int] = set()
        self._hook: RemovableHandle | None = None

    def arm(self, branches: Collection[str]) -> None:
        """Drop these until the next call, so that a checkpoint's recomputation agrees."""
        self._dropped = {id(self._modules[name]) for name in branches}
        if self._dropped and self._hook is None:
            self._hook = register_module_forward_hook(self._on_output)
        elif not self._dropped and self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _on_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling() or id(module) not in self._dropped:
            return None
        return internals.detached(output)
