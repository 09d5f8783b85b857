"""The loss that each step's backward passes start from, whether or not the loop logs it."""

from __future__ import annotations

from typing import SupportsFloat

from gradsift.attach.compat import autograd, shards
from gradsift.attach.device.clock import Clock
from gradsift.attach.graph.ops import Backward
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.records import LOSS


class LossRecorder:
    """Records the loss of each step's last backward pass: a scaler may have voided the others."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._latest: SupportsFloat | None = None

    def on_backward(self, backward: Backward) -> None:
        if not autograd.in_backward() and (loss := backward.loss()) is not None:
            loss = shards.local(loss)
            if loss.is_cpu:
                self._latest = loss.item()
            else:
                self._latest = None if loss.is_meta else self._clock.fetch(loss)

    def add_to(self, pending: PendingStep) -> None:
        loss, self._latest = self._latest, None
        if loss is not None:
            pending.jobs.append(lambda done: done.row(LOSS, 1).set(0, float(loss)))
