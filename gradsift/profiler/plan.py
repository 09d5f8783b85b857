"""What each level of `detail` measures at each step. Steps count from the profile's first."""

from __future__ import annotations

import enum
import math
import statistics
from typing import Literal

from gradsift.profiler.budget import Budget
from gradsift.records import DETAILED_STEPS, Step

Detail = Literal["light", "standard", "full"]

_READ_EVERY = 10
# A prime, so that timed steps do not fall in with evaluation or checkpoints.
_TIME_EVERY = 29
# The warm trace is at the first of its steps that the profile has. The last is in case it failed.
_EARLY_KERNELS, _WARM_KERNELS, _LAST_KERNELS = 1, (6, 4, 1), 105
# A profile of this length has a timed step after its warm trace, whose times that step needs.
_SURE_TO_BE_WARM = 8
# The warm trace may take the longest of this time, so many steps, and this share of the profile.
_KERNEL_MS, _KERNEL_STEPS, _KERNEL_SHARE = 750.0, 5, 0.03
_FIRST_ACTIVATIONS, _ACTIVATIONS_EVERY = (0, 14, 44), 100
# A power of two, so that these are among the steps that thinning keeps.
_LATER_ACTIVATIONS_EVERY = 512
# The first probe is early, as a loop may end long before `steps`.
_FIRST_PROBE, _PROBED_THRICE = 3, 30
# The first steps are measured densely, for the sake of short runs. They also show what that costs.
_OPENING = 50
# The share of the run that sampled statistics and timed steps may take before they are thinned.
_BUDGET = 0.05
_THINNEST = 10
# From each of these on, a profile that is over its budget takes them half as often. Wherever the
# loop ends after that, the later half of its steps has seven readings or more.
_HALVED_AT = (200, 400)


class Depth(enum.IntEnum):
    """How much a step reads. Each includes those before it."""

    NORMS = enum.auto()
    #: Keep the gradient, to compare the next step's with.
    KEEP = enum.auto()
    STATISTICS = enum.auto()
    HISTOGRAM = enum.auto()


class Tracing(enum.Enum):
    """What a traced step records."""

    #: Execution order and branches, with no times: the first step is a cold one.
    STRUCTURE = enum.auto()
    TIMINGS = enum.auto()
    #: Cold, and only for the sake of a loop that ends before the warm trace.
    EARLY_KERNELS = enum.auto()
    KERNELS = enum.auto()


class Plan:
    """Decides what each step of a profile measures, and measures less often if that is costly."""

    def __init__(self, detail: Detail, steps: int | None, *, may_thin: bool = True) -> None:
        """With no `steps`, it reads only norms and activations after the first thousand."""
        self._detailed = steps = steps or DETAILED_STEPS
        self._detail = detail
        self.budget = Budget(unlimited=detail == "full")
        self._warm_kernels = next((step for step in _WARM_KERNELS if step < steps), _EARLY_KERNELS)
        # A loop often ends before the default number of steps, but seldom before a chosen one.
        self._traces_early = not _SURE_TO_BE_WARM <= steps < DETAILED_STEPS
        self._may_thin = may_thin and detail == "standard"
        later = (steps // 5, steps - 1) if steps >= _PROBED_THRICE else ()
        self._probed = () if detail == "light" else (min(_FIRST_PROBE, steps - 1), *later)
        #: How many times rarer than usual the costly steps are.
        self._thinning = 1
        # The same, as far as short steps call for it. The budget leaves activations alone.
        self._least_thinning = 1
        self._observed = 0
        self._opening: list[Step] = []
        #: The first step whose forward pass the profile sees.
        self.first_traced = 0

    def start_anew(self, step: int) -> None:
        """Trace and probe a changed model from this step on, as a new one is from the first."""
        self.first_traced = step
        if self._probed:
            self._probed = (step + _FIRST_PROBE, *(one for one in self._probed[1:] if one > step))

    def depth(self, step: int) -> Depth:
        if self._detail == "light" or step >= self._detailed:
            return Depth.NORMS
        every = _READ_EVERY * self._thinning
        if step % (5 * every) == 0:
            return Depth.HISTOGRAM
        if self._detail == "full" or step < _READ_EVERY or step % every == 0:
            return Depth.STATISTICS
        return Depth.KEEP if step % every == every - 1 else Depth.NORMS

    def tracing(self, step: int) -> Tracing | None:
        if step >= self._detailed:
            return None
        step -= self.first_traced
        if step == 0:
            return Tracing.STRUCTURE
        if self._detail == "light":
            return None
        if step in (self._warm_kernels, _LAST_KERNELS):
            return Tracing.KERNELS
        if step == _EARLY_KERNELS and self._traces_early:
            return Tracing.EARLY_KERNELS
        timed = step % 5 == 2 if step < _OPENING else step % (_TIME_EVERY * self._thinning) == 14
        return Tracing.TIMINGS if timed else None

    def reads_activations(self, step: int) -> bool:
        """Never on a step that is timed or probed, which it would slow down."""
        if self._detail == "light" or self.probes(step):
            return False
        if step >= self._detailed:
            return (step - self._detailed) % _LATER_ACTIVATIONS_EVERY == 0
        if self.tracing(step) not in (None, Tracing.STRUCTURE):
            return False
        every = _ACTIVATIONS_EVERY * self._least_thinning
        return step - self.first_traced in _FIRST_ACTIVATIONS or step % every == every - 11

    def probes(self, step: int) -> bool:
        return step in self._probed and step < self._detailed

    def probes_left(self, step: int) -> int:
        """How many are planned from this step on."""
        return sum(one >= step for one in self._probed)

    def kernel_ms(self, tracing: Tracing) -> float:
        """The most that a trace of kernels may take."""
        unnoticed_ms = self.budget.unnoticed_ms
        if tracing is Tracing.EARLY_KERNELS:
            return unnoticed_ms
        steps = max(_KERNEL_STEPS, _KERNEL_SHARE * self._detailed)
        return max(unnoticed_ms, _KERNEL_MS, steps * self.budget.step_ms)

    def observe(self, step: Step) -> str | None:
        """Take in each step's cost. If short steps thin the rest of the run, say so."""
        self.budget.add(step)
        self._observed += 1
        if self._may_thin and self._observed in _HALVED_AT and self.budget.overdrawn:
            self._thinning = max(self._thinning, 2 << _HALVED_AT.index(self._observed))
        if not self._may_thin or len(self._opening) == _OPENING:
            return None
        self._opening.append(step)
        if len(self._opening) < _OPENING:
            return None
        settled = self._opening[_READ_EVERY:]
        step_ms = statistics.median(one.wall_ms - one.overhead_ms for one in settled)
        # Medians by place in the cycle of ten, so that one stall of the machine does not count.
        ms = [
            statistics.median(one.overhead_ms for one in settled[place::_READ_EVERY])
            for place in range(_READ_EVERY)
        ]
        # A step's readings are worked out at the start of the next. Place 5 reads only norms.
        reading, timing = ms[9] + ms[0] + ms[1] - 3 * ms[5], ms[2] + ms[3] - 2 * ms[5]
        cost = reading / _READ_EVERY + timing / _TIME_EVERY
        if cost <= _BUDGET * step_ms:
            return None
        self._thinning = min(_THINNEST, math.ceil(cost / _BUDGET / max(step_ms, 1e-6)))
        self._least_thinning = self._thinning
        return (
            f"Steps are short ({step_ms:.1f} ms), so after the first {_OPENING} the costly "
            f"statistics were thinned to one pair of steps in {_READ_EVERY * self._thinning}. "
            'Gradient norms are still from every step, and detail="full" reads everything.'
        )
