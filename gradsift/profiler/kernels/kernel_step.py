"""Kernel timings of one step's backward passes, from `torch.profiler`.

The profiler is on only inside `backward()`, where the user's loop cannot start one of its own.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradsift.attach.compat import autograd, kineto, node_names
from gradsift.attach.compat.cuda import cupti
from gradsift.attach.compat.kineto import NODE_PREFIX, Event
from gradsift.attach.device.clock import Clock
from gradsift.attach.graph.calls import ModuleCalls
from gradsift.attach.graph.garbage import collector_paused
from gradsift.attach.graph.pass_selector import PassSelector
from gradsift.attach.model.target import Target
from gradsift.profiler.kernels.flops import is_counted, work
from gradsift.profiler.timing import products
from gradsift.records import Kernel

# Torch's profiler records about ten events for each node, with their shapes.
MOST_NODES = 10_000
_MS_FOR_A_NODE = 0.15


@dataclass
class _Operator:
    """One operator call of the backward pass, with the kernels that it ran."""

    event: Event
    #: The autograd node that it ran under.
    node: Event | None
    #: Its FLOPs and bytes. An operator for which they are known includes those that it calls.
    work: tuple[float, float] | None
    #: Nanoseconds by kernel. On the CPU the operator is its own kernel.
    kernels: list[tuple[str, int]] = field(default_factory=list)
    #: Which of the step's traced passes it was in.
    traced_pass: int = 0
    #: Its node ran inside another, as under a reentrant checkpoint.
    nested: bool = False


def operators(events: Sequence[Event], on_cuda: bool) -> list[_Operator]:
    """The operators in order, each with its node and its kernels."""
    found: list[_Operator] = []
    by_id: dict[int, _Operator] = {}
    own_ns: dict[int, int] = defaultdict(int)
    stack: list[tuple[Event, _Operator]] = []
    # What comes before the first node only makes the loss's seed, and bears the trace's start-up.
    first = min((e.start_ns for e in events if e.name.startswith(NODE_PREFIX)), default=0)
    on_host = (e for e in events if e.on_host and not e.launched_by and e.start_ns >= first)
    for event in _without_updates(sorted(on_host, key=lambda e: (e.thread, e.start_ns, -e.end_ns))):
        while stack and (
            stack[-1][0].thread != event.thread or stack[-1][0].end_ns <= event.start_ns
        ):
            stack.pop()
        above = stack[-1][1] if stack else None
        if above is not None and above.work is not None:
            operator = above
        else:
            node = event if event.name.startswith(NODE_PREFIX) else above.node if above else None
            found.append(operator := _Operator(event, node, work(event)))
            if above is not None:
                operator.nested = above.node is not None if node is event else above.nested
            own_ns[id(operator)] += event.end_ns - event.start_ns
            own_ns[id(above)] -= event.end_ns - event.start_ns
        by_id[event.id] = operator
        stack.append((event, operator))

    if on_cuda:
        for event in events:
            if not event.on_host and event.launched_by in by_id:
                by_id[event.launched_by].kernels.append((event.name, event.end_ns - event.start_ns))
    else:
        for operator in found:
            name = operator.event.name
            if "::" in name and "autograd::" not in name and not name.startswith("FSDP::"):
                operator.kernels.append((name, max(0, own_ns[id(operator)])))
    return [operator for operator in found if operator.kernels]


def _without_updates(events: Sequence[Event]) -> Iterator[Event]:
    """An optimizer that steps inside the backward pass is no part of it."""
    update: Event | None = None
    for event in events:
        if update is None or event.thread != update.thread or event.start_ns >= update.end_ns:
            if event.name.startswith(kineto.OPTIMIZER_PREFIX):
                update = event
            else:
                yield event


def _rows(operator: _Operator) -> Iterator[tuple[str, int, tuple[float, float] | None]]:
    """An operator's work goes to its longest kernel."""
    longest = max(operator.kernels, key=lambda kernel: kernel[1])
    for kernel in operator.kernels:
        yield *kernel, operator.work if kernel is longest else None


def why_no_kernels(device: torch.device) -> str | None:
    if device.type == "cuda":
        return cupti.why_not_to_attach()
    return None if device.type in ("cpu", "meta") else "they are traced only on a CPU and on CUDA"


class KernelStep:
    """Runs torch's profiler during one step's backward passes, and groups the kernels by layer."""

    def __init__(self, target: Target, clock: Clock, most_ms: float) -> None:
        self.calls = ModuleCalls(target)
        self.selector = PassSelector(target, int(min(MOST_NODES, most_ms / _MS_FOR_A_NODE)))
        #: Whether its time, rather than its memory, limits the passes that it traces.
        self.short_of_time = self.selector.most_nodes < MOST_NODES
        #: The user's own profiler was in use, so ours did not start.
        self.stood_aside = False
        #: A run in another thread had the profiler, so this step has no kernels.
        self.postponed = False
        self._holds_lock = False
        self._target = target
        self._clock = clock
        self._on_cuda = target.anchor.is_cuda
        self._cupti_attached = False
        self._running: Any = None
        self._operators: list[_Operator] = []

    def remove(self) -> None:
        try:
            self.calls.remove()
            self._stop()
            if self._cupti_attached:
                self._cupti_attached = False
                cupti.detach()
        finally:
            if self._holds_lock:
                self._holds_lock = False
                kineto.IN_USE.release()

    def on_backward(self, roots: list[Tensor]) -> Callable[[], None] | None:
        if autograd.in_backward() or self.stood_aside or self.postponed:
            return None
        traced = self.selector.choose(roots).traced
        self.calls.on_backward(traced=traced)
        if not traced:
            return None
        # The lock is kept to the step's end, so that two runs cannot spoil each other's steps.
        self._holds_lock = self._holds_lock or kineto.IN_USE.acquire(blocking=False)
        self.postponed = not self._holds_lock
        self.stood_aside = self._holds_lock and kineto.other_profiler_in_use()
        if self.postponed or self.stood_aside:
            return None
        self._cupti_attached = self._on_cuda
        with cupti.teardown(on=True) if self._on_cuda else contextlib.nullcontext():
            self._running = kineto.start_profiler(self._on_cuda)
        return self._collect

    def kernels(self, step: int) -> list[Kernel]:
        grouped = defaultdict(list)
        for operator in self._operators:
            weight = self.selector.weights[operator.traced_pass]
            for name, ns, counted in _rows(operator):
                grouped[self._owner(operator), name].append((weight, ns, counted))
        kernels = []
        for (module, name), calls in grouped.items():
            known = [(weight, *counted) for weight, _, counted in calls if counted is not None]
            kernels.append(
                Kernel(
                    step=step,
                    layer=None if module is None else self._target.module_names[module],
                    kernel=name,
                    calls=sum(weight for weight, _, _ in calls),
                    total_ms=sum(weight * ns for weight, ns, _ in calls) / 1e6,
                    flops=float(sum(n * flops for n, flops, _ in known)) if known else None,
                    bytes=float(sum(n * moved for n, _, moved in known)) if known else None,
                )
            )
        return kernels

    def add_splits(self, splits: products.ProductTimes, *, probe: bool) -> None:
        """Time each product's two gradients. With `probe`, convolutions' too."""
        by_node: dict[int, list[_Operator]] = defaultdict(list)
        for operator in self._operators:
            if operator.node is not None and operator.event.name.endswith(
                ("mm", "convolution_backward")
            ):
                by_node[id(operator.node)].append(operator)
        replayed: dict[str, Sequence[Callable[[], float]]] = {}
        convolutions = []
        for parts in by_node.values():
            first = parts[0]
            assert first.node is not None
            node = first.node.name.removeprefix(NODE_PREFIX)
            if node != node_names.CONVOLUTION:
                seconds = [sum(ns for _, ns in part.kernels) / 1e9 for part in parts]
                splits.add(self._owner(first), node, seconds)
            elif probe:
                alike = str((first.event.shapes, first.event.scalars))
                if alike not in replayed:
                    device = self._target.anchor.device
                    replayed[alike] = products.time_convolution(first.event, self._clock, device)
                convolutions.append((self._owner(first), replayed[alike]))
        for owner, times in reversed(convolutions):  # The last first: one wait covers them all.
            splits.add(owner, node_names.CONVOLUTION, [read() for read in times])

    def _owner(self, operator: _Operator) -> int | None:
        owner = self.calls.nested_owner if operator.nested else self.calls.owner
        return None if operator.node is None else owner(operator.node.sequence)

    def _stop(self) -> Any:
        profiler, self._running = self._running, None
        if profiler is not None:
            with cupti.teardown(on=False) if self._on_cuda else contextlib.nullcontext():
                profiler.__exit__(None, None, None)
        return profiler

    def _collect(self) -> None:
        with collector_paused():
            found = operators(kineto.profiler_events(self._stop(), is_counted), self._on_cuda)
        for operator in found:
            operator.traced_pass = len(self.selector.weights) - 1
            self._operators.append(operator)
