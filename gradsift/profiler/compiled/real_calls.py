"""Records the outermost calls of a compiled model in one step, so that they can be run again."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradsift.attach.compat import autograd
from gradsift.attach.compat.compiled.calls import CompiledCall
from gradsift.attach.compat.compiled.isolation import leaves_of, map_tensors
from gradsift.attach.compat.modules import arguments_of_call
from gradsift.attach.compat.tensors import tensors_in
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.model.target import Target
from gradsift.profiler.probes.safety import why_memory_is_short

#: A tensor's place in a graph: its node's sequence number, and which of the node's outputs it is.
Place = tuple[int, int]

MOST_CALLS = 256
_SMALL_BYTES = 2**25


def place_of(tensor: Tensor) -> Place | None:
    node = tensor.grad_fn
    return None if node is None else (autograd.sequence_number(node), tensor.output_nr)


class RandomState:
    """torch's random state, on the host and on these devices."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._host = torch.get_rng_state()
        modules = {one: getattr(torch, one.type, None) for one in devices if one.type != "cpu"}
        self._devices = [
            (module, device, module.get_rng_state(device))
            for device, module in modules.items()
            if module is not None and hasattr(module, "get_rng_state")
        ]

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        for module, device, state in self._devices:
            module.set_rng_state(state, device)


@dataclass(eq=False)
class RealCall:
    """One call in the user's step. It holds no part of the step's graph."""

    function: Callable[..., Any]
    #: Whether it is a call of one of the model's modules, and not of any compiled code.
    ours: bool
    #: With a copy of each tensor as it was before the call.
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    #: By the id of a copy, where the tensor stood in the graph.
    inputs: dict[int, Place]
    random: RandomState
    autocast: dict[str, torch.dtype | None]
    started: Stamp
    #: The sequence numbers of the nodes that it made begin here.
    first: int
    #: These are None while it runs.
    ended: Stamp | None = None
    stop: int | None = None
    #: For each tensor in its result, its place and its shape.
    outputs: list[tuple[Place | None, tuple[int, ...]]] | None = None

    def made(self, sequence: int) -> bool:
        return self.first <= sequence and (self.stop is None or sequence < self.stop)

    @contextlib.contextmanager
    def as_it_ran(self) -> Iterator[None]:
        """The cache of `autocast` belongs to the user's own region, so it is not used."""
        self.random.restore()
        with contextlib.ExitStack() as stack:
            for kind, dtype in self.autocast.items():
                on = dtype is not None
                stack.enter_context(torch.autocast(kind, dtype, on, cache_enabled=False))
            yield


class RealCalls:
    """Records from now until `remove`, on the thread that first calls the model."""

    def __init__(self, target: Target, clock: Clock) -> None:
        self.calls: deque[RealCall] = deque(maxlen=MOST_CALLS)
        #: Why a call could not be recorded.
        self.problem: str | None = None
        #: The devices whose random state a call may use.
        self.devices = {parameter.device for parameter in target.parameters}
        self._target = target
        self._clock = clock
        self._thread: int | None = None
        # The module whose call is being recorded, or the call of compiled code.
        self._running: object = None
        wrap = target.error_handler.wrap
        self._listener = ModuleListener(
            wrap(self._on_enter), wrap(self._on_leave), enter_compiled=wrap(self._on_compiled)
        )
        target.error_handler.removers.add(self.remove)
        self._listener.start()

    def remove(self) -> None:
        self._listener.stop()
        self._target.error_handler.removers.discard(self.remove)
        self.calls.clear()

    def _is_outermost(self) -> bool:
        here = self._thread in (None, threading.get_ident())
        training = torch.is_grad_enabled() and not autograd.in_backward()
        return here and training and self._running is None and self.problem is None

    def _on_enter(self, module: nn.Module) -> None:
        if self._target.module_number(module) is not None and self._is_outermost():
            self._begin(module, module, *arguments_of_call(), ours=True)

    def _on_leave(self, module: nn.Module, output: Any) -> None:
        if module is self._running and self.calls:
            _take_result(self.calls[-1], output)
            self._end(self.calls[-1])

    def _on_compiled(self, call: CompiledCall) -> None:
        if not self._is_outermost():
            return
        ours = self._target.own_module(call.module) is not None
        if real := self._begin(call, call.function, call.args, call.kwargs, ours=ours):
            wrap = self._target.error_handler.wrap
            call.endings.append(functools.partial(wrap(self._end), real))
            call.on_result.append(functools.partial(wrap(_take_result), real))

    def _begin(
        self, key: object, function: Any, args: Any, kwargs: Any, *, ours: bool
    ) -> RealCall | None:
        size = sum(one.numel() * one.element_size() for one in tensors_in((args, kwargs)))
        if size > _SMALL_BYTES:
            self.problem = why_memory_is_short(2 * size, self._target.anchor.device)
            if self.problem is not None:
                return None
        copies: dict[int, Tensor] = {}
        inputs: dict[int, Place] = {}

        def copy(tensor: Tensor) -> Tensor:
            if isinstance(tensor, nn.Parameter):
                return tensor
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
                if (place := place_of(tensor)) is not None:
                    inputs[id(copies[id(tensor)])] = place
            return copies[id(tensor)]

        kinds = {one.type for one in self.devices if torch.amp.is_autocast_available(one.type)}
        call = RealCall(
            function,
            ours,
            map_tensors(copy, (args, kwargs)),
            inputs,
            RandomState(self.devices),
            {
                k: torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None
                for k in kinds
            },
            self._clock.stamp(),
            autograd.next_sequence_number(),
        )
        self._thread, self._running = threading.get_ident(), key
        self.calls.append(call)
        return call

    def _end(self, call: RealCall) -> None:
        self._running = None
        call.ended, call.stop = self._clock.stamp(), autograd.next_sequence_number()


def _take_result(call: RealCall, result: Any) -> None:
    call.outputs = [(place_of(one), shape_of(one)) for one in tensors_of(result)]


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def tensors_of(result: Any) -> list[Tensor]:
    """Also those in the fields of a plain object, such as a dataclass or a distribution."""
    found: list[Tensor] = []
    for leaf in leaves_of(result):
        fields = [leaf] if isinstance(leaf, Tensor) else getattr(leaf, "__dict__", {}).values()
        found += tensors_in(list(fields))
    return found
