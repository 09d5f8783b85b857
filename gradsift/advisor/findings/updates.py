"""Checks of what the optimizer does to the weights."""

from __future__ import annotations

import numpy as np

from gradsift.advisor.analysis.layers import rate_still_rising
from gradsift.advisor.findings.evidence import Evidence
from gradsift.records import Finding, Flags, Series, some_of

_STILL = 1e-4
_MOSTLY = 0.5
_TOO_LARGE = 0.1
# Adam's first updates are its largest, and fresh weights are small.
_TOO_LARGE_AT_FIRST, _FIRST_STEPS = 0.25, 20
_WINDOW = 5
_NEARLY_ZERO = 1e-4


def not_in_optimizer(run: Evidence) -> Finding | None:
    parameters = zip(run.data.model.parameters, run.reached, strict=True)
    missed = [p for p, reached in parameters if p.left_out and p.size and not reached]
    if not missed:
        return None
    return Finding(
        "not_in_optimizer",
        "warning",
        tuple(dict.fromkeys(parameter.layer for parameter in missed)),
        f"No optimizer holds {some_of([p.name for p in missed])}, though gradients are asked for.",
        "Add them to the optimizer, or pass every optimizer to profile(). If they are meant to "
        "rest, requires_grad_(False) saves their backward time.",
        run.first_step,
    )


def _rounded_away(run: Evidence) -> Flags:
    return run.where(lambda trained: any(p.dtype in ("bfloat16", "float16") for p in trained))


def lost_to_rounding(run: Evidence) -> Finding | None:
    if rate_still_rising(run.data):
        return None
    coarse = _rounded_away(run)
    hits = run.usually(run.series("stuck"), lambda stuck: (stuck > _MOSTLY) & coarse)
    return hits and hits.finding(
        "not_updating",
        "warning",
        f"At least {min(hits.values):.0%} of these 16-bit weights do not change in a step: their "
        "updates are rounded away.",
        "Keep the weights in float32 and use autocast, or an optimizer with stochastic rounding.",
    )


def not_updating(run: Evidence) -> Finding | None:
    # In a warm-up every update is small, so only none at all says anything.
    limit = np.finfo(float).tiny if rate_still_rising(run.data) else _STILL
    explained = lost_to_rounding(run)
    fresh = ~np.isin(run.layers, explained.layers if explained else [])
    ratios = run.series("update_ratio")
    pushed = run.series("grad_norm").at(ratios.steps).values > 0
    ratios = Series(ratios.steps, np.where(pushed, ratios.values, np.nan), pushed)
    hits = run.usually(ratios, lambda ratio: (ratio < limit) & fresh)
    return hits and hits.finding(
        "not_updating",
        "warning" if min(hits.values) == 0 else "info",
        f"A step changes these weights by under {_STILL:g} of their norm (as little as "
        f"{min(hits.values):.1g}).",
        "Freeze them if they are meant to rest, or else raise their learning rate.",
    )


def update_too_large(run: Evidence) -> Finding | None:
    ratios, weights = run.series("update_ratio"), run.series("weight_norm")
    if len(ratios.steps) < _WINDOW:
        return None
    early = (ratios.steps < run.first_step + _FIRST_STEPS)[:, None]
    over = ratios.values > np.where(early, _TOO_LARGE_AT_FIRST, _TOO_LARGE)
    # Any update is large beside weights that start at zero.
    sizes = np.array([sum(p.size for p in run.trained(layer)) for layer in run.layers])
    at_first = weights.values[weights.measured.argmax(axis=0), np.arange(len(sizes))]
    over &= at_first > _NEARLY_ZERO * np.sqrt(sizes)
    windows = np.lib.stride_tricks.sliding_window_view(over, _WINDOW, axis=0)
    lasting = np.zeros_like(over)
    lasting[: len(windows)] = windows[..., 0] & (2 * windows.sum(axis=-1) > _WINDOW)
    hits = run.hits(ratios, lasting)
    return hits and hits.finding(
        "update_too_large",
        "warning",
        f"From step {hits.first_step}, steps changed these weights by up to {max(hits.values):.0%} "
        "of their norm. About 0.1% is usual.",
        "Lower the learning rate, or warm it up.",
    )
