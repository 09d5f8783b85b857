"""Private APIs of optimizers and gradient scalers."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradsift.attach.compat import node_names
from gradsift.attach.compat.tensors import tensors_in

_STEP_WRAPPER = inspect.unwrap(Optimizer.profile_hook_step)(lambda: None).__code__
_SCALE = "gradsift.loss_scale"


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


def has_gradient_hook(parameter: Tensor) -> bool:
    """Whether a hook runs once its gradient is ready, which is where an optimizer may step."""
    return bool(parameter._post_accumulate_grad_hooks) or "_in_backward_optimizers" in vars(
        parameter
    )


def runs_last(handle: RemovableHandle) -> bool:
    hooks = handle.hooks_dict_ref()
    return not hooks or next(reversed(hooks)) == handle.id


def run_last(handle: RemovableHandle) -> None:
    hooks = handle.hooks_dict_ref()
    if hooks is not None and handle.id in hooks:
        hooks.move_to_end(handle.id)


def mark_scaled(result: Any, scaler: GradScaler, *_: Any, **__: Any) -> None:
    """Note the scaler's factor on the nodes of what its `scale` returned, for `loss_scale`."""
    if scaler.is_enabled():
        for tensor in tensors_in(result):
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata[_SCALE] = scaler._scale  # type: ignore[index]


def loss_scale(root: Tensor) -> Tensor | None:
    """The factor that a gradient scaler put on a loss, which may since have been divided or summed.

    No other factor counts: in a graph, a scaler's looks like any weight on the loss.
    """
    node: Any = root.grad_fn
    while node is not None:
        if (scale := node.metadata.get(_SCALE)) is not None:
            return scale
        if not node_names.keeps_factor(node.name()):
            break
        node = next((below for below, _ in node.next_functions if below is not None), None)
    return None


def overflow_flag(optimizer: Optimizer) -> Tensor | None:
    """What a scaler hands a fused optimizer for one `step`. Nonzero: no weight will change."""
    return getattr(optimizer, "found_inf", None)


def gradient_scale(optimizer: Optimizer) -> Tensor | float:
    """What its gradients are still multiplied by: a fused optimizer unscales them itself."""
    scale = getattr(optimizer, "grad_scale", None)
    return scale if isinstance(scale, Tensor) else 1.0
