"""Finds the steps at which the loss or the gradient's norm jumped far out of its usual range."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gradsift.advisor.analysis.layers import norms_before_clipping, total_norms, with_series_rows
from gradsift.records import LOSS, Floats, Integers, Row, RunData, once_per_run

Quantity = Literal["loss", "gradient"]

#: A value is judged by so many before it, and the usual level is the median of the last few.
HISTORY, _LEVEL, _FEWEST = 128, 16, 15
# A spike is this many times further above the level than any value in that history.
_BEYOND = 3
# Young transformers have gradients of ten times the usual norm that leave no mark on the loss.
_GRADIENT_RATIO, _GRADIENT_RATIO_ALONE = 10, 40
# One that has not come back after so many steps has set a new level.
_LONGEST = 100
# A leading layer has these shares of the largest rise and of the largest norm.
_LEADING_RISE, _LEADING_NORM = 0.3, 0.1
_MOST_LEADERS = 10


@dataclass(frozen=True)
class Jump:
    """How far one quantity rose."""

    usual: float
    peak: float


@dataclass(frozen=True)
class Spike:
    """A jump of the loss, of the norm of the whole gradient before clipping, or of both."""

    step: int
    loss: Jump | None
    gradient: Jump | None
    #: Those whose gradients rose most, in that order.
    layers: tuple[str, ...]
    #: The first step that was back in the usual range. None if there was none.
    recovered_at: int | None


class SpikeDetector:
    """Follows one quantity from step to step, in constant memory."""

    def __init__(self, quantity: Quantity) -> None:
        #: The usual value before the spike that is under way, if one is.
        self.usual: float | None = None
        #: Whether the latest spike ended by coming back.
        self.recovered = True
        self._is_loss = quantity == "loss"
        self._first: list[float] = []
        self._recent: deque[float] = deque(maxlen=_LEVEL)
        self._rises: deque[float] = deque(maxlen=HISTORY)
        self._length = 0

    def add(self, value: float) -> bool:
        """Whether this step is part of a spike."""
        if not math.isfinite(value):
            return self.usual is not None
        level = statistics.median(self._recent or [value])
        rise = value - level if self._is_loss else value / level if level else 1.0
        if self.usual is not None:
            self._length += 1
            self.recovered = rise <= max(self._rises)
            if not self.recovered and self._length < _LONGEST:
                return True
            self.usual = None
            if not self.recovered:
                self._recent.clear()
                rise = min(self._rises)
        elif len(self._rises) >= _FEWEST and self._is_spike(value, level, rise):
            self.usual, self.recovered, self._length = level, False, 0
            return True
        if len(self._first) < _LEVEL // 2:
            self._first.append(value)
        # A falling loss is always under its level, so its noise shows only from step to step.
        noise = abs(value - self._recent[-1]) if self._is_loss and self._recent else rise
        self._recent.append(value)
        self._rises.append(max(rise, noise))
        return False

    def _is_spike(self, value: float, level: float, rise: float) -> bool:
        if rise <= (0.2 * abs(level) if self._is_loss else _GRADIENT_RATIO):  # Nearly every step.
            return False
        # A model that has fitted its data swings widely around a tiny loss and a tiny norm.
        start = abs(statistics.median(self._first))
        large = rise > 0.5 * start - 2 * abs(level) if self._is_loss else value > start
        return large and rise > _BEYOND * max(self._rises)


class _Episode(NamedTuple):
    """A spike in one quantity."""

    step: int
    quantity: Quantity
    jump: Jump
    last: int
    recovered_at: int | None


@once_per_run
def spikes(data: RunData) -> list[Spike]:
    totals, measured = total_norms(data), data.series["grad_norm"].measured
    # The norm jumps when layers start to train.
    restarts = set(totals.steps[measured.argmax(axis=0)].tolist()) if len(measured) else set()
    episodes = list(_episodes("gradient", totals.steps, totals.values[:, 0], restarts))
    if data.model.optimizers == 1:  # Otherwise the steps' losses may be of different objectives.
        losses = data.series[LOSS]
        episodes += _episodes("loss", losses.steps, losses.values[:, 0], set())
    groups: list[list[_Episode]] = []
    for episode in sorted(episodes):
        if groups and episode.step <= max(one.last for one in groups[-1]) + 2:
            groups[-1].append(episode)
        else:
            groups.append([episode])
    merged = (_merged(group, data) for group in groups)
    return [
        one
        for one in merged
        if one.loss
        or (one.gradient and one.gradient.peak > _GRADIENT_RATIO_ALONE * one.gradient.usual)
    ]


def _episodes(
    quantity: Quantity, steps: Integers, values: Floats, restarts: set[int]
) -> Iterator[_Episode]:
    detector, current = SpikeDetector(quantity), None
    for step, value in zip(steps.tolist(), values.tolist(), strict=True):
        if step in restarts and current is None:
            detector = SpikeDetector(quantity)
        if detector.add(value):
            assert detector.usual is not None
            current = current or _Episode(step, quantity, Jump(detector.usual, value), step, None)
            peak = max(current.jump.peak, value)
            current = current._replace(jump=Jump(detector.usual, peak), last=step)
        elif current is not None:
            yield current._replace(recovered_at=step if detector.recovered else None)
            current = None
    if current is not None:
        yield current


def _merged(group: list[_Episode], data: RunData) -> Spike:
    def jump(quantity: Quantity) -> Jump | None:
        jumps = [one.jump for one in group if one.quantity == quantity]
        return Jump(jumps[0].usual, max(one.peak for one in jumps)) if jumps else None

    ends = [one.recovered_at for one in group]
    recovered_at = None if None in ends else max(end or 0 for end in ends)
    step = group[0].step
    leaders = rises.leaders() if (rises := rises_at(data, step)) else ()
    return Spike(step, jump("loss"), jump("gradient"), leaders, recovered_at)


@dataclass(frozen=True)
class Rises:
    """Each layer's gradient norm at one step, before clipping, beside its usual one."""

    layers: tuple[str, ...]
    now: Row
    #: The median over the steps just before. Zero for a layer that had no gradient in most.
    usual: Floats

    def broken(self) -> tuple[str, ...]:
        """Those whose gradient is NaN or infinite, the nearest to the loss first."""
        columns = np.flatnonzero(self.now.measured & ~np.isfinite(self.now.values))
        return tuple(self.layers[column] for column in columns[::-1])

    def leaders(self) -> tuple[str, ...]:
        """Those whose gradients rose most, in that order."""
        now = np.nan_to_num(self.now.values)
        large = (now >= _LEADING_NORM * now.max()) & (self.usual > 0)
        with np.errstate(over="ignore"):
            rises = np.divide(now, self.usual, out=np.zeros_like(now), where=large)
        leading = np.flatnonzero((rises >= _LEADING_RISE * rises.max()) & (rises > 2))
        ordered = sorted(leading.tolist(), key=lambda column: -rises[column])
        return tuple(self.layers[column] for column in ordered[:_MOST_LEADERS])


def rises_at(data: RunData, step: int) -> Rises | None:
    """None if that step has no gradient norms."""

    def latest(steps: Integers) -> slice:
        end = int(np.searchsorted(steps, step, "right"))
        return slice(max(0, end - 1 - _LEVEL), end)

    norms = norms_before_clipping(with_series_rows(data, latest))
    if not len(norms.steps) or norms.steps[-1] != step:
        return None
    before = np.nan_to_num(norms.values[:-1], posinf=0)
    usual = np.median(before, axis=0) if len(before) else np.zeros(before.shape[1])
    now = Row(norms.values[-1], norms.measured[-1])
    return Rises(tuple(data.model.columns_by_layer()), now, usual)
