"""Checks of the learning rate and its schedule."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradsift.advisor.analysis.layers import (
    by_layer,
    medians,
    rate_still_rising,
    representative_steps,
)
from gradsift.advisor.analysis.loss_trend import losses
from gradsift.advisor.findings.check import Observation, check
from gradsift.advisor.findings.run_statistics import FlaggedLayers, RunStatistics
from gradsift.units import in_digits

_FEWEST_STEPS = 50
# A rate under this share of its peak has ended. Two decays by a tenth each leave it above that.
_ENDED = 0.005
# A step's change of the weights over their norm. Fine-tunes rightly take far smaller steps.
_TOO_SMALL, _TOO_SMALL_IF_PRETRAINED = 3e-5, 1e-6
_USUAL_RATIO = 1e-3
# A loss that fell by this share of itself shows that the rate is enough to learn something.
_LEARNT = 0.05
_PER_EPOCH = (
    "That happens when a schedule's length is in epochs, but `scheduler.step()` is called after "
    "every batch."
)


@check("The learning-rate schedule ends too early", statistic="lr", also="update_ratio")
def schedule_too_short(run: RunStatistics) -> Iterator[Observation]:
    steps, rates = np.array([(step.step, step.lr or 0.0) for step in run.data.steps]).T
    if len(steps) < _FEWEST_STEPS or not 0 < (peak := rates.max()) < np.inf:
        return
    low = (rates < _ENDED * peak) & np.logical_or.accumulate(rates > peak / 2)
    for_good = np.logical_and.accumulate(low[::-1])[::-1]
    first, last = int(steps[for_good.argmax()]), int(steps[-1])
    if for_good.any() and last - first > first - steps[0]:
        yield Observation(
            "warning",
            f"The learning rate fell from {peak:.2g} to under {_ENDED:.1%} of that by step "
            f"{first}, and training went on at that rate to step {last}. {_PER_EPOCH}",
            "Give the scheduler the run's length in optimizer steps, or call `scheduler.step()` "
            "once in each epoch.",
            FlaggedLayers((), first),
        )
    # A cosine that is stepped past its end climbs back as smoothly as it fell. A restart jumps.
    ends = np.flatnonzero(low[1:] & ~low[:-1]) + 1
    if not for_good.all() and len(ends) > 1 and _is_cosine(steps, rates / peak, int(ends[0])):
        yield Observation(
            "warning",
            f"The learning rate's cosine reached zero at about step {steps[ends[0]]:.0f}, climbed "
            f"back to {peak:.2g}, and has reached zero {len(ends)} times in all. {_PER_EPOCH}",
            "Set the scheduler's `T_max` to the run's length in optimizer steps, or call "
            "`scheduler.step()` once in each epoch.",
            FlaggedLayers((), int(steps[ends[0]])),
        )


def _is_cosine(steps: np.ndarray, shares: np.ndarray, first_low: int) -> bool:
    """Whether the rate follows one cosine from the first step, through its zero and on."""
    bottom = first_low + int(np.argmax(np.diff(shares[first_low:], append=np.inf) > 0))
    length = steps[bottom] - steps[0]
    span = steps <= steps[0] + 2 * length
    expected = np.cos(np.pi / 2 * (steps[span] - steps[0]) / length) ** 2
    return bool(np.abs(shares[span] - expected).max() < 0.05)


@check("The learning rate is too low to learn", statistic="update_ratio", also="loss")
def rate_too_low(run: RunStatistics) -> Iterator[Observation]:
    data = run.data
    trained = np.flatnonzero(run.got_gradient).tolist()
    if len(data.steps) < _FEWEST_STEPS or rate_still_rising(data) or not trained:
        return
    ratios = by_layer(data, "update_ratio", [trained])
    [ratio] = medians(ratios.values[representative_steps(data, ratios)])
    pretrained = any(parameter.trained for parameter in data.model.parameters)
    limit = _TOO_SMALL_IF_PRETRAINED if pretrained else _TOO_SMALL
    rate = max(step.lr or 0.0 for step in data.steps)
    # A model that has converged, or that gets no gradient, takes small steps at any rate.
    if ratio is None or ratio >= limit or rate > _USUAL_RATIO / 10:
        return
    values = losses(data)
    if len(values) < _FEWEST_STEPS:
        return
    start, _, end = (float(np.median(part)) for part in np.array_split(values, 3))
    if start - end < _LEARNT * abs(start):
        yield Observation(
            "warning",
            f"The loss was {in_digits(start)} in the first third of the profile, and "
            f"{in_digits(end)} in the last. "
            f"At a learning rate of {rate:.2g}, a typical step changes the weights by "
            f"{ratio:.1g} of their norm. About {_USUAL_RATIO:g} is usual from scratch, and a tenth "
            "of that in a fine-tune.",
            "Raise the optimizer's `lr`, by a factor of ten at a time, until the loss falls.",
        )
