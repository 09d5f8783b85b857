"""Notices two faults around a `GradScaler`: clipping before unscaling, and endless skipping."""

from __future__ import annotations

import functools
import statistics
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsFloat

from torch import Tensor
from torch.optim import Optimizer

from gradsift.attach.compat.optimizers import loss_scale
from gradsift.attach.compat.patches import UNSCALE
from gradsift.attach.graph.ops import Backward
from gradsift.attach.hooks.clipping import Clip
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.profiler.watches.base import Watch, WatchContext
from gradsift.profiler.watches.events import users_line
from gradsift.profiler.watches.origin.search import Origin
from gradsift.records import Event

# A scaler that starts at 65536 skips up to 16 updates while it finds its level.
_WINDOW, _MOST_SKIPPED = 40, 20
# A loop that scales its limit to match cuts the gradients by far less than this.
_CUT = 20
_CLIPPED_STEPS = 5


class _EarlyClip(NamedTuple):
    """A call that clipped gradients which still carried the scale."""

    clip: Clip
    scale: SupportsFloat
    line: str | None


class ScalerWatch(Watch):
    """A scaler unscales, or checks for overflow, once in each attempt to update."""

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        self._listener = self._target.error_handler.wrap(self._on_unscale)
        self._listening = False
        # The latest pass's scale, until the scaler has seen its gradients.
        self._scale: Tensor | None = None
        self._clip: _EarlyClip | None = None
        self._clipped_steps: list[int] = []
        self._first_step, self._attempts = self._step, 0
        # The step of each of the latest attempts.
        self._latest: deque[int] = deque(maxlen=_WINDOW)
        self._skipping: tuple[int, str | None] | None = None
        # Whether one more skipped update would be too many, and where the latest ones went wrong.
        self._suspect = False
        self._origin: Origin | None = None

    def on_backward(self, backward: Backward) -> Callable[[], None] | None:
        self._scale, self._clip = loss_scale(backward.roots[0]) if backward.roots else None, None
        if self._scale is not None and not self._listening:
            self._listening = True
            UNSCALE.listen(self._listener)
        return self._find_origin if self._suspect and self._origin is None else None

    def on_clip(self, clip: Clip) -> None:
        if self._scale is not None and "clip_before_unscale" not in self._events:
            self._clip = _EarlyClip(clip, self._clock.fetch(self._scale), users_line())

    def before_update(self, optimizer: int, pending: PendingStep) -> None:
        # With a scale left, the scaler took no part, so the loop has unscaled by hand.
        if self._clip is not None and self._scale is None:
            pending.jobs.append(functools.partial(self._judge, self._clip))
        self._clip = None

    def remove(self) -> None:
        UNSCALE.stop(self._listener)
        self._report_skipping()

    def _on_unscale(self, scaler: Any, optimizer: Optimizer, *_: Any, **__: Any) -> None:
        # A trainer may hand the scaler its own wrapper of the optimizer.
        ours = [optimizer.param_groups is one.param_groups for one in self._target.optimizers]
        if self._scale is None or not any(ours):
            return
        self._scale = None
        if not ours[0]:
            return
        self._context.origins.recent.forget()  # No update may come to do that.
        self._latest.append(self._step)
        skipped = len(self._latest) - 1 - (self._latest[-1] - self._latest[0])
        self._suspect = skipped >= _MOST_SKIPPED
        if self._skipping is None and not self._suspect:
            self._origin = None
        if self._skipping is None and skipped > _MOST_SKIPPED:
            self._skipping = statistics.mode(self._latest), users_line()
        if skipped > _MOST_SKIPPED:
            self._report_skipping()
        self._attempts += 1

    def _find_origin(self) -> None:
        origins = self._context.origins
        why = origins.why_impossible
        self._origin = Origin.of("unknown", why=why) if why else origins.find()

    def _report_skipping(self) -> None:
        if self._skipping is not None:
            step, line = self._skipping
            skipped = self._attempts - (self._step - self._first_step)
            numbers = {"attempts": float(self._attempts), "skipped": float(skipped)}
            layers, names = self._origin or ((), {})
            self._events.put(Event("scaler_skips", step, layers, line, numbers, names))

    def _judge(self, early: _EarlyClip, pending: PendingStep) -> None:
        scale, limit = float(early.scale), float(early.clip.limit)
        if scale < _CUT or not float(early.clip.size) > _CUT * limit:
            return
        self._clipped_steps.append(pending.step)
        if len(self._clipped_steps) == _CLIPPED_STEPS:
            numbers, first = {"scale": scale, "limit": limit}, self._clipped_steps[0]
            self._events.put(Event("clip_before_unscale", first, line=early.line, numbers=numbers))
