"""Private APIs of `nn.Module` and `torch.compile`, and the global module hooks."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo.callback import callback_handler
from torch._dynamo.eval_frame import OptimizedModule

# torch's own handles count up from zero.
_HOOK_KEY = -0x67726164


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped, if this is its wrapper."""
    return module._orig_mod if isinstance(module, OptimizedModule) else None


def is_compiled(module: nn.Module) -> bool:
    return (
        isinstance(module, OptimizedModule | torch.jit.ScriptModule)
        or getattr(module, "_compiled_call_impl", None) is not None
    )


def set_global_hooks(enter: Callable[..., None], leave: Callable[..., Any]) -> None:
    """Under a fixed key: compiled code that has seen the hooks is guarded on their keys."""
    nn.modules.module._global_forward_pre_hooks[_HOOK_KEY] = enter
    nn.modules.module._global_forward_hooks[_HOOK_KEY] = leave
    nn.modules.module._global_forward_hooks_always_called[_HOOK_KEY] = True


def clear_global_hooks() -> None:
    nn.modules.module._global_forward_pre_hooks.pop(_HOOK_KEY, None)
    nn.modules.module._global_forward_hooks.pop(_HOOK_KEY, None)
    nn.modules.module._global_forward_hooks_always_called.pop(_HOOK_KEY, None)


def around_compilation(before: Callable[..., None], after: Callable[..., None]) -> None:
    """Have these called around each compilation. `torch.compiler.reset` forgets them."""
    if before not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(before)
        callback_handler.register_end_callback(after)


def is_initialized(module: nn.Module) -> bool:
    """Whether `nn.Module.__init__` has run, without which it cannot list its parameters."""
    return "_modules" in vars(module)


def silence_compile_warning() -> None:
    """A compiled module warns of any global hook, which under -W error would end the run."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
