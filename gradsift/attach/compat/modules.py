"""Private APIs of `nn.Module` and `torch.compile`, and the global module hooks."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._dynamo.callback import callback_handler
from torch._dynamo.eval_frame import OptimizedModule
from torch.nn.modules import module as torch_module

# torch's own handles count up from zero.
_HOOK_KEY = -0x67726164
# Older versions of torch do not warn of global hooks.
_has_any_global_hook = getattr(torch_module, "_has_any_global_hook", None)
#: The attributes through which a module is compiled in place.
CALL_OVERRIDES = ("_compiled_call_impl", "forward")


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped, if this is its wrapper."""
    return module._orig_mod if isinstance(module, OptimizedModule) else None


def is_compiled(module: nn.Module) -> bool:
    return (
        isinstance(module, OptimizedModule | torch.jit.ScriptModule)
        or getattr(module, "_compiled_call_impl", None) is not None
        # A layer without children is still seen whole, through the hooks around its `forward`.
        or (_is_compiled_function(vars(module).get("forward")) and bool(module._modules))
    )


def _is_compiled_function(function: object) -> bool:
    wrapped = hasattr(function, "_torchdynamo_orig_callable")
    return wrapped and not getattr(function, "_torchdynamo_disable", False)


def child_table(module: nn.Module) -> dict[str, Any] | None:
    """The dict in which a module keeps its children. A scripted module's cannot change."""
    return module._modules if isinstance(module._modules, dict) else None


def is_initialized(module: nn.Module) -> bool:
    """Whether `nn.Module.__init__` has run, without which it cannot list its parameters."""
    return "_modules" in vars(module)


def arguments_of_call() -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Inside a global forward pre-hook: the module's arguments. A hook gets no keyword ones."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not vars(torch_module):
        frame = frame.f_back
    assert frame is not None
    return frame.f_locals["args"], frame.f_locals["kwargs"]


class GlobalHooks:
    """One forward pre-hook and one forward hook for every module, which `torch.compile` never sees.

    Compiled in, the hooks would cost a recompilation when they come off, and torch 2.6 recompiles
    when they come on. So they are hidden while Dynamo compiles, and while compiled code runs. A
    compiled module also warns of any global hook, which under `-W error` would end the run. No
    warnings filter can be relied on against that, as the user's own filters and `catch_warnings`
    blocks override it, so torch's check is made to overlook these hooks instead.
    """

    def __init__(self, enter: Callable[..., None], leave: Callable[..., Any]) -> None:
        #: How many compilations have begun while the hooks were installed.
        self.compilations = 0
        self.installed = False
        self._compiling = False
        self._compiled_calls = 0
        self._hooks: list[tuple[dict[int, Any], Any]] = [
            (torch_module._global_forward_pre_hooks, enter),
            (torch_module._global_forward_hooks, leave),
            (torch_module._global_forward_hooks_always_called, True),
        ]

    def install(self) -> None:
        self.installed = True
        # `torch.compiler.reset` may have forgotten them.
        if self._on_compile not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(self._on_compile)
            callback_handler.register_end_callback(self._on_compiled)
        self._update()

    def remove(self) -> None:
        self.installed = self._compiling = False
        self._update()
        if self._on_compile in callback_handler.start_callbacks:
            callback_handler.remove_start_callback(self._on_compile)
            callback_handler.remove_end_callback(self._on_compiled)

    def begin_compiled_call(self) -> None:
        self._compiled_calls += 1
        self._update()

    def end_compiled_call(self) -> None:
        self._compiled_calls -= 1
        self._update()

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """For eager work in the middle of a compiled call."""
        calls = self._compiled_calls
        self._compiled_calls -= calls
        self._update()
        try:
            yield
        finally:
            self._compiled_calls += calls
            self._update()

    # In a compiled training step, Dynamo would compile these too, and deadlock on its own lock.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_compile(self, *_: object) -> None:
        self.compilations += 1
        self._compiling = True
        self._update()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_compiled(self, *_: object) -> None:
        self._compiling = False
        self._update()

    def _update(self) -> None:
        """Under a fixed key: compiled code that has seen the hooks is guarded on their keys."""
        shown = self.installed and not self._compiling and not self._compiled_calls
        for table, hook in self._hooks:
            if shown:
                table[_HOOK_KEY] = hook
            else:
                table.pop(_HOOK_KEY, None)
        if _has_any_global_hook is not None:
            check = _has_other_global_hook if shown else _has_any_global_hook
            torch_module._has_any_global_hook = check


def _has_other_global_hook() -> bool:
    tables = (
        torch_module._global_backward_pre_hooks,
        torch_module._global_backward_hooks,
        torch_module._global_forward_pre_hooks,
        torch_module._global_forward_hooks,
    )
    return any(key != _HOOK_KEY for table in tables for key in table)
