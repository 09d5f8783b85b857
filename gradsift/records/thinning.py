"""Which of its older steps a profile without an end keeps."""

from __future__ import annotations

import bisect
from dataclasses import dataclass


@dataclass(frozen=True)
class Thinning:
    """From `start` up to `stop`, only every `stride`-th step is kept, and those near a spike."""

    start: int
    stop: int
    stride: int
    #: The first and the last step of each stretch that is kept whole, in order.
    whole: tuple[tuple[int, int], ...] = ()

    def keeps(self, step: int) -> bool:
        if not self.start <= step < self.stop or (step - self.start) % self.stride == 0:
            return True
        before = bisect.bisect_right(self.whole, step, key=lambda stretch: stretch[0])
        return before > 0 and step <= self.whole[before - 1][1]
