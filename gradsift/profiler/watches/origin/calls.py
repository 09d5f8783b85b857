"""Keeps what it takes to repeat the model's calls since the last update, at next to no cost."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.engine import is_transformed
from gradsift.attach.compat.backward.forward_call import after_forward
from gradsift.attach.compat.backward.operands import version_of
from gradsift.attach.compat.compiled.calls import CompiledCall
from gradsift.attach.compat.compiled.isolation import map_tensors
from gradsift.attach.compat.modules import arguments_of_call, compiled_original
from gradsift.attach.compat.tensors import has_no_data, has_storage
from gradsift.attach.device.clock import Clock
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Target
from gradsift.profiler.compiled.real_calls import RandomState, RealCall, tensors_of

# A loop that calls more layers than this before a backward pass would pay for each.
_MOST_CALLS = 8
# With many micro-batches, the earliest are let go.
_MOST_KEPT, _MOST_BYTES = 64, 2**26
_PLAIN = (type(None), bool, int, float, str)


@dataclass(eq=False)
class KeptCall:
    """A call whose arguments share their memory with the real ones, but not their graph."""

    call: RealCall
    #: Each tensor in its arguments, with its version before the call.
    tensors: list[tuple[Tensor, int]]
    nbytes: int
    #: The sum of each output, which is finite if all of it was. None if they were not seen.
    sums: list[Tensor] | None = None

    @property
    def intact(self) -> bool:
        return all(version_of(tensor) == version for tensor, version in self.tensors)

    @property
    def was_finite(self) -> bool:
        return self.sums is not None and all(math.isfinite(one) for one in self.sums)


def outputs_of(result: Any) -> list[Tensor]:
    """Those that a loss can train. If there are none, as from a frozen model, all real ones."""
    tensors = [result] if isinstance(result, Tensor) else tensors_of(result)
    real = [one for one in tensors if one.is_floating_point()]
    return [one for one in real if one.requires_grad] or real


class RecentCalls:
    """Listens between the model's outermost calls, and never during one."""

    def __init__(self, target: Target, clock: Clock) -> None:
        self.calls: deque[KeptCall] = deque()
        #: Whether a call since the last update was left out.
        self.incomplete = False
        #: The time that keeping calls has taken, for its owner to count and reset.
        self.spent_s = 0.0
        self._target = target
        self._clock = clock
        self._on = False
        # The calls since the last backward pass.
        self._count = 0
        self.on_model_changed()
        wrap = target.error_handler.wrap
        self._listener = ModuleListener(
            wrap(self._on_enter), enter_compiled=wrap(self._on_compiled)
        )
        self._resume = wrap(self._after_call)

    def listen(self) -> None:
        self._on, self._count = True, 0
        self._listener.start()

    def stop(self) -> None:
        self._on = False
        self._listener.stop()

    def forget(self) -> None:
        self.calls.clear()
        self.incomplete = False

    def on_model_changed(self) -> None:
        #: The devices whose random state a call may use.
        self.devices = {parameter.device for parameter in self._target.parameters}
        self._kinds = {
            one.type for one in self.devices if torch.amp.is_autocast_available(one.type)
        }

    def _on_enter(self, module: nn.Module) -> None:
        original = compiled_original(module)
        module = module if original is None else original
        if self._target.module_number(module) is not None and self._is_training_thread():
            after_forward(
                functools.partial(self._resume, self._begin(module, *arguments_of_call()))
            )

    def _on_compiled(self, call: CompiledCall) -> None:
        if self._target.runs_model(call) and self._is_training_thread():
            kept = self._begin(call.function, call.args, call.kwargs)
            call.endings.append(functools.partial(self._resume, kept, None))

    def _is_training_thread(self) -> bool:
        return threading.get_ident() == self._target.thread and not autograd.in_backward()

    def _begin(self, function: Any, args: Any, kwargs: Any) -> KeptCall | None:
        started = time.perf_counter()
        self._listener.stop()
        if not torch.is_grad_enabled() or self._clock.capturing:
            return None
        if self._count == _MOST_CALLS or is_transformed() or autograd.in_dispatch_mode():
            self._on, self.incomplete = False, True
            return None
        self._count += 1
        aliases: dict[int, Tensor] = {}

        def alias(tensor: Tensor) -> Tensor:
            if id(tensor) not in aliases:
                aliases[id(tensor)] = tensor if tensor.is_leaf else tensor.detach().requires_grad_()
            return aliases[id(tensor)]

        def copied(value: Any) -> Any:
            """Going through a tree costs more than all the rest, so plain values are spared it."""
            if isinstance(value, Tensor):
                return alias(value)
            return value if type(value) in _PLAIN else map_tensors(alias, value)

        autocast = {
            kind: torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            for kind in self._kinds
        }
        call = RealCall(
            function,
            ours=True,
            arguments=(tuple(map(copied, args)), {key: copied(one) for key, one in kwargs.items()}),
            inputs={},
            random=RandomState(self.devices),
            autocast=autocast,
            started=self._clock.stamp(),
            first=autograd.next_sequence_number(),
        )
        tensors = [(one, version_of(one)) for one in aliases.values()]
        kept = KeptCall(call, tensors, sum(one.nbytes for one, _ in tensors if has_storage(one)))
        while self.calls and (
            len(self.calls) == _MOST_KEPT or sum(one.nbytes for one in self.calls) > _MOST_BYTES
        ):
            self.calls.popleft()
            self.incomplete = True
        self.calls.append(kept)
        self.spent_s += time.perf_counter() - started
        return kept

    def _after_call(self, kept: KeptCall | None, result: Any) -> None:
        started = time.perf_counter()
        if kept is not None:
            kept.call.stop = autograd.next_sequence_number()
            outputs = outputs_of(result)
            if outputs and all(has_storage(one) and not has_no_data(one) for one in outputs):
                kept.sums = [
                    one.detach().sum(dtype=torch.float32 if one.dtype != torch.double else None)
                    for one in outputs
                ]
        if self._on:
            self._listener.start()
        if kept is not None:  # Evaluation is no part of a step.
            self.spent_s += time.perf_counter() - started
