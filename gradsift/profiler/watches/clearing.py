"""Notices a loop that never clears an optimizer's gradients."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np
import torch

from gradsift.attach.device.tensors import Sampler, Values
from gradsift.attach.graph.ops import Backward
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.profiler.watches.base import Watch, WatchContext
from gradsift.profiler.watches.events import users_line
from gradsift.records import Event

# So many updates in a row must start from the gradient of the one before.
_UPDATES = 5
_SAMPLE = 256


@dataclass
class _Followed:
    """One parameter's gradient, from an update to the next."""

    parameter: int
    after_update: Values
    #: As each backward pass since then found it.
    before_passes: list[Values] = field(default_factory=list)
    line: str | None = None


class ClearingWatch(Watch):
    """Compares values, as `.grad.data.zero_()` leaves no other sign. It ends at the first clear."""

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        self._sampler = Sampler(self._clock, size=_SAMPLE)
        self._followed: dict[int, _Followed] = {}
        # By optimizer, while no clearing has been seen: the steps that began with old gradients.
        self._uncleared: dict[int, list[int]] = {n: [] for n in range(len(self._target.optimizers))}

    def on_backward(self, backward: Backward) -> None:
        for optimizer, followed in list(self._followed.items()):
            gradient = self._target.parameters[followed.parameter].grad
            if gradient is None:
                self._settle(optimizer)
            else:
                followed.before_passes.append(self._sampler.take(gradient))
                followed.line = users_line()

    def after_update(self, optimizer: int, pending: PendingStep) -> None:
        if optimizer not in self._uncleared:
            return
        followed = self._followed.pop(optimizer, None)
        if followed is not None and followed.before_passes:
            pending.jobs.append(functools.partial(self._compare, optimizer, followed))
        gradients = self._target.gradients(self._target.held_by(optimizer))
        dense = [n for n, gradient in gradients.items() if gradient.layout == torch.strided]
        if dense and not self._context.steps.in_backward:
            self._followed[optimizer] = _Followed(
                dense[-1], self._sampler.take(gradients[dense[-1]])
            )
        else:
            self._settle(optimizer)

    def _compare(self, optimizer: int, followed: _Followed, pending: PendingStep) -> None:
        if (steps := self._uncleared.get(optimizer)) is None:
            return
        found = [values() for values in followed.before_passes]
        if not np.array_equal(found[0], followed.after_update()) or not all(map(np.any, found)):
            self._settle(optimizer)
            return
        steps.append(pending.step)
        if len(steps) == _UPDATES:
            self._settle(optimizer)
            names = {"optimizer": type(self._target.optimizers[optimizer]).__name__}
            self._events.put(Event("never_cleared", steps[0], line=followed.line, names=names))

    def _settle(self, optimizer: int) -> None:
        self._uncleared.pop(optimizer, None)
        self._followed.pop(optimizer, None)
