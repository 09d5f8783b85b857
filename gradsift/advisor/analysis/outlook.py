"""What a profile shows of the whole run that it is the start of."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gradsift.records import RunData

#: The share of a run that the benchmarks profile. It is assumed where a run's length is unknown.
USUALLY_PROFILED = 0.1
_FEWEST_RATES = 10
# The most that the rates may stray from a cosine, relative to their own spread.
_MISFIT = 0.05
# Where that cosine may end, relative to the peak. Below zero, the run's length is a little off.
_LOWEST_END, _HIGHEST_END = -0.15, 0.04


class Outlook(NamedTuple):
    """The two facts about the rest of a run that the estimate of harm goes by."""

    #: The share of the run that the profile covers.
    profiled: float
    #: Whether the learning rate is on a cosine that reaches zero as the run ends.
    anneals: bool

    @classmethod
    def of(cls, data: RunData, total_steps: int | None) -> Outlook:
        total = total_steps or data.info.steps / USUALLY_PROFILED
        return cls(data.info.steps / total, _anneals(data, total))


def _anneals(data: RunData, total: float) -> bool:
    steps, rates = np.array([(step.step, step.lr or 0.0) for step in data.steps]).T
    peak = int(rates.argmax())
    steps, rates = steps[peak:], rates[peak:]
    if len(rates) < _FEWEST_RATES or not rates[-1] < rates[0] < np.inf or steps[0] >= total:
        return False
    # Schedulers start their cosine at the first step, or after the warm-up.
    for start in (0, steps[0]):
        fallen = np.sin(np.pi / 2 * (steps - start) / (total - start)) ** 2
        slope, top = np.polyfit(fallen, rates, 1)
        fits = np.std(rates - slope * fallen) < _MISFIT * np.std(rates)
        if fits and _LOWEST_END < (top + slope) / top < _HIGHEST_END:
            return True
    return False
