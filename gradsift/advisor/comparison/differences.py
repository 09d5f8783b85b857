"""Whether a difference in quality stands out from the noise between seeds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradsift.advisor.comparison.outcomes import mean
from gradsift.records import Mode
from gradsift.units import in_digits

# How often a policy that equals its control is called better. At this level, three seeds still
# find a lead of three standard deviations 88% of the time.
_FALSE_LEADS = 0.04


@dataclass(frozen=True)
class Difference:
    """The policy's metric minus another run's."""

    mean: float
    #: The standard deviation of the paired differences. None if there is one, or one is not finite.
    deviation: float | None
    pairs: int
    over: Literal["seeds"] = "seeds"
    #: 1 if the policy is clearly better, -1 if it is clearly worse, and otherwise 0.
    side: int = 0
    #: How many of the policy's runs, and how many of the others, ended at NaN or infinity.
    diverged: tuple[int, int] = (0, 0)

    def __str__(self) -> str:
        if any(self.diverged):
            return "an unknown amount, as a run diverged"
        gap = in_digits(self.mean, "+.3g")
        if self.deviation is None:
            return f"{gap} (one seed)"
        return f"{gap} ± {in_digits(self.deviation, '.2g')} (over {self.pairs} seeds)"


def difference(ours: Sequence[float], theirs: Sequence[float], mode: Mode) -> Difference:
    """A one-sided paired t-test in each direction."""
    gaps = [one - other for one, other in zip(ours, theirs, strict=True)]
    gap, pairs = mean(gaps), len(gaps)
    here, there = (sum(not math.isfinite(value) for value in arm) for arm in (ours, theirs))
    if here or there:  # A control that diverged says nothing in the policy's favour.
        return Difference(gap, None, pairs, side=-(here > there), diverged=(here, there))
    if pairs == 1:
        return Difference(gap, None, pairs)
    deviation = statistics.stdev(gaps)
    # Two accuracies often differ by the same count, which says nothing about their noise.
    unknown_noise = pairs == 2 and math.isclose(*gaps, rel_tol=1e-4)
    t = abs(gap) * math.sqrt(pairs) / deviation if deviation else math.inf
    clear = gap != 0 and not unknown_noise and t_tail(t, pairs - 1) < _FALSE_LEADS
    side = 1 if (gap < 0) == (mode == "min") else -1
    return Difference(gap, deviation, pairs, side=side if clear else 0)


def rank(against_control: Difference, mode: Mode) -> tuple[int, float]:
    """Sorts policies from the best: by their verdicts, and then by their leads."""
    lag = against_control.mean if mode == "min" else -against_control.mean
    return -against_control.side, lag if math.isfinite(lag) else math.inf


def t_tail(t: float, degrees: int) -> float:
    """The chance that Student's t exceeds `t`, by its finite series in the angle."""
    angle = math.atan(t / math.sqrt(degrees))
    odd = degrees % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    within = math.sin(angle) * total
    return (1 - (2 / math.pi * (angle + within) if odd else within)) / 2
