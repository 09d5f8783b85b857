"""The tables in which modules and tensors keep their hooks."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from gradsift.attach.compat.patches import REGISTER_HOOK

_backward_hooks = operator.attrgetter("_backward_hooks")
_backward_pre_hooks = operator.attrgetter("_backward_pre_hooks")


class ModuleHook:
    """A forward hook or pre-hook that goes on and off in every step, at a tenth of a handle's cost.

    It is for the length of one call of the model, so that no copy or saved file has it. One that is
    made during that call gets a hook that does nothing.
    """

    def __init__(self, function: Callable[..., None] | None = None, *, before: bool = False):
        self._function = function
        self._before = before
        self._tables: list[dict[int, Any]] = []
        # torch's own keys count up from zero.
        self._key = -id(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleHook, ()

    def __call__(self, module: nn.Module, args: Any, *output: Any) -> None:
        if self._function is not None and not torch.compiler.is_compiling():
            self._function(module, *output)

    def add(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            table = module._forward_pre_hooks if self._before else module._forward_hooks
            table[self._key] = self
            self._tables.append(table)

    def add_always_called(self, module: nn.Module) -> None:
        """It is called even if the module raises. As the last hook, it may then remove itself."""
        self.add([module])
        module._forward_hooks_always_called[self._key] = True
        self._tables.append(module._forward_hooks_always_called)

    def remove(self) -> None:
        while self._tables:
            self._tables.pop().pop(self._key, None)


def have_backward_hooks(modules: Sequence[nn.Module]) -> bool:
    return bool(
        torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or any(map(_backward_hooks, modules))
        or any(map(_backward_pre_hooks, modules))
    )


class TensorHooks:
    """Keeps track of the user's hooks on tensors, to spare them a gradient that is None."""

    def __init__(self) -> None:
        self._tables: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def start(self, parameters: Iterable[Tensor]) -> None:
        self._tables.update({id(t): t for t in map(_backward_hooks, parameters) if t is not None})
        REGISTER_HOOK.listen_to_results(self._on_register)

    def stop(self) -> None:
        REGISTER_HOOK.stop(self._on_register)

    def any_besides(self, parameters: Iterable[Tensor]) -> bool:
        """Whether any tensor but these has a hook."""
        theirs = {id(table) for table in map(_backward_hooks, parameters)}
        return any(table and key not in theirs for key, table in list(self._tables.items()))

    def skip_none(self) -> Callable[[], None] | None:
        """Until the result is called, they are not called for a tensor that gets no gradient."""
        if not self._tables:
            return None
        # FSDP2 gathers its weights in such a hook, and expects None.
        changed = [
            (table, key, hook)
            for table in list(self._tables.values())
            for key, hook in table.items()
            if not (getattr(hook, "__module__", None) or "").startswith("torch.distributed.")
        ]
        for table, key, hook in changed:
            table[key] = functools.partial(_unless_none, hook)

        def restore() -> None:
            for table, key, hook in changed:
                if key in table:
                    table[key] = hook

        return restore

    def _on_register(self, handle: RemovableHandle, *_: Any, **__: Any) -> None:
        table = handle.hooks_dict_ref()
        self._tables[id(table)] = table


def _unless_none(hook: Callable[[Tensor], Any], gradient: Tensor | None) -> Any:
    return None if gradient is None else hook(gradient)
