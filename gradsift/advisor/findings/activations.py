"""Checks of the modules' outputs, on the few steps that read them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gradsift.advisor.findings.check import Observation, check
from gradsift.advisor.findings.run_statistics import FlaggedLayers, RunStatistics
from gradsift.records import DEAD_AFTER, FP16_RANGE, SATURATED_AFTER, Flags, Series, label
from gradsift.units import in_digits

# Healthy ReLU networks can lose half of a layer's units, and more.
_DEAD, _SATURATED = 0.85, 0.85
_GROWTH = 1000
_FP16_SHARE = 0.25


@check("Dead units", statistic="dead_after", also="density")
def dead_units(run: RunStatistics) -> Iterator[Observation]:
    series = run.data.series[DEAD_AFTER]
    if found := _lasting(run, series, series.values >= _DEAD):
        yield Observation(
            "warning",
            f"After {label(found.layers[0])}, {found.values[0]:.0%} of the ReLU's units are zero "
            "for every input in a batch. Such units pass no gradient back, so they stay dead.",
            "If they died during training, lower the learning rate or add a warm-up. If they "
            "started so, check this layer's initial bias and its inputs. GELU and LeakyReLU "
            "units can recover.",
            found,
            earliest=_after_last_clean(series, found),
        )


@check("Saturated units", statistic="saturated_after", also="grad_norm")
def saturated_units(run: RunStatistics) -> Iterator[Observation]:
    series = run.data.series[SATURATED_AFTER]
    if found := _lasting(run, series, series.values >= _SATURATED):
        yield Observation(
            "warning",
            f"After {label(found.layers[0])}, {found.values[0]:.0%} of a tanh's or a sigmoid's "
            "results are at an end of its range, where almost no gradient gets through.",
            "Its inputs are too large. Normalise the data, use smaller initial weights in this "
            "layer, or put a normalisation layer before the function.",
            found,
            earliest=_after_last_clean(series, found),
        )


@check("Activations that grow with depth", statistic="std")
def growing_activations(run: RunStatistics) -> Iterator[Observation]:
    model, stds = run.data.model, run.data.series["std"]
    # Large language models come with a few huge activations, and work well.
    pretrained = {parameter.layer for parameter in model.parameters if parameter.trained}
    columns = {name: column for column, name in enumerate(model.modules)}
    layers = [name for name in model.layers if name not in pretrained]
    for step, row in zip(stds.steps.tolist(), stds.values, strict=True):
        sizes = {name: size for name in layers if 0 < (size := row[columns[name]]) < np.inf}
        names, values = list(sizes), np.array([*sizes.values()])
        # Small outputs are no sign: an embedding's are, and those of a branch that starts at zero.
        highest = np.maximum.accumulate([1.0, *values])
        if highest[-1] > _GROWTH:
            jumps = highest[1:] / highest[:-1]
            steep = [n for n in np.argsort(-jumps).tolist() if jumps[n] >= jumps.max() ** 0.5]
            found = FlaggedLayers(tuple(names[n] for n in steep), step)
            yield Observation(
                "warning",
                f"At step {step}, the standard deviation of the layers' outputs grows to "
                f"{in_digits(highest[-1], '.2g')} on the way through the model, where about 1 is "
                f"usual. It grows most in {label(found.layers[0])}, by a factor of "
                f"{in_digits(jumps.max())}.",
                "Use smaller initial weights there, or normalise that layer's inputs."
                if step == run.first_step
                else "Lower the learning rate, or add weight decay or normalisation layers.",
                found,
                earliest=_after_last_clean(stds, found),
            )
            return


@check("Activations near the limit of float16", statistic="fp16_range")
def near_fp16_limit(run: RunStatistics) -> Iterator[Observation]:
    series, model = run.data.series[FP16_RANGE], run.data.model
    # A mask may be -inf, or the most negative number, by design. A layer's output is neither.
    flags = (series.values > _FP16_SHARE) & np.isin(model.modules, model.layers)
    if found := _in_order(run, run.flagged_at_any_step(series, flags, model.modules)):
        yield Observation(
            "warning",
            f"At step {found.first_step}, the largest output of {label(found.layers[0])} is "
            f"{min(1.0, found.values[0]):.0%} of 65504, the most that float16 holds. A larger one "
            "becomes infinite, and a GradScaler cannot prevent that.",
            "Use `torch.autocast(..., dtype=torch.bfloat16)`, or run this layer in float32.",
            found,
            earliest=_after_last_clean(series, found),
        )


def _lasting(run: RunStatistics, series: Series, flags: Flags) -> FlaggedLayers | None:
    """The layers that are flagged in the last two readings or more, each with its last value."""
    unbroken = np.logical_and.accumulate(flags[::-1])[::-1]
    last = Series(series.steps, np.broadcast_to(series.values[-1:], flags.shape), flags)
    lasting = unbroken & (unbroken.sum(axis=0) >= 2)
    return _in_order(run, run.flagged_at_any_step(last, lasting, run.data.model.modules))


def _in_order(run: RunStatistics, found: FlaggedLayers | None) -> FlaggedLayers | None:
    """As the forward pass reaches them: the first may be the cause of the others."""
    if found is None:
        return None
    places = {name: place for place, name in enumerate(run.data.model.layers)}
    pairs = sorted(zip(found.layers, found.values, strict=True), key=lambda p: places.get(p[0], 0))
    layers, values = zip(*pairs, strict=True)
    return FlaggedLayers(layers, found.first_step, values)


def _after_last_clean(series: Series, found: FlaggedLayers) -> int:
    earlier = series.steps[series.steps < found.first_step]
    return int(earlier[-1]) + 1 if len(earlier) else 0
