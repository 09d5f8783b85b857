"""Kernel timings of one step's backward passes, from `torch.profiler`.

The profiler is on only inside `backward()`, where the user's loop cannot start one of its own.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsift.attach import internals
from gradsift.attach.calls import ModuleCalls
from gradsift.attach.internals import Event
from gradsift.attach.target import Target
from gradsift.records import Kernel

_NODE_PREFIX = "autograd::engine::evaluate_function"
_LOG_LEVEL = "KINETO_LOG_LEVEL"


@dataclass
class _Operator:
    event: Event
    #: The sequence number of the autograd node that it ran under, or -1.
    node: int
    own_ns: int


def _start_profiler(on_cuda: bool) -> Any:
    # Kineto reads this once, and would otherwise print two lines into the user's log each time.
    quieted = _LOG_LEVEL not in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        # Unlike `torch.profiler.profile`, this leaves the user's step counter alone.
        return torch.autograd.profiler.profile(
            use_kineto=True, use_device="cuda" if on_cuda else None
        ).__enter__()
    finally:
        if quieted:
            del os.environ[_LOG_LEVEL]


def _nest(events: Sequence[Event]) -> list[_Operator]:
    """The host's events, each with its own time and its node."""
    operators = []
    stack: list[_Operator] = []
    for event in sorted(events, key=lambda e: (e.thread, e.start_ns, -e.end_ns)):
        while stack and (
            stack[-1].event.thread != event.thread or stack[-1].event.end_ns <= event.start_ns
        ):
            stack.pop()
        operator = _Operator(event, stack[-1].node if stack else -1, event.end_ns - event.start_ns)
        if event.name.startswith(_NODE_PREFIX):
            operator.node = event.sequence
        if stack:
            stack[-1].own_ns -= operator.own_ns
        stack.append(operator)
        operators.append(operator)
    return operators


def _work(events: Sequence[Event], on_cuda: bool) -> Iterator[tuple[int, str, int]]:
    """The node, name and nanoseconds of each device kernel, or on the CPU of each operator."""
    operators = _nest([event for event in events if event.on_host and not event.launched_by])
    if on_cuda:
        nodes = {operator.event.id: operator.node for operator in operators}
        for event in events:
            if not event.on_host:
                yield nodes.get(event.launched_by, -1), event.name, event.end_ns - event.start_ns
    else:
        for operator in operators:
            if "::" in operator.event.name and "autograd::" not in operator.event.name:
                yield operator.node, operator.event.name, max(0, operator.own_ns)


class KernelStep:
    def __init__(self, target: Target) -> None:
        self.calls = ModuleCalls(target, time.perf_counter)
        #: The user's own profiler was in use, so ours did not start.
        self.stood_aside = False
        self._target = target
        self._on_cuda = target.device.type == "cuda"
        self._running: Any = None
        self._ns: dict[tuple[int | None, str], list[int]] = {}

    def remove(self) -> None:
        self.calls.remove()
        self._stop()

    def on_backward(self, roots: list[Tensor]) -> Callable[[], None] | None:
        if internals.in_backward():
            return None
        if internals.other_profiler_in_use():
            self.stood_aside = True
            return None
        self._running = _start_profiler(self._on_cuda)
        return self._collect

    def kernels(self, step: int) -> list[Kernel]:
        names = self._target.module_names
        return [
            Kernel(step, None if module is None else names[module], name, len(ns), sum(ns) / 1e6)
            for (module, name), ns in self._ns.items()
        ]

    def _stop(self) -> Any:
        profiler, self._running = self._running, None
        if profiler is not None:
            profiler.__exit__(None, None, None)
        return profiler

    def _collect(self) -> None:
        for node, name, ns in _work(internals.profiler_events(self._stop()), self._on_cuda):
            self._ns.setdefault((self.calls.owner(node), name), []).append(ns)
