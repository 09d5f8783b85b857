"""The `magnitude` rule."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, Self

import numpy as np
from pydantic import Field

from gradsift.policy.actions import SkipLayer
from gradsift.policy.history import History, update_average
from gradsift.policy.rules.base import Setting
from gradsift.policy.rules.context import ProfileFacts
from gradsift.policy.rules.intermittent import IntermittentRule, Layers
from gradsift.policy.values import Factor
from gradsift.records import NORM_DECAY, Floats

# A skipped layer has no new norm, so it trains again after this many steps to be measured.
_MOST_IN_A_ROW = 4


class Magnitude(IntermittentRule):
    """A layer is skipped while its last gradient norm is under `threshold` × its moving average."""

    summary = "Skips a layer while its gradient is unusually small."

    kind: Literal["magnitude"] = "magnitude"
    threshold: Factor = Field(title="Threshold, × the average")

    def describe(self) -> str:
        return f"it is skipped while its gradient norm is under {self.threshold:g} of its average"

    def reads_at(self, step: int) -> bool:
        return True

    def read_norms(self, history: History, parameters: list[int], norms: Floats) -> None:
        history.norms[parameters] = norms
        update_average(history.averages, parameters, norms, NORM_DECAY)

    def choose(self, layers: Layers, step: int, history: History) -> list[SkipLayer]:
        with np.errstate(over="ignore"):
            # A norm that is NaN must not pass for a small one.
            broken = np.isnan(history.norms) & ~np.isnan(history.averages)
            last = np.sqrt(layers.sum(np.where(broken, np.inf, history.norms) ** 2))
            small = last < self.threshold * np.sqrt(layers.sum(history.averages**2))
        return [
            skip
            for skip, is_small in zip(layers.skips, small.tolist(), strict=True)
            if is_small and history.skips.get(skip.layer, (-2, 0)) < (step - 1, _MOST_IN_A_ROW)
        ]

    @classmethod
    def settings(cls, facts: ProfileFacts) -> Iterator[Setting]:
        if facts.low_norm is not None:
            threshold, share = facts.low_norm
            reason = (
                f"In the profile, a layer's gradient norm was under this threshold in {share:.0%} "
                "of steps."
            )
            text = f"Skipping layers whose gradient norm is under {threshold:g} of its average"
            yield Setting(text, cls(threshold=threshold, reason=reason))

    @classmethod
    def example(cls, facts: ProfileFacts) -> Self:
        return cls(threshold=facts.low_norm[0] if facts.low_norm else 0.5)
