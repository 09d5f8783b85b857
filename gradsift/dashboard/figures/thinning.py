"""Fewer points to draw, with every spike and every NaN still among them."""

from __future__ import annotations

import numpy as np

from gradsift.records import Flags, Floats, Integers

#: The two ends of a range of an axis.
Span = tuple[float, float]


def within(x: Integers | Floats, span: Span | None) -> slice:
    """The rows of a rising `x` in a zoomed range, and one on each side, to draw to the edges."""
    if span is None:
        return slice(None)
    first, last = np.searchsorted(x, span[0], "left"), np.searchsorted(x, span[1], "right")
    return slice(max(0, int(first) - 1), int(last) + 1)


def bins(steps: Integers, most: int) -> Integers:
    """The first row of each bin. Widths are powers of two, so a growing run keeps its bins."""
    if len(steps) <= most:
        return np.arange(len(steps))
    width = 1 << int((steps[-1] - steps[0]) // most).bit_length()
    return np.flatnonzero(np.diff((steps - steps[0]) // width, prepend=-1))


def extremes(values: Floats, starts: Integers, axis: int = 0) -> Floats:
    """Each bin's value furthest from zero. NaN only if all of them are."""
    high, low = np.fmax.reduceat(values, starts, axis), np.fmin.reduceat(values, starts, axis)
    return np.where(np.abs(low) > np.abs(high), low, high)


def kept(steps: Integers, values: Floats, most: int) -> Integers:
    """The rows of a line to draw: each bin's lowest, its highest, and one that is not finite."""
    if len(steps) <= most:
        return np.arange(len(steps))
    starts = bins(steps, most // 2)
    owners = np.arange(len(starts)).repeat(np.diff(starts, append=len(steps)))
    finite = np.where(np.isfinite(values), values, np.nan)
    wanted = [finite == pick.reduceat(finite, starts)[owners] for pick in (np.fmin, np.fmax)]
    firsts = [
        np.flatnonzero(flags)[np.unique(owners[flags], return_index=True)[1]]
        for flags in (*wanted, np.isnan(finite))
    ]
    return np.unique(np.concatenate(firsts))


def stretches(steps: Integers, flags: Flags, most: int = 64) -> list[tuple[int, int]]:
    """The first and last row of each run of flags. Near ones are joined, to bound their number."""
    rows = np.flatnonzero(flags)
    if not len(rows):
        return []
    apart = np.diff(rows) > max(1, len(steps) // most)
    return list(
        zip(rows[np.r_[True, apart]].tolist(), rows[np.r_[apart, True]].tolist(), strict=True)
    )
