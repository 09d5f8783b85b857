"""Notices the first step whose gradients are NaN or infinite, and has its origin looked for."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradsift.attach.compat import autograd
from gradsift.attach.compat.optimizers import loss_scale
from gradsift.attach.graph.ops import Backward
from gradsift.attach.hooks.clipping import Clip
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.profiler.watches.base import Watch, WatchContext
from gradsift.profiler.watches.origin.search import Origin
from gradsift.records import LOSS, Event

# A loop that scales its loss by hand overflows now and then, and skips those updates.
_MOST_SEARCHES_AT_CLIPS = 3
_TOO_LATE = "it showed only once the weights had been updated, too late to repeat the step"


class NonFiniteWatch(Watch):
    """Reads only numbers that a step has anyway: the loss, the clipping's norm and our own norms.

    Under a gradient scaler it leaves the search to `ScalerWatch`, as a skipped update does no harm.
    """

    def __init__(self, context: WatchContext) -> None:
        super().__init__(context)
        self._origins = context.origins
        self._recent = context.origins.recent
        self._done = self._scaled = self._looks = False
        # Whether the update under way is known to have finite gradients, also before clipping.
        self._finite = self._clips_finite = False
        # What was found before clipping spread it. It counts only if an update follows.
        self._origin: Origin | None = None
        self._searches = 0

    def begin_step(self, step: int) -> None:
        self._looks = not self._done and self._origins.why_impossible is None
        if self._looks:
            self._recent.listen()

    def on_backward(self, backward: Backward) -> Callable[[], None] | None:
        self._recent.stop()
        # The model may have moved to a device since the step began.
        self._looks = self._looks and not self._origins.would_wait
        if not self._looks:
            return None
        self._origin, self._clips_finite = None, True
        self._scaled = bool(backward.roots) and loss_scale(backward.roots[0]) is not None
        self._origins.read_loss(backward)
        return self._after_backward

    def on_clip(self, clip: Clip) -> None:
        if self._may_search() and not math.isfinite(clip.size):
            self._clips_finite = False
            if self._origin is None and self._searches < _MOST_SEARCHES_AT_CLIPS:
                self._searches += 1
                self._origin = self._origins.find()

    def before_update(self, optimizer: int, pending: PendingStep) -> None:
        self._finite = False
        if self._origin is None and self._may_search():
            if math.isfinite(sum(self._context.norms().tolist())):
                self._finite = self._clips_finite
            else:
                self._origin = self._origins.find()
        if self._origin is not None:
            self._report(self._origin, pending.step, self._origins.loss_is_nonfinite)
        self._recent.forget()
        self._origins.loss_is_nonfinite = False

    def after_update(self, optimizer: int, pending: PendingStep) -> None:
        self._origins.updated.add(optimizer)
        pending.overhead_s += self._recent.spent_s
        self._recent.spent_s = 0.0
        if not self._done and not self._finite:
            # After all of the step's other jobs, which store the norms and the loss.
            pending.jobs.append(lambda done: done.jobs.append(self._judge))

    def on_model_changed(self) -> None:
        self._recent.on_model_changed()

    def remove(self) -> None:
        self._recent.stop()
        self._recent.forget()

    def _may_search(self) -> bool:
        return self._looks and not self._scaled and not autograd.in_backward()

    def _after_backward(self) -> None:
        # The loop may skip this update, or stop, so this does not wait for one.
        wanted = self._origins.loss_is_nonfinite and self._may_search()
        if wanted and (origin := self._origins.find()) is not None:
            self._report(origin, self._step, loss_is_nonfinite=True)
        if not self._done:
            self._recent.listen()

    def _judge(self, done: PendingStep) -> None:
        """With the step's stored values, which never makes the loop wait."""
        rows = [done.series.get(name) for name in ("grad_norm", "grad_norm_before_clip")]
        if self._done or all(np.isfinite(row.values[row.measured]).all() for row in rows if row):
            return
        why = self._origins.why_impossible or _TOO_LATE
        loss = done.series.get(LOSS)
        spoilt = None if loss is None else not math.isfinite(loss.values[0])
        self._report(Origin.of("unknown", why=why), done.step, spoilt)

    def _report(self, origin: Origin, step: int, loss_is_nonfinite: bool | None) -> None:
        self._done, self._looks, self._origin = True, False, None
        self.remove()
        numbers = {} if loss_is_nonfinite is None else {"finite_loss": float(not loss_is_nonfinite)}
        step -= origin.names["arose"] == "update"
        self._events.put(Event("nonfinite", step, origin.layers, None, numbers, origin.names))
