"""The few numbers that sum up one step of a profile."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gradsift.records import LOSS, Floats, StepRecord


class Headline(NamedTuple):
    """Each is None in a step that did not measure it."""

    loss: float | None
    #: That of the whole gradient, before clipping.
    grad_norm: float | None
    #: The median over the parameters.
    update_ratio: float | None
    step_ms: float

    @classmethod
    def of(cls, record: StepRecord) -> Headline:
        def measured(name: str) -> Floats:
            row = record.series.get(name)
            return np.empty(0) if row is None else row.values[row.measured]

        loss, norms, ratios = map(measured, (LOSS, "grad_norm", "update_ratio"))
        if (before := record.series.get("grad_norm_before_clip")) is not None:
            after = record.series["grad_norm"]
            norms = np.where(before.measured, before.values, after.values)[after.measured]
        return cls(
            float(loss[0]) if len(loss) else None,
            math.hypot(*norms.tolist()) if len(norms) else None,
            float(np.median(ratios)) if len(ratios) else None,
            record.step.wall_ms,
        )
