"""The statistics of each parameter's gradient and update. They need only numpy.

To add one, write a subclass of one of the classes in `base.py`, and list it in `STATISTICS`. The
profiler, the `gradients` table and the dashboard all follow that list.
"""

from __future__ import annotations

from gradsift.statistics import norms, pairs, updates
from gradsift.statistics.base import MeasuredStatistic, Statistic

#: In the order of the table's columns, which is public: add new ones at the end.
STATISTICS: list[type[Statistic]] = [
    norms.GradientNorm,
    norms.AverageGradientNorm,
    norms.RelativeNorm,
    updates.WeightNorm,
    pairs.Cosine,
    updates.UpdateRatio,
    updates.Density,
    updates.LossDecrease,
    pairs.RepeatedElements,
    updates.StuckElements,
    updates.FisherInformation,
    pairs.SignalToNoise,
    norms.NormBeforeClipping,
]


def named(name: str) -> type[Statistic]:
    return {statistic.name: statistic for statistic in STATISTICS}[name]


def stored() -> list[type[MeasuredStatistic]]:
    """The statistics that the profiler measures and stores, rather than derives from others."""
    return [statistic for statistic in STATISTICS if issubclass(statistic, MeasuredStatistic)]
