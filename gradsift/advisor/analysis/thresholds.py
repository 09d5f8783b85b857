"""`magnitude` thresholds that mean something for this run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradsift.advisor.analysis.layers import later_values
from gradsift.records import RunData

_SHARES = (0.1, 0.2, 0.3)
_USUAL = 0.01


@dataclass(frozen=True)
class Threshold:
    """A threshold for the `magnitude` rule, and how much it would skip in this run."""

    threshold: float
    #: The share of layers' steps with a norm under it, and so skipped if no guard holds them.
    skips: float


def thresholds(data: RunData) -> tuple[Threshold, ...]:
    """Those that skip about 10, 20 and 30%, and last the usual one. None without any norms."""
    ratios = later_values(data, "relative_norm")
    ratios = ratios[np.isfinite(ratios)]
    if not len(ratios):
        return ()
    # A share that is all zeros is under any threshold, but a threshold must be above zero.
    picked = [float(f"{value:.2g}") or _USUAL for value in np.quantile(ratios, _SHARES)]
    return tuple(Threshold(value, float(np.mean(ratios < value))) for value in (*picked, _USUAL))


def sentence(found: tuple[Threshold, ...]) -> str:
    *own, usual = found
    first, *others = dict.fromkeys(own)
    listed = "".join(f", {one.threshold:g} would skip {one.skips:.0%}" for one in others)
    outcome = f"{usual.skips:.1%}" if usual.skips else "nothing"
    return (
        "The magnitude rule skips a layer when its gradient norm falls below a threshold times its "
        f"recent average. In this run, a threshold of {first.threshold:g} would skip "
        f"{first.skips:.0%} of layer updates{listed}, and the usual {usual.threshold:g} would skip "
        f"{outcome}. A policy's guards, which limit skipping, can lower these shares."
    )
