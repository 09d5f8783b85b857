"""Reads the loss, and now and then the gradients, for the guards in `policy/guards.py`."""

from __future__ import annotations

import math
from typing import SupportsFloat

import numpy as np

from gradsift.attach.compat import shards
from gradsift.attach.compat.optimizers import overflow_flag
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.tensors import Sampler
from gradsift.attach.graph.ops import Backward
from gradsift.attach.model.target import Target
from gradsift.perforate.rank_sync import RankSync
from gradsift.policy import StepPlan
from gradsift.policy.guards import GuardState

# Elements of each gradient. The guards look for gross changes, so a few are enough.
_SAMPLE = 256


class GuardMonitor:
    """Measures what the `min_density` and `backoff` guards go by."""

    def __init__(self, target: Target, clock: Clock, rank_sync: RankSync, names: list[str]) -> None:
        self._rank_sync = rank_sync
        self._target = target
        self._clock = clock
        self.names = names
        self._sampler = Sampler(clock, size=_SAMPLE)
        self._latest: SupportsFloat | None = None
        # Each with a scaler's overflow flag, which voids it.
        self._losses: list[tuple[SupportsFloat, SupportsFloat]] = []

    @property
    def losses(self) -> list[float]:
        """Each step's loss since the last reading."""
        return [float(loss) for loss, overflow in self._losses if not float(overflow)]

    @losses.setter
    def losses(self, losses: list[float]) -> None:
        self._losses = [(loss, 0.0) for loss in losses]

    def on_backward(self, backward: Backward) -> None:
        """A step's loss is that of its last backward pass: a scaler may have voided the others."""
        if (loss := backward.loss()) is not None:
            self._latest = self._clock.fetch(shards.local(loss))

    def end_step(self) -> None:
        if self._latest is not None:
            flag = overflow_flag(self._target.optimizers[0])
            self._losses.append((self._latest, 0.0 if flag is None else self._clock.fetch(flag)))
        self._latest = None

    def read(self, guard_state: GuardState, step: int, plan: StepPlan, *, skipping: bool) -> None:
        """On a device this waits for the backward pass."""
        gradients = self._target.gradients(
            number for number in range(len(self.names)) if number not in plan.skipped
        )
        samples = {number: self._sampler.take(gradient) for number, gradient in gradients.items()}
        scale = float(self._clock.keep(self._target.gradient_scale(0)))
        losses, self._losses = self.losses, []
        sums = {}
        with np.errstate(all="ignore"):
            for number, sample in samples.items():
                values = np.abs(sample()).astype(float)
                spread = gradients[number].numel() / len(values)
                sums[number] = spread * np.array([np.count_nonzero(values), values @ values])
            sums = self._rank_sync.all_reduce(sums)
        parameters, names = self._target.parameters, self.names
        guard_state.read_density(
            {names[n]: (float(sums[n][0]), parameters[n].numel()) for n in sums}
        )
        # Another optimizer's gradients may still carry a scaler's factor.
        first = set(self._target.held_by(0))
        square = sum(float(sums[number][1]) for number in sums if number in first)
        guard_state.read_norm(step, math.sqrt(square) / scale, skipping=skipping)
        by_step = zip(*self._rank_sync.all_gather(losses), strict=False)
        guard_state.read_losses(
            step, [sum(each) / len(each) for each in by_step], skipping=skipping
        )
