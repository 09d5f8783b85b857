"""Statistics of one step's gradient and of the update that the optimizer made from it."""

from __future__ import annotations

import numpy as np

from gradsift.records import Integers
from gradsift.statistics.base import Measurement, UpdateStatistic
from gradsift.statistics.combining import L2Norm, MeanOverElements, RatioTo, Sum
from gradsift.statistics.inputs import Norms, Update
from gradsift.statistics.labels import Labels, Threshold
from gradsift.statistics.norms import MovingAverage


class WeightNorm(UpdateStatistic):
    """The L2 norm of the weight before the update."""

    name = "weight_norm"
    combine = L2Norm()
    labels = Labels(
        title="Weight norm",
        description="The L2 norm of the weights before the step.",
        unit="L2 norm",
    )

    def measure(self, update: Update) -> Measurement:
        return Measurement(np.sqrt(update.weight_squares * update.sample_factor))


class UpdateRatio(UpdateStatistic):
    """The norm of the weight's actual change, over the weight's norm."""

    name = "update_ratio"
    combine = RatioTo("weight_norm")
    labels = Labels(
        title="Update ratio",
        description="The norm of a step's change to the weights, divided by the norm of the "
        "weights. About 0.001 is usual.",
        unit="ratio",
        threshold=Threshold("under", 1e-4, "nearly frozen"),
    )

    def measure(self, update: Update) -> Measurement:
        squares = update.dot(update.change, update.change)
        return Measurement(np.sqrt(squares / update.weight_squares), update.weight_squares != 0)


class Density(UpdateStatistic):
    """The share of the gradient's elements that are not zero."""

    name = "density"
    combine = MeanOverElements()
    labels = Labels(
        title="Density",
        description="The share of the gradient's elements that are not zero.",
        unit="share",
        span=(0, 1),
        threshold=Threshold("under", 0.05, "sparse"),
    )

    def measure(self, update: Update) -> Measurement:
        return Measurement(update.nonzero_count / update.lengths)


class LossDecrease(UpdateStatistic):
    """The first-order decrease of the loss that the parameter's update brought."""

    name = "loss_decrease"
    combine = Sum()
    labels = Labels(
        title="Loss decrease",
        description="How much a layer's update lowered the loss, estimated from the gradient and "
        "the change in the weights. A dark row is a layer that contributes little.",
        unit="loss",
    )

    def measure(self, update: Update) -> Measurement:
        return Measurement(-update.dot(update.gradient, update.change) * update.sample_factor)


class StuckElements(UpdateStatistic):
    """The share of the elements with a gradient whose weight did not change."""

    name = "stuck"
    combine = MeanOverElements()
    labels = Labels(
        title="Stuck elements",
        description="The share of the weights with a nonzero gradient that did not change, usually "
        "because the update was rounded away.",
        unit="share",
        span=(0, 1),
        threshold=Threshold("over", 0.5, "mostly stuck"),
    )

    def measure(self, update: Update) -> Measurement:
        stuck = update.sum(update.nonzero & (update.change == 0))
        return Measurement(stuck / update.nonzero_count, update.nonzero_count != 0)


class FisherInformation(UpdateStatistic):
    """The diagonal empirical Fisher information, averaged over the elements."""

    name = "fisher"
    combine = MeanOverElements()
    labels = Labels(
        title="Fisher information",
        description="The squared gradient, averaged over a layer's elements and over recent steps. "
        "The loss is least sensitive to the layers in which it is lowest.",
        unit="mean square",
    )

    def __init__(self, parameter_count: int) -> None:
        self._squared_norm = MovingAverage(parameter_count)

    def restart(self, parameter_count: int, parameters: Integers) -> None:
        super().restart(parameter_count, parameters)
        self._squared_norm.restart(parameter_count, parameters)

    def track(self, norms: Norms) -> None:
        self._squared_norm.add(norms.parameters, norms.values**2)

    def measure(self, update: Update) -> Measurement:
        return Measurement(self._squared_norm.values[update.parameters] / update.sizes)
