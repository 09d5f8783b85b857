"""What the intermittent rules remember from step to step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gradsift.records import NORM_DECAY, Floats

# Over readings, which are one step in each `update_every`.
_FISHER_DECAY = 0.9


@dataclass
class History:
    """The arrays have a value for each parameter, which is NaN until its gradient has been read."""

    norms: Floats
    averages: Floats
    #: Moving averages of the squared norms: the sums of the diagonal Fisher estimates.
    squares: Floats
    #: For each layer that `periodic` or `magnitude` has skipped: the last such step, and how many
    #: came in a row up to it.
    rests: dict[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def empty(cls, width: int) -> History:
        return cls(*np.full((3, width), np.nan))

    def read_magnitudes(self, numbers: Sequence[int], norms: Floats) -> None:
        self.norms[numbers] = norms
        _average(self.averages, numbers, norms, NORM_DECAY)

    def read_fisher(self, numbers: Sequence[int], norms: Floats) -> None:
        with np.errstate(over="ignore"):
            _average(self.squares, numbers, norms**2, _FISHER_DECAY)


def _average(averages: Floats, numbers: Sequence[int], values: Floats, decay: float) -> None:
    """An average starts at its first value. One that is not finite leaves it as it was."""
    old = averages[numbers]
    new = np.where(np.isnan(old), values, decay * old + (1 - decay) * values)
    averages[numbers] = np.where(np.isfinite(values), new, old)
