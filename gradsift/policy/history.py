"""What the intermittent rules remember from step to step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gradsift.records import Floats


@dataclass
class History:
    """The gradient norms that rules have read, and when each layer was last skipped.

    The arrays have a value for each parameter, which is NaN until its gradient has been read.
    """

    #: The last norms, and their moving averages.
    norms: Floats
    averages: Floats
    #: Moving averages of the squared norms: the sums of the diagonal Fisher estimates.
    squares: Floats
    #: For each layer that was skipped under the `min_gap` guard: the last such step, and how many
    #: came in a row up to it.
    skips: dict[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def empty(cls, width: int) -> History:
        return cls(*np.full((3, width), np.nan))

    def widened(self, width: int, forget: Sequence[int]) -> History:
        """For a model that has gained parameters, and has lost or replaced those in `forget`."""
        rows = np.full((3, width), np.nan)
        rows[:, : len(self.norms)] = self.norms, self.averages, self.squares
        rows[:, list(forget)] = np.nan
        return History(rows[0], rows[1], rows[2], self.skips)


def update_average(averages: Floats, numbers: Sequence[int], values: Floats, decay: float) -> None:
    """An average starts at its first value. One that is not finite leaves it as it was."""
    old = averages[numbers]
    new = np.where(np.isnan(old), values, decay * old + (1 - decay) * values)
    averages[numbers] = np.where(np.isfinite(values), new, old)
