"""Checks of what the optimizer does to the weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradsift.advisor.analysis.layers import rate_still_rising
from gradsift.advisor.findings.check import Observation, check
from gradsift.advisor.findings.run_statistics import FlaggedLayers, RunStatistics
from gradsift.records import Series, some_of

# Under this, float32 rounds most of an update away. A healthy fine-tune can be near 1e-6.
_TINY_RATIO = 1e-8
_STUCK_SHARE = 0.5
_LARGE_RATIO = 0.1
# Adam's first updates are its largest, and fresh weights are small.
_LARGE_RATIO_AT_FIRST, _FIRST_STEPS = 0.25, 20
_WINDOW = 5
_NEARLY_ZERO = 1e-4


@check("Parameters missing from the optimizer", statistic="modules")
def not_in_optimizer(run: RunStatistics) -> Iterator[Observation]:
    parameters = zip(run.data.model.parameters, run.got_gradient, strict=True)
    if missed := [
        p for p, got_gradient in parameters if p.left_out and p.size and not got_gradient
    ]:
        yield Observation(
            "warning",
            "These parameters require a gradient, but no optimizer holds them: "
            f"{some_of([p.name for p in missed])}.",
            "If you replaced or added a layer, create the optimizer after that line. If another "
            "optimizer trains them, pass every optimizer to profile(). If they are meant to "
            "stay fixed, requires_grad_(False) saves the time spent on their gradients.",
            FlaggedLayers(tuple(dict.fromkeys(p.layer for p in missed)), run.first_step),
        )


@check("Weights that barely change", statistic="update_ratio", also="stuck")
def not_updating(run: RunStatistics) -> Iterator[Observation]:
    warming_up = rate_still_rising(run.data)
    rounded = None if warming_up else _lost_to_rounding(run)
    if rounded:
        yield Observation(
            "warning",
            f"At least {min(rounded.values):.0%} of the 16-bit weights that get a gradient do not "
            "change in a typical step, because their updates are rounded away.",
            "Keep the weights in float32 and use autocast, or use an optimizer with stochastic "
            "rounding.",
            rounded,
        )
    # In a warm-up every update is small, so only none at all says anything.
    limit = np.finfo(float).tiny if warming_up else _TINY_RATIO
    unexplained = ~np.isin(run.layers, rounded.layers if rounded else [])
    ratios = run.series("update_ratio")
    has_gradient = run.series("grad_norm").at(ratios.steps).values > 0
    ratios = Series(ratios.steps, np.where(has_gradient, ratios.values, np.nan), has_gradient)
    if found := run.flagged_by_median(ratios, lambda ratio: (ratio < limit) & unexplained):
        yield Observation(
            "warning",
            f"A typical step changes these layers' weights by under {_TINY_RATIO:g} of their norm, "
            f"and by as little as {min(found.values):.1g}. About 0.001 is usual.",
            "Raise their learning rate. If they are meant to stay fixed, freeze them instead.",
            found,
        )


def _lost_to_rounding(run: RunStatistics) -> FlaggedLayers | None:
    is_16_bit = run.has_parameter(lambda parameter: parameter.dtype in ("bfloat16", "float16"))
    return run.flagged_by_median(run.series("stuck"), lambda s: (s > _STUCK_SHARE) & is_16_bit)


@check("Updates that are too large", statistic="update_ratio")
def update_too_large(run: RunStatistics) -> Iterator[Observation]:
    ratios, weights = run.series("update_ratio"), run.series("weight_norm")
    if len(ratios.steps) < _WINDOW:
        return
    early = (ratios.steps < run.first_step + _FIRST_STEPS)[:, None]
    over = ratios.values > np.where(early, _LARGE_RATIO_AT_FIRST, _LARGE_RATIO)
    # Any update is large beside weights that start at zero.
    sizes = np.array([sum(p.size for p in run.trained_parameters(layer)) for layer in run.layers])
    at_first = weights.values[weights.measured.argmax(axis=0), np.arange(len(sizes))]
    over &= at_first > _NEARLY_ZERO * np.sqrt(sizes)
    windows = np.lib.stride_tricks.sliding_window_view(over, _WINDOW, axis=0)
    lasting = np.zeros_like(over)
    lasting[: len(windows)] = windows[..., 0] & (2 * windows.sum(axis=-1) > _WINDOW)
    if found := run.flagged_at_any_step(ratios, lasting):
        yield Observation(
            "warning",
            f"From step {found.first_step}, single steps changed these layers' weights by as much "
            f"as {max(found.values):.0%} of their norm. About 0.1% is usual.",
            "Lower the learning rate, or add a warm-up.",
            found,
            earliest=int(ratios.steps[ratios.steps < found.first_step].max(initial=-1)) + 1,
        )
