"""Whether a profile shows that its loss is falling."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from gradsift.records import LOSS, Floats, Metric, RunData, Series, once_per_run
from gradsift.units import in_digits

_FEWEST = 15
# A difference counts from this many standard errors.
_CLEAR = 2.0
# A loss that cannot have fallen by this share of itself in a third of the profile has stalled.
_STALLED = 0.02


@once_per_run
def logged_values(data: RunData) -> dict[str, Series]:
    """Each value that the loop logged, as a series with one column."""
    by_name: dict[str, list[Metric]] = defaultdict(list)
    for metric in data.metrics:
        by_name[metric.name].append(metric)
    found = {}
    for name, metrics in by_name.items():
        steps, _, values = zip(*sorted(metrics), strict=True)
        column = np.array(values, float)[:, None]
        found[name] = Series(np.array(steps, np.int64), column, np.ones_like(column, bool))
    return found


def loss_curve(data: RunData) -> Series:
    """An applied run, and a profile by version 0.1.0, have only what their loops logged."""
    seen = data.series[LOSS]
    return seen if len(seen.steps) else logged_values(data).get("loss", seen)


def losses(data: RunData) -> Floats:
    values = loss_curve(data).values[:, 0]
    return values[np.isfinite(values)]


def diverged_at(data: RunData) -> int | None:
    """The step from which the loss is NaN or infinite to the end, if there is one."""
    curve = loss_curve(data)
    for_good = np.logical_and.accumulate(curve.nonfinite()[::-1, 0])[::-1]
    return int(curve.steps[for_good.argmax()]) if for_good.any() else None


def not_falling(values: Floats) -> str | None:
    """What these losses did instead, as a sentence. None if they fall, or are too few to tell."""
    if len(values) < _FEWEST:
        return None
    _, middle, last = np.array_split(values, 3)
    first = values[: max(5, len(values) // 10)]
    # From neighbouring steps, so that a trend does not count as noise.
    noise = float(np.median(np.abs(np.diff(values[-2 * len(last) :])))) / 0.954

    def error(part: Floats) -> float:
        """That of a difference between its median and the last third's."""
        return 1.253 * noise * math.sqrt(1 / len(part) + 1 / len(last))

    # Coming back down from an early blow-up is no progress.
    start = min(float(np.median(first)), float(values[:3].max()))
    before, end = float(np.median(middle)), float(np.median(last))
    if start - end <= _CLEAR * error(first):
        return (
            f"The loss is not clearly falling: it was {in_digits(start)} at the start of the "
            f"profile and {in_digits(end)} in its last third, and it varies by "
            f"{in_digits(noise, '.2g')} from step to step."
        )
    fall, margin = before - end, _CLEAR * error(middle)
    if fall <= margin and fall + margin <= _STALLED * abs(end):
        return (
            f"The loss has stopped falling: it was {in_digits(before)} in the middle third of the "
            f"profile, and {in_digits(end)} in the last."
        )
    return None
