"""Whether gradient clipping changed the gradients in a step, and the norm before it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradsift.attach.compat import shards
from gradsift.attach.device import tensors
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.tensors import Values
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
        self._calls: list[tuple[Clip, list[int], Values | None]] = []
        self._watch = ClipWatch(target, guarded, self._on_clip)

    def remove(self) -> None:
        self._watch.remove()

    def forget(self) -> None:
        self._calls = []

    def add_to(self, pending: PendingStep, *, in_backward: bool) -> None:
        for clip, numbers, norms in self._calls:
            size = self._size(clip, pending)
            pending.clipped.append(_norms_before(clip, size, numbers, norms))
            pending.jobs.append(_job(clip, size, partial=in_backward))
        self.forget()

    def _on_clip(self, clip: Clip) -> None:
        clock, numbers, norms = self._clock, clip.parameters, None
        lags = clock.lags
        size = clock.keep(clip.size) if lags else float(clip.size)
        kept = Clip(size, clock.keep(clip.limit), clip.by_norm, numbers, clip.order)
        # Clipping by a finite norm only scales the gradients, which spares reading them twice.
        if not self._target.sharded and (lags or _factor(kept, float(size)) is None):
            gradients = self._target.gradients(numbers)
            numbers, norms = [*gradients], tensors.norms([*gradients.values()], clock, exact=False)
        self._calls.append((kept, numbers, norms))
        self._tell(kept)

    def _size(self, clip: Clip, pending: PendingStep) -> Callable[[], float]:
        channel, order = self._channel, clip.order
        if channel is None or order is None:
            return lambda: float(clip.size)
        mine = np.array(channel.ranks) == channel.rank
        counts = math.isinf(order) or any(map(shards.is_first_copy, self._target.parameters))
        sizes = pending.share(lambda: np.where(mine, float(clip.size), 0.0), counts=counts)
        return lambda: float(np.linalg.norm(sizes(), order))


def _factor(clip: Clip, size: float) -> float | None:
    """What the call divides every gradient by. None if it does something else to them."""
    limit = float(clip.limit)
    if not math.isfinite(size) or limit <= 0:
        return None
    if clip.by_norm:
        return max(1.0, (size + _CLIP_EPSILON) / limit)
    return 1.0 if size <= limit else None


def _norms_before(
    clip: Clip, size: Callable[[], float], numbers: list[int], norms: Values | None
) -> NormsBefore:
    def before(after: Mapping[int, float]) -> dict[int, float]:
        if norms is not None:
            return dict(zip(numbers, norms().tolist(), strict=True))
        factor = _factor(clip, size())
        return {} if factor is None else {n: factor * after[n] for n in numbers if n in after}

    return before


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
