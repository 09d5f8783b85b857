"""Decides which old steps a profile without an end keeps."""

from __future__ import annotations

import math

from gradsift.advisor.analysis.spikes import SpikeDetector
from gradsift.profiler.headline import Headline
from gradsift.records import DETAILED_STEPS, Thinning

#: The latest steps stay whole: at least so many, and up to twice as many.
LATEST = 1000
#: Between those and the first ones, at most so many stay, besides those near a spike.
MOST_BETWEEN = 2000
# So many steps before a spike show its usual level.
_BEFORE = 16


class Thinner:
    """Follows the stored steps, and now and then gives a new `Thinning`."""

    def __init__(self, first_step: int) -> None:
        self._start = first_step + DETAILED_STEPS
        self._detectors = {"loss": SpikeDetector("loss"), "gradient": SpikeDetector("gradient")}
        self._whole: list[tuple[int, int]] = []
        self._was_finite = True

    def add(self, step: int, headline: Headline) -> Thinning | None:
        values = {"loss": headline.loss, "gradient": headline.grad_norm}
        present = {name: value for name, value in values.items() if value is not None}
        spiking = [self._detectors[name].add(value) for name, value in present.items()]
        finite = all(map(math.isfinite, present.values()))
        if (finite and any(spiking)) or (self._was_finite and not finite):
            self._keep(step)
        self._was_finite = finite
        stop = step + 1 - LATEST
        if stop <= self._start or (stop - self._start) % LATEST:
            return None
        stride = 2 ** max(0, math.ceil(math.log2((stop - self._start) / MOST_BETWEEN)))
        return Thinning(self._start, stop, stride, tuple(self._whole)) if stride > 1 else None

    def _keep(self, step: int) -> None:
        """With the step after it, in which the run may be back."""
        first, last = step - _BEFORE, step + 1
        if self._whole and first <= self._whole[-1][1] + 1:
            first, _ = self._whole.pop()
        self._whole.append((first, last))
