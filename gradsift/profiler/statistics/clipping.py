"""Whether gradient clipping changed the gradients in a step, and the norm before it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradsift.attach.compat import shards
from gradsift.attach.device.clock import Clock
from gradsift.attach.distributed.channel import RankChannel
from gradsift.attach.hooks.clipping import Clip, ClipWatch
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target


class ClipRecorder:
    """Records for each step whether clipping changed the gradients, and their norm before it."""

    def __init__(
        self, target: Target, clock: Clock, channel: RankChannel | None, guarded: Callable[..., Any]
    ) -> None:
        self._target = target
        self._clock = clock
        self._channel = channel
        self._calls: list[Clip] = []
        self._watch = ClipWatch(target, guarded, self._on_clip)

    def remove(self) -> None:
        self._watch.remove()

    def forget(self) -> None:
        self._calls = []

    def add_to(self, pending: PendingStep, *, in_backward: bool) -> None:
        for clip in self._calls:
            pending.jobs.append(_job(clip, self._size(clip, pending), partial=in_backward))
        self.forget()

    def _on_clip(self, clip: Clip) -> None:
        size, limit = self._clock.keep(clip.size), self._clock.keep(clip.limit)
        self._calls.append(clip._replace(size=size, limit=limit))

    def _size(self, clip: Clip, pending: PendingStep) -> Callable[[], float]:
        channel, order = self._channel, clip.order
        if channel is None or order is None:
            return lambda: float(clip.size)
        mine = np.array(channel.ranks) == channel.rank
        counts = math.isinf(order) or any(map(shards.is_first_copy, self._target.parameters))
        sizes = pending.share(lambda: np.where(mine, float(clip.size), 0.0), counts=counts)
        return lambda: float(np.linalg.norm(sizes(), order))


def _job(clip: Clip, read: Callable[[], float], *, partial: bool) -> Callable[[PendingStep], None]:
    """A `partial` clip is of one part of the gradient, and the norms of the parts add up."""

    def store(pending: PendingStep) -> None:
        size = read()
        pending.columns["clipped"] = size > float(clip.limit) or pending.columns.get(
            "clipped", False
        )
        if clip.by_norm:
            others = pending.columns.get("norm_before_clip", 0.0) if partial else 0.0
            pending.columns["norm_before_clip"] = math.hypot(size, others)

    return store
