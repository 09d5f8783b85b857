"""Times one step: each module's forward pass, and each node of the backward pass."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradsift.attach.survey import Pass, Survey
from gradsift.attach.target import Target
from gradsift.profiler.effects import BranchEffects
from gradsift.records import Row


@dataclass(frozen=True)
class TimedPass:
    seen: Pass
    #: For each op, the time from its start to the next one's: that counts adding gradients up
    #: and freeing activations, which also go when the op is skipped.
    seconds: list[float]


def _clock(device: torch.device) -> Callable[[], float]:
    if device.type == "cpu":
        return time.perf_counter

    def synchronized() -> float:
        torch.accelerator.synchronize(device)
        return time.perf_counter()

    return synchronized


class TimedStep:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._clock = _clock(target.device)
        self.survey = Survey(target, self._clock)
        self.effects = BranchEffects(self._clock)
        self.passes: list[TimedPass] = []
        self._running: tuple[list[float], int] | None = None
        self._since = 0.0

    @property
    def overhead_s(self) -> float:
        """The time spent in this step's module and node hooks."""
        return self.survey.calls.overhead_s + self.effects.overhead_s

    def on_backward(self, roots: list[Tensor]) -> Callable[[], None] | None:
        outer = self._running
        self._switch(None)
        if (seen := self.survey.add_pass(roots)) is None:
            return None
        timed = TimedPass(seen, [0.0] * len(seen.ops))
        self.passes.append(timed)
        for index, node in enumerate(seen.nodes):
            hook = functools.partial(self._switch, (timed.seconds, index))
            seen.handles.append(node.register_prehook(hook))
        self.effects.watch(seen)

        def end() -> None:
            self._switch(None)
            seen.release()
            self._switch(outer)

        return end

    def rows(self) -> dict[str, Row]:
        """Each module's own forward and backward milliseconds."""
        calls = self.survey.calls
        backward = dict.fromkeys(calls.forward_s, 0.0) | calls.recompute_s
        for timed in self.passes:
            owners: dict[int, int | None] = {}
            for index, op in enumerate(timed.seen.ops):
                # A gradient is accumulated on behalf of the module that used the weight.
                owner = owners.get(index) if op.sequence is None else calls.owner(op.sequence)
                for below in op.inputs:
                    owners[below] = owner
                if owner is not None:
                    backward[owner] = backward.get(owner, 0.0) + timed.seconds[index]
        rows = {}
        for name, seconds in (("forward_ms", calls.forward_s), ("backward_ms", backward)):
            rows[name] = Row.empty(len(self._target.modules))
            rows[name].set(list(seconds), [1e3 * value for value in seconds.values()])
        return rows

    def _switch(self, op: tuple[list[float], int] | None, gradients: object = None) -> None:
        now = self._clock() - self.overhead_s - self.survey.calls.recompute_total_s
        if self._running is not None:
            seconds, index = self._running
            seconds[index] += now - self._since
        self._running, self._since = op, now
