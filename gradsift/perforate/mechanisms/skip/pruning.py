"""Limits a backward pass to the part of its graph that leads to something not skipped."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from gradsift.attach.compat import autograd, node_names
from gradsift.attach.compat.backward import checkpoints, engine, saved_tensors
from gradsift.attach.compat.backward.engine import EngineCall
from gradsift.attach.compat.backward.hooks import ModuleHook
from gradsift.attach.model.target import Target

_FORCED = "gradsift_forced"
_LEAF, _CUSTOM, _SAVES, _OTHER = range(4)
_KINDS: dict[type, int] = {}


def _kind(node: Any) -> int:
    if autograd.is_accumulator(node):
        kind = _LEAF
    elif autograd.is_custom_function(node):
        kind = _CUSTOM
    else:
        kind = _SAVES if autograd.saved_names(node.__class__) else _OTHER
    # Some libraries make a new class of custom function for each call.
    return kind if kind == _CUSTOM else _KINDS.setdefault(type(node), kind)


class ForcedLeaves:
    """Marks an embedding's output that requires a gradient only to keep checkpoints working.

    Transformers forces that on a frozen embedding. Nothing reads the gradient, and computing it
    would take the backward pass through every frozen layer.
    """

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self._hook = ModuleHook(self._mark)

    def find(self, target: Target) -> None:
        # A hook inside compiled code would be compiled in.
        plain = () if target.compiled else target.modules
        self.modules = checkpoints.with_output_requiring_grad(plain)

    def enter(self, module: nn.Module | None) -> None:
        self._hook.add(self.modules)

    def leave(self) -> None:
        self._hook.remove()

    def _mark(self, module: nn.Module, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_leaf:
            vars(output)[_FORCED] = True


class PrunedPass:
    """One pass's graph, sorted by what the pass needs of it.

    The graph is walked, as its leaves need not be the model's: an input or another model may need
    a gradient too. `skipped` holds the ids of parameters. With `any_nested`, any custom function
    may hide parameters, as a reentrant checkpoint does.
    """

    def __init__(self, call: EngineCall, skipped: Collection[int], *, any_nested: bool) -> None:
        self._call = call
        self._skipped = skipped
        self._any_nested = any_nested
        self._roots = call.root_nodes()
        #: The leaves that get a gradient, and those that do not.
        self.kept: list[Tensor] = []
        self.cut: list[Tensor] = []
        #: Whether a node runs a pass of its own.
        self.reentrant = False
        #: Whether module backward hooks make the pass go on to their modules.
        self.hooked = False
        self._needed: list[Any] = []
        self._saving: list[Any] = []
        self._walk()

    def run(self) -> None:
        if not self.cut:
            self._call.run()
            return
        with contextlib.ExitStack() as stack:
            if self.reentrant:
                stack.enter_context(engine.reentrant_checkpoints_allowed())
            unpack_hooks: set[Any] = set()

            def free_unused(gradients: object) -> None:
                # The engine says of a pass's only root that it will not run.
                saving, self._saving = {*self._saving}.difference(self._roots), []
                unpack_hooks.update(saved_tensors.free(n for n in saving if not engine.will_run(n)))

            for root in () if self._call.retain_graph else self._roots:
                stack.callback(root.register_prehook(free_unused).remove)
            if self._needed:
                self._call._replace(inputs=tuple(GradientEdge(n, 0) for n in self._needed)).run()
            elif not self._call.retain_graph:
                unpack_hooks = saved_tensors.free(self._saving)
            saved_tensors.free_checkpoint_inputs(unpack_hooks)

    def _walk(self) -> None:
        # This runs in every step, once for each node.
        nodes, seen = list(dict.fromkeys(self._roots)), {None, *self._roots}
        for node in nodes:
            kind = _KINDS.get(type(node))
            if kind is None:
                kind = _kind(node)
            if kind == _LEAF:
                leaf = autograd.leaf_of(node)
                if id(leaf) in self._skipped or _FORCED in vars(leaf):
                    self.cut.append(leaf)
                else:
                    self.kept.append(leaf)
                    self._needed.append(node)
                continue
            if kind != _OTHER:
                self._saving.append(node)
                if kind == _CUSTOM and self._must_run(node):
                    self._needed.append(node)
            for below, _ in node.next_functions:
                if below not in seen:
                    seen.add(below)
                    nodes.append(below)

    def _must_run(self, node: Any) -> bool:
        name = node.name()
        if node_names.is_module_backward_hook(name):
            self.hooked = True
            return True
        if not self._any_nested and not node_names.is_reentrant_checkpoint(name):
            return False
        self.reentrant = True
        module = checkpoints.checkpointed_module(node)
        return module is None or any(
            one.requires_grad and id(one) not in self._skipped for one in module.parameters()
        )
