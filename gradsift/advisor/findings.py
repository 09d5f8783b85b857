"""Diagnoses. Each check is a function in `_CHECKS`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gradsift.advisor.layers import LayerSummary, by_layer, module_times
from gradsift.records import Finding, RunData

REDUNDANT_COSINE = 0.9
STILL_RATIO = 1e-4
SPARSE_DENSITY = 0.05
COSTLY_SHARE = 0.1

_Check = Callable[[RunData, Sequence[LayerSummary]], Finding | None]


def _nonfinite(data: RunData, layers: Sequence[LayerSummary]) -> Finding | None:
    norms = by_layer(data, "grad_norm")
    broken = norms.measured & ~np.isfinite(norms.values)
    rows = np.flatnonzero(broken.any(axis=1))
    if not len(rows):
        return None
    step = int(norms.steps[rows[0]])
    return Finding(
        kind="nonfinite",
        severity="error",
        layers=tuple(layers[column].layer for column in np.flatnonzero(broken[rows[0]]).tolist()),
        evidence=f"Gradients were NaN or infinite at step {step}, and at {len(rows)} steps in all.",
        advice="Check that step's batch and the last layer listed; try a lower learning rate.",
        first_step=step,
    )


def _redundant(data: RunData, layers: Sequence[LayerSummary]) -> Finding | None:
    return _note(
        "redundant",
        [s.layer for s in layers if s.cosine is not None and s.cosine > REDUNDANT_COSINE],
        f"Consecutive gradients have a cosine above {REDUNDANT_COSINE}: each repeats the last.",
        "A higher learning rate or a smaller batch may get as far in less time.",
    )


def _not_updating(data: RunData, layers: Sequence[LayerSummary]) -> Finding | None:
    return _note(
        "not_updating",
        [s.layer for s in layers if s.update_ratio is not None and s.update_ratio < STILL_RATIO],
        f"A step changes these weights by less than {STILL_RATIO:g} of their norm.",
        "Freeze them if they are meant to rest, or else raise their learning rate.",
    )


def _sparse(data: RunData, layers: Sequence[LayerSummary]) -> Finding | None:
    return _note(
        "sparse",
        [s.layer for s in layers if s.density is not None and s.density < SPARSE_DENSITY],
        f"Fewer than {SPARSE_DENSITY:.0%} of these gradients' elements are nonzero.",
        "That is usual for an embedding, where sparse=True may be faster. Elsewhere, look for "
        "dead units.",
    )


def _costly_backward(data: RunData, layers: Sequence[LayerSummary]) -> Finding | None:
    if data.graph is None:
        return None
    limit = COSTLY_SHARE * data.graph.step_ms
    return _note(
        "costly_backward",
        [name for name, (_, backward) in module_times(data).items() if backward > limit],
        f"The backward pass of each takes over {COSTLY_SHARE:.0%} of the step.",
        "Its kernels are the place to look for a faster implementation.",
    )


def _note(kind: str, layers: list[str], evidence: str, advice: str) -> Finding | None:
    return Finding(kind, "info", tuple(layers), evidence, advice) if layers else None


_CHECKS: tuple[_Check, ...] = (_nonfinite, _redundant, _not_updating, _sparse, _costly_backward)


def diagnose(data: RunData, layers: Sequence[LayerSummary]) -> list[Finding]:
    """The findings, worst first."""
    return [finding for check in _CHECKS if (finding := check(data, layers)) is not None]
