"""Statistics that compare the gradients of two consecutive steps."""

from __future__ import annotations

import numpy as np

from gradsift.records import Integers
from gradsift.statistics.base import Measurement, PairStatistic
from gradsift.statistics.combining import MeanOverElements, MeanWeightedBy
from gradsift.statistics.inputs import GradientPair
from gradsift.statistics.labels import Labels, Threshold

# From one measured pair to the next, of which there are fewer than steps.
_NOISE_DECAY = 0.9


class Cosine(PairStatistic):
    """The cosine similarity of a gradient and the one before it."""

    name = "cosine"
    combine = MeanWeightedBy("grad_norm")
    labels = Labels(
        title="Cosine",
        description="The cosine similarity of each gradient with the previous step's. Near 1, the "
        "gradient repeats itself. Near −1, it oscillates.",
        unit="cosine",
        span=(-1, 1),
        threshold=Threshold("over", 0.9, "redundant"),
    )

    def measure(self, pair: GradientPair) -> Measurement:
        current, previous = (np.sqrt(pair.dot(g, g)) for g in (pair.current, pair.previous))
        norms = current * previous
        return Measurement(np.clip(pair.product / norms, -1, 1), norms != 0)


class RepeatedElements(PairStatistic):
    """The share of the elements that are within 1% of their previous gradient."""

    name = "repeated"
    combine = MeanOverElements()
    labels = Labels(
        title="Repeated elements",
        description="The share of the gradient's elements that are within 1% of their value in the "
        "previous step.",
        unit="share",
        span=(0, 1),
    )

    def measure(self, pair: GradientPair) -> Measurement:
        return Measurement(pair.mean(pair.distance <= 0.01 * np.abs(pair.previous)))


class SignalToNoise(PairStatistic):
    """The gradient's signal-to-noise ratio, from decaying sums over the measured pairs.

    Two gradients in a row share their signal, and differ by their noise.
    """

    name = "snr"
    combine = MeanWeightedBy("grad_norm")
    labels = Labels(
        title="Signal to noise",
        description="What the gradients of consecutive batches have in common, divided by how much "
        "they differ.",
        unit="ratio",
        threshold=Threshold("under", 1, "mostly noise"),
    )

    def __init__(self, parameter_count: int) -> None:
        self._sums = np.zeros((2, parameter_count))

    def restart(self, parameter_count: int, parameters: Integers) -> None:
        super().restart(parameter_count, parameters)
        self._sums = np.pad(self._sums, [(0, 0), (0, parameter_count - self._sums.shape[1])])
        self._sums[:, parameters] = 0

    def measure(self, pair: GradientPair) -> Measurement:
        old = self._sums[:, pair.parameters]
        latest = [pair.product, pair.dot(pair.distance, pair.distance) / 2]
        signal, noise = new = _NOISE_DECAY * old + latest
        self._sums[:, pair.parameters] = np.where(np.isfinite(signal + noise), new, old)
        return Measurement(np.maximum(signal, 0) / noise, (signal != 0) | (noise != 0))
