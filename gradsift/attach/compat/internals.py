"""Private torch APIs. The rest are in `kineto.py`, `engines.py` and `shards.py`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.callback import callback_handler
from torch._dynamo.eval_frame import OptimizedModule
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer
from torch.utils import _pytree
from torch.utils.hooks import RemovableHandle

_STEP_WRAPPER = inspect.unwrap(Optimizer.profile_hook_step)(lambda: None).__code__
# torch's own handles count up from zero.
_HOOK_KEY = -0x67726164
#: `clip_grad_norm_` looks this up at each call, however it was itself imported.
CLIP_BY_NORM = (torch.nn.utils.clip_grad, "_clip_grads_with_norm_")


def missing() -> list[str]:
    """The tracing APIs that this torch lacks."""
    needed = [
        (torch.autograd, "_get_sequence_nr"),
        (torch._C, "_current_graph_task_id"),
        (torch.autograd.graph.Node, "_sequence_nr"),
        (torch.autograd.graph.Node, "_input_metadata"),
    ]
    return [name for owner, name in needed if not hasattr(owner, name)]


def next_sequence_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def yields_scalar(node: Any) -> bool:
    """Whether the forward operation behind a node gave a single number."""
    return all(size == 1 for size in node._input_metadata[0].shape)


def is_custom_function(node: Any) -> bool:
    return isinstance(node, BackwardCFunction)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def takes_final_callbacks() -> bool:
    """Compiled autograd would trace the hook that queues one."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return not getattr(module, "compiled_autograd_enabled", False)


def after_last_node(callback: Callable[[], None]) -> None:
    """Inside a backward pass: have this called at its end, before any that is queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_training_pass() -> bool:
    """Whether gradients are on, or off only inside an autograd function such as a checkpoint."""
    if torch.is_grad_enabled():
        return True
    return not torch.is_inference_mode_enabled() and not torch._C._is_fwd_grad_enabled()


def loss_scale(root: Tensor) -> Tensor | None:
    """The constant that a loss was last multiplied by, as a gradient scaler's is."""
    node: Any = root.grad_fn
    if node is None or node.name() != "MulBackward0" or node.next_functions[1][0] is not None:
        return None
    return node._saved_other


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor))


def detached(value: Any) -> Any:
    return _pytree.tree_map_only(Tensor, Tensor.detach, value)


def norms(tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Many L2 norms in one call. The tensors share a device."""
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))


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


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary real tensor, outside every `torch.func` transform."""
    ordinary = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_complex()
    return ordinary and not torch._C._are_functorch_transforms_active()


def in_dispatch_mode() -> bool:
    """Whether something such as a FLOP counter is watching every operation."""
    return torch._C._len_torch_dispatch_stack() > 0


def output_bytes(node: Any) -> int:
    """The size of what the forward operation behind a node gave."""
    return sum(math.prod(one.shape) * one.dtype.itemsize for one in node._input_metadata)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def unpacks_by_hook(node: Any) -> bool:
    """Whether reading the node's saved tensors calls Python, as under a checkpoint."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        saved = getattr(node, name)
        if any(one.unpack_hook for one in (saved if isinstance(saved, tuple) else [saved]) if one):
            return True
    return False


def has_hooks(node: Any, ours: Collection[int]) -> bool:
    """Whether a node has Python hooks other than these. They share one table with a new hook."""
    for register in (node.register_prehook, node.register_hook):
        handle = register(print)
        table = handle.hooks_dict_ref()
        handle.remove()
        if any(key not in ours for key in table):
            return True
    return False


@contextlib.contextmanager
def hooks_muted(tensors: Iterable[Tensor]) -> Iterator[None]:
    tables = [(t._backward_hooks, dict(t._backward_hooks)) for t in tensors if t._backward_hooks]
    try:
        for table, _ in tables:
            table.clear()
        yield
    finally:
        for table, hooks in tables:
            table.update(hooks)
