"""Statistics of the gradient's norm."""

from __future__ import annotations

import math

import numpy as np

from gradsift.records import NORM_DECAY, Floats, Integers, RunData, Series
from gradsift.statistics.base import DerivedStatistic, Groups, Measurement, NormStatistic
from gradsift.statistics.combining import L2Norm
from gradsift.statistics.inputs import Norms
from gradsift.statistics.labels import Labels, Threshold


class MovingAverage:
    """An exponential moving average for each parameter.

    It starts at its first value. A value that is not finite leaves it as it was.
    """

    def __init__(self, parameter_count: int) -> None:
        self.values = np.full(parameter_count, np.nan)

    def restart(self, parameter_count: int, parameters: Integers) -> None:
        added = parameter_count - len(self.values)
        self.values = np.pad(self.values, (0, added), constant_values=np.nan)
        self.values[parameters] = np.nan

    def add(self, parameters: Integers, values: Floats) -> None:
        old = self.values[parameters]
        new = NORM_DECAY * old + (1 - NORM_DECAY) * values
        if not math.isfinite(sum(new.tolist())):
            new = np.where(np.isfinite(values), np.where(np.isnan(old), values, new), old)
        self.values[parameters] = new


class GradientNorm(NormStatistic):
    """The L2 norm of the gradient that the optimizer is given."""

    name = "grad_norm"
    combine = L2Norm()
    labels = Labels(
        title="Gradient norm",
        description="The L2 norm of the gradient. A dark row is a layer that gets little gradient, "
        "and a bright column is a spike.",
        unit="L2 norm",
    )

    def measure(self, norms: Norms) -> Measurement:
        return Measurement(norms.values)


class NormBeforeClipping(NormStatistic):
    """The L2 norm of the gradient as the backward pass left it, in a loop that clips it."""

    name = "grad_norm_before_clip"
    combine = L2Norm()
    labels = Labels(
        title="Norm before clipping",
        description="The L2 norm of the gradient before the loop clipped it. Clipping hides a "
        "spike, and spreads a NaN to every layer. It is measured only in a loop that clips.",
        unit="L2 norm",
    )

    def measure(self, norms: Norms) -> Measurement:
        if not norms.before_clip:
            return Measurement(norms.values, False)
        found = [norms.before_clip.get(number) for number in norms.parameters.tolist()]
        defined = None not in found or np.array([one is not None for one in found])
        return Measurement(np.array(found, float), defined)


class AverageGradientNorm(NormStatistic):
    """The moving average of the gradient norm."""

    name = "grad_norm_ema"
    combine = L2Norm()
    labels = Labels(
        title="Average gradient norm",
        description="A moving average of the gradient norm, over about 100 steps.",
        unit="L2 norm",
    )

    def __init__(self, parameter_count: int) -> None:
        self._average = MovingAverage(parameter_count)

    def restart(self, parameter_count: int, parameters: Integers) -> None:
        super().restart(parameter_count, parameters)
        self._average.restart(parameter_count, parameters)

    def measure(self, norms: Norms) -> Measurement:
        self._average.add(norms.parameters, norms.values)
        return Measurement(self._average.values[norms.parameters])


class RelativeNorm(DerivedStatistic):
    """The gradient norm over its moving average, which the `magnitude` rule goes by."""

    name = "relative_norm"
    labels = Labels(
        title="Norm over its average",
        description="The gradient norm divided by its moving average. A policy's magnitude rule "
        "skips a layer after a step in which this is low.",
        unit="ratio",
        threshold=Threshold("under", 0.01, "negligible"),
    )

    @classmethod
    def by_group(cls, data: RunData, groups: Groups) -> Series:
        norms = GradientNorm.by_group(data, groups)
        averages = AverageGradientNorm.by_group(data, groups)
        measured = norms.measured & (averages.values > 0)
        with np.errstate(all="ignore"):
            ratios = np.where(measured, norms.values / averages.values, np.nan)
        return Series(norms.steps, ratios, measured)
