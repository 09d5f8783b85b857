"""Private APIs of optimizers and gradient scalers."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

_STEP_WRAPPER = inspect.unwrap(Optimizer.profile_hook_step)(lambda: None).__code__


def takes_step_hooks(optimizer: object) -> bool:
    return isinstance(optimizer, Optimizer) and "_optimizer_step_pre_hooks" in vars(optimizer)


def step_depth(optimizer: Optimizer) -> int:
    """How many calls of this optimizer's `step` are under way on this thread."""
    depth = 0
    frame = inspect.currentframe()
    while frame is not None:
        depth += frame.f_code is _STEP_WRAPPER and frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return depth


def runs_last(handle: RemovableHandle) -> bool:
    hooks = handle.hooks_dict_ref()
    return not hooks or next(reversed(hooks)) == handle.id


def run_last(handle: RemovableHandle) -> None:
    hooks = handle.hooks_dict_ref()
    if hooks is not None and handle.id in hooks:
        hooks.move_to_end(handle.id)


def loss_scale(root: Tensor) -> Tensor | None:
    """The constant that a loss was last multiplied by, as a gradient scaler's is."""
    node: Any = root.grad_fn
    if node is None or node.name() != "MulBackward0" or node.next_functions[1][0] is not None:
        return None
    return node._saved_other


def overflow_flag(optimizer: Optimizer) -> Tensor | None:
    """What a scaler hands a fused optimizer for one `step`. Nonzero: no weight will change."""
    return getattr(optimizer, "found_inf", None)


def gradient_scale(optimizer: Optimizer) -> Tensor | float:
    """What its gradients are still multiplied by: a fused optimizer unscales them itself."""
    scale = getattr(optimizer, "grad_scale", None)
    return scale if isinstance(scale, Tensor) else 1.0
