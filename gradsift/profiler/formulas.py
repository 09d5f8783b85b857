"""The statistics of one parameter, from its elements or a sample of them. Pure.

`docs/profiling.md` says how to read them. A statistic that is undefined is left out.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradsift.records import MAGNITUDE_EDGES, Floats

_Elements = NDArray[Any]
# Over readings, which are fewer than steps.
_NOISE_DECAY = 0.9


def _dot(first: _Elements, second: _Elements) -> float:
    if first.dtype.kind == "c":
        first, second = first.view(np.float64), second.view(np.float64)
    # Not BLAS, whose threads would go on spinning beside torch's.
    return float(np.einsum("i,i", first, second))


@dataclass
class Noise:
    """Two gradients in a row share their signal, and differ by their noise."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, now: _Elements, last: _Elements) -> float | None:
        """Take in a pair, and give the signal-to-noise ratio so far."""
        difference = now - last
        signal, noise = _dot(now, last), _dot(difference, difference) / 2
        if not math.isfinite(signal + noise):
            return math.nan
        self.signal = _NOISE_DECAY * self.signal + signal
        self.noise = _NOISE_DECAY * self.noise + noise
        if not self.noise:
            return math.inf if self.signal else None
        return max(0.0, self.signal) / self.noise


def of_pair(now: _Elements, last: _Elements, noise: Noise) -> dict[str, float | None]:
    lengths = math.sqrt(_dot(now, now)) * math.sqrt(_dot(last, last))
    return {
        "cosine": min(max(_dot(now, last) / lengths, -1.0), 1.0) if lengths else None,
        "repeated": np.count_nonzero(np.abs(now - last) <= 0.01 * np.abs(last)) / len(now),
        "snr": noise.add(now, last),
    }


def of_update(
    gradient: _Elements, change: _Elements, size: int, weight_norm: float
) -> dict[str, float | None]:
    spread = size / len(change)
    pushed = gradient != 0
    count = np.count_nonzero(pushed)
    return {
        "density": count / len(gradient),
        "update_ratio": math.sqrt(_dot(change, change) * spread) / weight_norm
        if weight_norm
        else None,
        "loss_decrease": -_dot(gradient, change) * spread,
        "stuck": np.count_nonzero(pushed & (change == 0)) / count if count else None,
    }


def histogram(gradient: _Elements) -> Floats:
    """The share of elements in each bin of `MAGNITUDE_EDGES`. Those not finite are in none."""
    magnitudes = np.abs(gradient[np.isfinite(gradient)])
    bins = np.searchsorted(MAGNITUDE_EDGES[1:], magnitudes)
    return np.bincount(bins, minlength=len(MAGNITUDE_EDGES) - 1) / len(gradient)
