"""What each level of `detail` measures at each step. Steps count from the profile's first."""

from __future__ import annotations

import enum
from typing import Literal

Detail = Literal["light", "standard", "full"]


class Reading(enum.Enum):
    NORMS = enum.auto()
    #: Also keep the gradient, for the next step's cosine.
    KEEP = enum.auto()
    ALL = enum.auto()


class Tracing(enum.Enum):
    #: Execution order and branches, with no times: the first step is a cold one.
    STRUCTURE = enum.auto()
    TIMINGS = enum.auto()
    KERNELS = enum.auto()


def reading(detail: Detail, step: int) -> Reading:
    if detail == "light":
        return Reading.NORMS
    if detail == "full" or step < 10 or step % 10 == 0:
        return Reading.ALL
    return Reading.KEEP if step % 10 == 9 else Reading.NORMS


def tracing(detail: Detail, step: int) -> Tracing | None:
    if step == 0:
        return Tracing.STRUCTURE
    if detail == "light":
        return None
    if step in (4, 105, 505):
        return Tracing.KERNELS
    # Densely at first, for short runs; then at a prime stride, out of phase with evaluation.
    timed = step % 5 == 2 if step < 50 else step % 17 == 11
    return Tracing.TIMINGS if timed else None
