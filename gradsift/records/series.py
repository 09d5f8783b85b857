"""Arrays of values by step, which keep what was measured apart from what was not."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]


class Row(NamedTuple):
    """One series at one step.

    A NaN is a value, so what was not measured is flagged apart.
    """

    values: Floats
    measured: Flags

    @classmethod
    def empty(cls, width: int) -> Row:
        return cls(np.full(width, np.nan), np.zeros(width, dtype=bool))

    def widened(self, width: int) -> Row:
        """With unmeasured columns for what has joined the model since."""
        if (added := width - len(self.values)) <= 0:
            return self
        values = np.pad(self.values, (0, added), constant_values=np.nan)
        return Row(values, np.pad(self.measured, (0, added)))

    def set(self, columns: int | list[int] | Integers, values: ArrayLike) -> None:
        self.values[columns] = values
        self.measured[columns] = True


@dataclass(frozen=True)
class Series:
    """One quantity over a run, by step and by parameter, module or layer.

    `values` is NaN wherever `measured` is false.
    """

    steps: Integers
    values: Floats
    measured: Flags

    @classmethod
    def empty(cls, width: int) -> Series:
        return cls(np.empty(0, np.int64), np.empty((0, width)), np.empty((0, width), bool))

    def nonfinite(self) -> Flags:
        """Where a measured value is NaN or infinite."""
        return self.measured & ~np.isfinite(self.values)

    def at(self, steps: Integers) -> Series:
        """The same series on other steps, unmeasured where it has no row."""
        shape = (len(steps), self.values.shape[1])
        values, measured = np.full(shape, np.nan), np.zeros(shape, dtype=bool)
        _, theirs, ours = np.intersect1d(steps, self.steps, return_indices=True)
        values[theirs], measured[theirs] = self.values[ours], self.measured[ours]
        return Series(steps, values, measured)
