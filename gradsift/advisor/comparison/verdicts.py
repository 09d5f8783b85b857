"""Whether a difference in quality is more than noise, and what that says of a policy."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradsift.advisor.comparison.outcomes import mean
from gradsift.records import Mode

Verdict = Literal["pays", "ties", "loses"]

# With three seeds, no mean is this many standard errors from zero unless all three agree.
_CLEAR = 2.0


@dataclass(frozen=True)
class Difference:
    """The policy's metric minus another run's."""

    mean: float
    #: The standard deviation of the paired differences. None if there is one, or one is not finite.
    deviation: float | None
    pairs: int
    #: Over "seeds", or else over the last "steps" of one seed, which shows only the batches' noise.
    over: Literal["seeds", "steps"]
    #: 1 if the policy is clearly better, -1 if it is clearly worse, and otherwise 0.
    side: int

    def __str__(self) -> str:
        if self.deviation is None:
            return f"{self.mean:+.3g}" + (" (one seed)" if self.pairs == 1 else "")
        over = f"{self.pairs} seeds" if self.over == "seeds" else "the last steps of one seed"
        return f"{self.mean:+.3g} ± {self.deviation:.2g} (over {over})"


def difference(
    ours: Sequence[float],
    theirs: Sequence[float],
    mode: Mode,
    over: Literal["seeds", "steps"] = "seeds",
) -> Difference:
    gaps = [one - other for one, other in zip(ours, theirs, strict=True)]
    gap = mean(gaps)
    if not math.isfinite(gap):  # The side that diverged less often is the better.
        lead = sum(map(math.isfinite, ours)) - sum(map(math.isfinite, theirs))
        return Difference(gap, None, len(gaps), over, (lead > 0) - (lead < 0))
    deviation = statistics.stdev(gaps) if len(gaps) > 1 else None
    clear = abs(gap) > _CLEAR * (deviation or 0.0) / math.sqrt(len(gaps)) * (1 + 1e-9)
    side = 1 if (gap < 0) == (mode == "min") else -1
    return Difference(gap, deviation, len(gaps), over, side if clear else 0)


def judged(against_control: Difference, metric: str) -> tuple[Verdict, str]:
    evidence = f"its {metric} differs from the control's by {against_control}."
    if against_control.side > 0:
        return "pays", f"The policy pays: {evidence}"
    if against_control.side < 0:
        return "loses", f"The policy loses to a shorter run: {evidence}"
    return "ties", f"The policy ties with a shorter run: {evidence}"
