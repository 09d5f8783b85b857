"""The statistics of parameters, from their elements or samples of them. Pure.

The parameters' elements stand one after another in flat arrays, so that many small parameters
cost no more than one large one. `docs/profiling.md` says how to read the results.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradsift.records import MAGNITUDE_BINS, MAGNITUDE_EDGES, Flags, Floats

Elements = NDArray[Any]
# Over readings, which are fewer than steps.
_NOISE_DECAY = 0.9


class Result(NamedTuple):
    values: Floats
    #: False where the statistic has no meaning, as a zero vector's cosine has none.
    defined: Flags | bool = True


class Segments:
    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = np.array(lengths)
        self.starts = self.lengths.cumsum() - self.lengths

    def sum(self, elements: Elements) -> Floats:
        return np.add.reduceat(elements, self.starts, dtype=float)

    def dot(self, first: Elements, second: Elements) -> Floats:
        return self.sum((first * second.conj()).real)


def of_update(
    parts: Segments, gradient: Elements, before: Elements, after: Elements, sizes: Floats
) -> dict[str, Result]:
    spread = sizes / parts.lengths
    change = after - before
    pushed = gradient != 0
    count, weight = parts.sum(pushed), parts.dot(before, before)
    return {
        "weight_norm": Result(np.sqrt(weight * spread)),
        "density": Result(count / parts.lengths),
        "update_ratio": Result(np.sqrt(parts.dot(change, change) / weight), weight != 0),
        "loss_decrease": Result(-parts.dot(gradient, change) * spread),
        "stuck": Result(parts.sum(pushed & (change == 0)) / count, count != 0),
    }


def of_pair(
    parts: Segments, now: Elements, last: Elements, sums: Floats
) -> tuple[dict[str, Result], Floats]:
    """Also takes the running sums of signal and of noise, and gives the new ones.

    Two gradients in a row share their signal, and differ by their noise.
    """
    distance = np.abs(now - last)
    product = parts.dot(now, last)
    lengths = np.sqrt(parts.dot(now, now)) * np.sqrt(parts.dot(last, last))
    signal, noise = newer = _NOISE_DECAY * sums + [product, parts.dot(distance, distance) / 2]
    found = {
        "cosine": Result(np.clip(product / lengths, -1, 1), lengths != 0),
        "repeated": Result(parts.sum(distance <= 0.01 * np.abs(last)) / parts.lengths),
        "snr": Result(np.maximum(signal, 0) / noise, (signal != 0) | (noise != 0)),
    }
    return found, np.where(np.isfinite(signal + noise), newer, sums)


def histograms(parts: Segments, gradient: Elements) -> Floats:
    """A row of shares for each parameter. An element that is not finite is in no bin."""
    finite = np.isfinite(gradient)
    bins = np.searchsorted(MAGNITUDE_EDGES[1:], np.abs(gradient[finite]))
    rows = np.arange(len(parts.lengths)).repeat(parts.lengths)[finite]
    counts = np.bincount(
        rows * MAGNITUDE_BINS + bins, minlength=len(parts.lengths) * MAGNITUDE_BINS
    )
    return counts.reshape(-1, MAGNITUDE_BINS) / parts.lengths[:, None]
