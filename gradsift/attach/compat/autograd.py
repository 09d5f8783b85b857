"""Private APIs of autograd: the engine's state, and a graph's nodes and hooks."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction


def missing() -> list[str]:
    """The tracing APIs that this torch lacks."""
    # A real class of node: in torch 2.6, the abstract one lists too little.
    node = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    needed = [
        (torch.autograd, "_get_sequence_nr"),
        (torch._C, "_current_graph_task_id"),
        (node, "_sequence_nr"),
        (node, "_input_metadata"),
    ]
    return [name for owner, name in needed if not hasattr(owner, name)]


def next_sequence_number() -> int:
    """The number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_training_pass() -> bool:
    """Whether gradients are on, or off only inside an autograd function such as a checkpoint."""
    if torch.is_grad_enabled():
        return True
    return not torch.is_inference_mode_enabled() and not torch._C._is_fwd_grad_enabled()


def in_dispatch_mode() -> bool:
    """Whether something such as a FLOP counter is watching every operation."""
    return torch._C._len_torch_dispatch_stack() > 0


def takes_final_callbacks() -> bool:
    """Compiled autograd would trace the hook that queues one."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return not getattr(module, "compiled_autograd_enabled", False)


def after_last_node(callback: Callable[[], None]) -> None:
    """Inside a backward pass: have this called at its end, before any that is queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def is_custom_function(node: Any) -> bool:
    return isinstance(node, BackwardCFunction)


def yields_scalar(node: Any) -> bool:
    """Whether the forward operation behind a node gave a single number."""
    first = node._input_metadata[0]
    return not first.is_nested_tensor and all(size == 1 for size in first.shape)


def output_bytes(node: Any) -> int:
    """The size of what the forward operation behind a node gave. A nested tensor has none."""
    dense = (one for one in node._input_metadata if not one.is_nested_tensor)
    return sum(math.prod(one.shape) * one.dtype.itemsize for one in dense)


@functools.cache
def saved_names(kind: type) -> list[str]:
    """The attributes in which a class of node holds its saved tensors."""
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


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


def is_accumulator(node: Any) -> bool:
    """Whether it is the node that adds to a leaf tensor's `.grad`."""
    return type(node).__name__ == "AccumulateGrad"


def leaf_of(accumulator: Any) -> Tensor:
    return accumulator.variable
