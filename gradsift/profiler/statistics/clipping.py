"""Whether gradient clipping changed the gradients in a step, and the norm before it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from gradsift.attach.compat import shards
from gradsift.attach.device import tensors
from gradsift.attach.device.clock import Clock
from gradsift.attach.distributed.channel import RankChannel
from gradsift.attach.hooks.clipping import Clip, ClipWatch
from gradsift.attach.lifecycle.pending_step import NormsBefore, PendingStep
from gradsift.attach.model.target import Target

# What torch adds to the norm that it divides by.
_CLIP_EPSILON = 1e-6


class ClipRecorder:
    """Records for each step whether clipping changed the gradients, and their norm before it."""

    def __init__(
        self,
        target: Target,
        clock: Clock,
        channel: RankChannel | None,
        guarded: Callable[..., Any],
        on_clip: Callable[[Clip], None],
    ) -> None:
        self._target = target
        self._clock = clock
        self._channel = channel
        self._tell = on_clip
        self._calls: list[tuple[Clip, NormsBefore]] = []
        self._watch = ClipWatch(target, guarded, self._on_clip)

    def remove(self) -> None:
        self._watch.remove()

    def forget(self) -> None:
        self._calls = []

    def add_to(self, pending: PendingStep, *, in_backward: bool) -> None:
        for clip, before in self._calls:
            pending.clipped.append(before)
            pending.jobs.append(_job(clip, self._size(clip, pending), partial=in_backward))
        self.forget()

    def _on_clip(self, clip: Clip) -> None:
        size, limit = self._clock.keep(clip.size), self._clock.keep(clip.limit)
        kept = clip._replace(size=size, limit=limit, gradients={})
        self._calls.append((kept, self._norms_before(kept, clip.gradients)))
        self._tell(kept)

    def _norms_before(self, clip: Clip, gradients: dict[int, Tensor]) -> NormsBefore:
        """Clipping by a finite norm only scales the gradients, which spares reading them twice."""
        numbers = list(gradients)
        if self._target.sharded:  # Each rank has a part of the size.
            return lambda after: {}
        if self._clock.lags or not self._only_scales(clip):
            norms = tensors.norms([*gradients.values()], self._clock, exact=False)
            return lambda after: dict(zip(numbers, norms().tolist(), strict=True))
        factor = max(1.0, (float(clip.size) + _CLIP_EPSILON) / float(clip.limit))
        factor = factor if clip.by_norm else 1.0
        return lambda after: {n: factor * after[n] for n in numbers if n in after}

    @staticmethod
    def _only_scales(clip: Clip) -> bool:
        size, limit = float(clip.size), float(clip.limit)
        return math.isfinite(size) and limit > 0 and (clip.by_norm or size <= limit)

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
