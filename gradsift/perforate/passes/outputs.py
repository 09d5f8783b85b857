"""Lets a mechanism see the outputs of chosen modules, with no hook left on between calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.hooks import ModuleHook
from gradsift.attach.compat.tensors import tensors_in


class ModuleOutputs:
    """A listener for `ForwardCalls`.

    `on_output` gets a module's name, autograd's sequence number when its call began, and the
    tensors that it returned. A node with a lower number made one of the module's inputs.
    """

    def __init__(self, on_output: Callable[[str, int, list[Tensor]], None]) -> None:
        self.names: dict[nn.Module, str] = {}
        self._tell = on_output
        self._started: dict[nn.Module, int] = {}
        self._before_call = ModuleHook(self._on_input, before=True)
        self._after_call = ModuleHook(self._on_output)

    def enter(self, module: nn.Module | None) -> None:
        self._before_call.add(self.names)
        self._after_call.add(self.names)
        if module is not None:
            self._on_input(module)

    def leave(self) -> None:
        self._before_call.remove()
        self._after_call.remove()
        self._started.clear()

    def _on_input(self, module: nn.Module) -> None:
        self._started[module] = autograd.next_sequence_number()

    def _on_output(self, module: nn.Module, output: Any) -> None:
        self._tell(self.names[module], self._started.get(module, 0), [*tensors_in(output)])
