"""The intermittent rules: which layers each wants to rest in a step, and what it must read."""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import numpy as np

from gradsift.policy.history import History
from gradsift.policy.resolved import ResolvedPolicy, ResolvedRule
from gradsift.policy.rules import Fisher, Magnitude, Periodic
from gradsift.records import Floats

#: Under `magnitude`, a layer is measured again after this many steps' rest at the latest.
LONGEST_REST = 4
# Readings begin this many steps before a rule acts, so that its moving averages have settled.
_LEAD = 300


class Layer(NamedTuple):
    """The part of a layer that one rule takes."""

    name: str
    parameters: frozenset[int]
    #: Its place in execution order.
    position: int


class Resting:
    """What the three rules share."""

    #: Whether the `min_gap` guard applies.
    spaced: ClassVar[bool] = True

    def __init__(self, fitted: ResolvedRule[Any], fit: ResolvedPolicy) -> None:
        self.fitted = fitted
        self.kind: str = fitted.rule.kind
        self.stale: bool = fitted.rule.fill == "stale"
        parameters = fit.model.parameters
        taken = {number for number in fitted.parameters if parameters[number].trainable}
        self.layers = [
            Layer(name, frozenset(own), position)
            for position, (name, columns) in enumerate(fit.model.columns_by_layer().items())
            if (own := taken.intersection(columns))
        ]
        self.numbers = [number for layer in self.layers for number in sorted(layer.parameters)]
        counts = [len(layer.parameters) for layer in self.layers]
        self._owners = np.arange(len(counts)).repeat(counts)
        self._sizes = self._by_layer(np.array([p.size for p in parameters], float))

    def due(self, step: int) -> bool:
        """Whether any layer may rest in this step."""
        return self.fitted.acts(step)

    def wanted(self, step: int, history: History) -> list[Layer]:
        """The layers to rest in a step that is due."""
        raise NotImplementedError

    def reads(self, step: int) -> bool:
        """Whether it needs this step's gradient norms."""
        return False

    def read(self, history: History, numbers: list[int], norms: Floats) -> None:
        raise NotImplementedError

    def _by_layer(self, values: Floats) -> Floats:
        """Sums of a value for each parameter. One that was never read counts as zero."""
        known = np.nan_to_num(values[self.numbers])
        return np.bincount(self._owners, known, len(self.layers)).astype(float)

    def _near(self, step: int) -> bool:
        return self.fitted.start - _LEAD <= step < self.fitted.end


class _Periodic(Resting):
    fitted: ResolvedRule[Periodic]

    def due(self, step: int) -> bool:
        return super().due(step) and (step + 1) % self.fitted.rule.skip_every == 0

    def wanted(self, step: int, history: History) -> list[Layer]:
        return self.layers


class _Magnitude(Resting):
    fitted: ResolvedRule[Magnitude]

    def wanted(self, step: int, history: History) -> list[Layer]:
        with np.errstate(over="ignore"):
            # A norm that is NaN must not pass for a small one.
            broken = np.isnan(history.norms) & ~np.isnan(history.averages)
            last = np.sqrt(self._by_layer(np.where(broken, np.inf, history.norms) ** 2))
            quiet = last < self.fitted.rule.threshold * np.sqrt(self._by_layer(history.averages**2))
        return [
            layer
            for layer, is_quiet in zip(self.layers, quiet.tolist(), strict=True)
            if is_quiet and history.rests.get(layer.name, (-2, 0)) < (step - 1, LONGEST_REST)
        ]

    def reads(self, step: int) -> bool:
        return self._near(step)

    def read(self, history: History, numbers: list[int], norms: Floats) -> None:
        history.read_magnitudes(numbers, norms)


class _Fisher(Resting):
    fitted: ResolvedRule[Fisher]
    spaced = False

    def due(self, step: int) -> bool:
        return super().due(step) and step % self.fitted.rule.update_every != 0

    def wanted(self, step: int, history: History) -> list[Layer]:
        known = np.flatnonzero(self._by_layer(1.0 - np.isnan(history.squares)))
        information = self._by_layer(history.squares)[known] / np.maximum(self._sizes[known], 1)
        count = int(self.fitted.rule.fraction * len(known) + 0.5)
        least = known[np.argsort(information, kind="stable")[:count]]
        return [self.layers[index] for index in sorted(least.tolist())]

    def reads(self, step: int) -> bool:
        # Only when every layer has a fresh gradient, so that they are ranked on the same batches.
        return self._near(step) and step % self.fitted.rule.update_every == 0

    def read(self, history: History, numbers: list[int], norms: Floats) -> None:
        history.read_fisher(numbers, norms)


def resting_rules(fit: ResolvedPolicy) -> list[Resting]:
    kinds: dict[str, type[Resting]] = {
        "periodic": _Periodic,
        "magnitude": _Magnitude,
        "fisher": _Fisher,
    }
    return [kinds[f.rule.kind](f, fit) for f in fit.rules if f.rule.kind in kinds]
