"""The one call by which both `backward()` and `autograd.grad` start autograd's engine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from gradsift.attach.compat import patches


class EngineCall(NamedTuple):
    """A pass that is about to start. Roots and inputs are tensors or gradient edges."""

    function: Callable[..., Any]
    roots: Sequence[Any]
    seeds: Sequence[Tensor | None]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Any]
    rest: Sequence[Any]
    options: Mapping[str, Any]

    @classmethod
    def of(cls, function: Callable[..., Any], *args: Any, **options: Any) -> EngineCall:
        roots, seeds, retain_graph, create_graph, inputs, *rest = args
        return cls(function, roots, seeds, retain_graph, create_graph, inputs, rest, options)

    @property
    def plain(self) -> bool:
        """Whether it is a `backward()` with neither `inputs` nor `create_graph`."""
        return not self.inputs and not self.create_graph

    def run(self) -> Any:
        return self.function(*self[1:6], *self.rest, **self.options)

    def root_nodes(self) -> list[Any]:
        return [
            root.node
            if isinstance(root, GradientEdge)
            else root.grad_fn or get_gradient_edge(root).node
            for root in self.roots
            if isinstance(root, GradientEdge) or root.requires_grad
        ]

    def without_constant_roots(self) -> EngineCall:
        """torch raises an error for a root that requires no gradient."""
        kept = [getattr(root, "requires_grad", True) for root in self.roots]
        if all(kept):
            return self
        return self._replace(
            roots=tuple(root for root, keep in zip(self.roots, kept, strict=True) if keep),
            seeds=tuple(seed for seed, keep in zip(self.seeds, kept, strict=True) if keep),
        )


def will_run(node: Any) -> bool:
    """Inside a pass: whether it runs this node."""
    return torch._C._will_engine_execute_node(node)


@contextlib.contextmanager
def reentrant_checkpoints_allowed() -> Iterator[None]:
    """They refuse a pass with `inputs`, which their own nested pass would ignore.

    The caller must limit the nested passes itself.
    """

    def allow(function: Callable[[], bool]) -> bool:
        return True

    patches.CHECKPOINT_VALID.intercept(allow)
    try:
        yield
    finally:
        patches.CHECKPOINT_VALID.stop(allow)


def is_transformed() -> bool:
    """Whether the forward pass that is running is being traced, or is under `torch.func`."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )
