"""The `fisher` rule."""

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
from gradsift.policy.values import Period, Share
from gradsift.records import Floats

# Over readings, which are one step in each `update_every`.
_DECAY = 0.9


class Fisher(IntermittentRule):
    """The `fraction` of layers with the least Fisher information train once in `update_every`.

    A layer's Fisher information is estimated as the mean square of its gradient's elements.
    """

    summary = "Trains the layers with the smallest squared gradients less often."
    obeys_min_gap = False

    kind: Literal["fisher"] = "fisher"
    fraction: Share = Field(title="Share of layers")
    update_every: Period = Field(title="Train one step in")

    def describe(self) -> str:
        return (
            f"it trains in only one step out of {self.update_every} while it is among the "
            f"{self.fraction:.0%} of layers with the smallest squared gradients"
        )

    def skips_at(self, step: int) -> bool:
        return step % self.update_every != 0

    def reads_at(self, step: int) -> bool:
        # Only when every layer has a new gradient, so that they are ranked on the same batches.
        return not self.skips_at(step)

    @property
    def period(self) -> int:
        return self.update_every

    def read_norms(self, history: History, parameters: list[int], norms: Floats) -> None:
        with np.errstate(over="ignore"):
            update_average(history.squares, parameters, norms**2, _DECAY)

    def choose(self, layers: Layers, step: int, history: History) -> list[SkipLayer]:
        known = np.flatnonzero(layers.sum(1.0 - np.isnan(history.squares)))
        information = layers.sum(history.squares)[known] / np.maximum(layers.sizes[known], 1)
        count = int(self.fraction * len(known) + 0.5)
        least = known[np.argsort(information, kind="stable")[:count]]
        return [layers.skips[index] for index in sorted(least.tolist())]

    @classmethod
    def settings(cls, facts: ProfileFacts) -> Iterator[Setting]:
        reason = "The loss is least sensitive to the layers with the smallest squared gradients."
        for fraction in (0.2, 0.4):
            text = f"Skipping the {fraction:.0%} of layers with the smallest squared gradients"
            yield Setting(text, cls(fraction=fraction, update_every=3, reason=reason))

    @classmethod
    def example(cls, facts: ProfileFacts) -> Self:
        return cls(fraction=0.2, update_every=3)
