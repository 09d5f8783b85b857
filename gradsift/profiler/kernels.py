"""Kernel timings of one step's backward passes, from `torch.profiler`.

The profiler is on only inside `backward()`, where the user's loop cannot start one of its own.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradsift.attach import internals
from gradsift.attach.calls import ModuleCalls
from gradsift.attach.target import Target
from gradsift.records import Kernel

_NODE_PREFIX = "autograd::engine::evaluate_function"


class KernelStep:
    def __init__(self, target: Target) -> None:
        self.calls = ModuleCalls(target, time.perf_counter)
        #: The user's own profiler was in use, so ours did not start.
        self.stood_aside = False
        self._target = target
        self._on_cuda = target.device.type == "cuda"
        self._running: Any = None
        self._totals: dict[tuple[int | None, str], list[float]] = {}

    def remove(self) -> None:
        self.calls.remove()
        self._stop()

    def on_backward(self, roots: list[Tensor]) -> Callable[[], None] | None:
        if internals.in_backward():
            return None
        if internals.other_profiler_in_use():
            self.stood_aside = True
            return None
        # Unlike `torch.profiler.profile`, this leaves the user's step counter alone.
        self._running = torch.autograd.profiler.profile(
            use_kineto=True, use_device="cuda" if self._on_cuda else None
        ).__enter__()
        return self._collect

    def kernels(self, step: int) -> list[Kernel]:
        names = self._target.module_names
        return [
            Kernel(step, None if module is None else names[module], name, len(us), sum(us) / 1e3)
            for (module, name), us in self._totals.items()
        ]

    def _stop(self) -> Any:
        profiler, self._running = self._running, None
        if profiler is not None:
            profiler.__exit__(None, None, None)
        return profiler

    def _collect(self) -> None:
        for event in self._stop().function_events:
            for name, microseconds in self._work_of(event):
                self._totals.setdefault((self._owner(event), name), []).append(microseconds)

    def _work_of(self, event: Any) -> Iterator[tuple[str, float]]:
        if self._on_cuda:
            yield from ((kernel.name, kernel.duration) for kernel in event.kernels)
        elif "::" in event.name and not event.name.startswith(("autograd::", "torch::autograd::")):
            yield event.name, event.self_cpu_time_total

    def _owner(self, event: Any) -> int | None:
        while event is not None and not event.name.startswith(_NODE_PREFIX):
            event = event.cpu_parent
        placed = event is not None and event.sequence_nr >= 0
        return self.calls.owner(event.sequence_nr) if placed else None
