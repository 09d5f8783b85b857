"""Runs the eager copy of a backward pass, with its forward pass, and undoes all that they did."""

from __future__ import annotations

import contextlib
import contextvars
import random
import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gradsift.attach.compat import autograd, node_names
from gradsift.attach.compat.compiled import isolation
from gradsift.attach.graph.ops import Backward, nodes_behind
from gradsift.attach.hooks.errors import reraise_if_users
from gradsift.attach.hooks.modules import modules_heard
from gradsift.attach.model.target import Target
from gradsift.profiler.compiled.python_guard import KnownCode, PythonGuard
from gradsift.profiler.compiled.python_state import PythonState
from gradsift.profiler.compiled.real_calls import RandomState
from gradsift.profiler.compiled.real_pass import RealPass
from gradsift.profiler.compiled.refusal import Refusal
from gradsift.profiler.compiled.tensor_state import TensorState

#: Is told of the pass's roots, and returns what to call when the pass has ended.
OnBackward = Callable[[list[Tensor]], Callable[[], None] | None]


def why_impossible(target: Target) -> str | None:
    """What rules out every extra pass through this model."""
    if target.compiled_parts.scripted:
        return "the model is scripted, so it cannot be run eagerly"
    if target.sharded:
        return "under FSDP2 it would start collectives on one rank alone"
    if target.replicated:
        return "DataParallel runs copies of the model on other threads"
    return None


def why_not_now() -> str | None:
    if sys.getprofile() is not None:
        return "a Python profiler is running"
    if autograd.in_dispatch_mode():
        return "a torch dispatch mode, such as FlopCounterMode, is active and would see it"
    if not autograd.takes_final_callbacks():
        return "the backward pass runs under compiled autograd"
    return None


class ExtraPasses:
    """Runs each extra pass of one profile, and remembers the code that they run."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._known: KnownCode = {}
        # Watching a backward pass's operators slows it. It is needed if that pass runs Python code.
        self._python_in_backward: bool | None = None

    def run(
        self, real: RealPass, devices: set[torch.device], start: Callable[[], OnBackward]
    ) -> None:
        """Calls `start` just before the forward pass. Raises `Refusal`, with everything undone."""
        target = self._target
        gradients = sum(target.parameters[number].nbytes for number in real.parameters)
        state, tensors = PythonState(), TensorState(target.anchor.device, gradients)
        with contextlib.ExitStack() as undo:
            undo.callback(RandomState(devices).restore)
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            undo.callback(state.restore)
            undo.callback(tensors.restore)
            for context in (isolation.isolated(), modules_heard(), torch.enable_grad()):
                undo.enter_context(context)
            try:
                calls = [(call.function, call.arguments) for call in real.calls]
                state.save([*target.modules, *calls, *isolation.global_module_hooks()])
                guard = PythonGuard(state, self._known)
                contextvars.copy_context().run(self._both_passes, real, guard, tensors, start())
            except Exception as error:
                reraise_if_users(error)
                first_line = str(error).partition("\n")[0]
                raise Refusal(f"it failed ({type(error).__name__}: {first_line})") from None

    def _both_passes(
        self, real: RealPass, guard: PythonGuard, tensors: TensorState, on_backward: OnBackward
    ) -> None:
        first = autograd.next_sequence_number()
        with tensors.watching(), guard.watching():
            backward = real.run_again()
        leaves = _leaves(backward, first)
        watched, self._python_in_backward = self._python_in_backward is not False, False

        def on_foreign_code() -> None:
            self._python_in_backward = True
            if not watched:
                raise Refusal("its backward pass ran code that earlier ones did not")

        guard.on_foreign_code = on_foreign_code
        with contextlib.ExitStack() as stack:
            stack.enter_context(autograd.hooks_muted(leaves))
            stack.callback(on_backward(backward.roots) or (lambda: None))
            if watched:
                stack.enter_context(tensors.watching())
            stack.enter_context(guard.watching())
            # This leaves `.grad` alone, and runs none of the hooks that follow its accumulation.
            seeds = [
                torch.ones_like(r) if s is None else s for r, s in zip(*backward[:2], strict=True)
            ]
            torch.autograd.grad(backward.roots, leaves, seeds, allow_unused=True)


def _leaves(backward: Backward, first: int) -> list[Tensor]:
    leaves = []
    for node in nodes_behind(backward.roots):
        if autograd.is_accumulator(node):
            leaves.append(autograd.leaf_of(node))
        elif autograd.sequence_number(node) < first:
            raise Refusal("the model keeps a part of an earlier graph, which it would run again")
        elif node_names.is_reentrant_checkpoint(node.name()):
            raise Refusal("a reentrant checkpoint writes to .grad. Use use_reentrant=False")
    return leaves
