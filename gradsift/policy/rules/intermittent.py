"""The base class of the rules that skip a layer for a step or a few, and then train it again."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from gradsift.policy.actions import SkipLayer
from gradsift.policy.guards import Guards
from gradsift.policy.history import History
from gradsift.policy.rules.base import ResolvedRule, Rule
from gradsift.policy.rules.context import StepContext
from gradsift.policy.values import Fill
from gradsift.records import Floats

# Norms are read from this many steps before a rule acts, so that its moving averages have settled.
_READ_AHEAD = 300


class Layers:
    """The layers that one rule may skip, in execution order."""

    def __init__(self, resolved: ResolvedRule) -> None:
        #: The action that skips each of them.
        self.skips = [action for action in resolved.actions if isinstance(action, SkipLayer)]
        self.parameters = [number for skip in self.skips for number in sorted(skip.parameters)]
        counts = [len(skip.parameters) for skip in self.skips]
        self._owners = np.arange(len(counts)).repeat(counts)
        #: The number of elements in each.
        self.sizes = self.sum(np.array([p.size for p in resolved.model.parameters], float))

    def sum(self, values: Floats) -> Floats:
        """From a value for each of the model's parameters, each layer's sum. NaN counts as zero."""
        known = np.nan_to_num(values[self.parameters])
        return np.bincount(self._owners, known, len(self.skips)).astype(float)


_LAYERS: weakref.WeakKeyDictionary[ResolvedRule, Layers] = weakref.WeakKeyDictionary()


def _layers(resolved: ResolvedRule) -> Layers:
    if resolved not in _LAYERS:
        _LAYERS[resolved] = Layers(resolved)
    return _LAYERS[resolved]


class IntermittentRule(Rule):
    """A rule that asks to skip single layers in single steps, which the guards may refuse.

    A subclass writes `skips_at`, `choose`, or both.
    """

    obeys_ramp = True
    obeys_min_gap: ClassVar[bool] = True

    #: What a skipped layer's optimizer gets: no gradient, or the last one that was computed.
    fill: Fill = "none"

    def skips_at(self, step: int) -> bool:
        """Whether it may skip any layer in this step."""
        return True

    def choose(self, layers: Layers, step: int, history: History) -> Sequence[SkipLayer]:
        """Which of `layers.skips` it wants in such a step."""
        return layers.skips

    def reads_at(self, step: int) -> bool:
        """Whether `read_norms` needs this step's gradient norms."""
        return False

    @property
    def period(self) -> int:
        return 1

    def guard_problems(self, guards: Guards) -> Iterator[tuple[str, str]]:
        if not guards.max_skipped:
            yield (
                "kind",
                "can skip nothing under the max_skipped guard of 0; raise guards.max_skipped",
            )

    def actions(self, resolved: ResolvedRule) -> list[SkipLayer]:
        model = resolved.model
        trainable = frozenset(
            number for number in resolved.targets.parameters if model.parameters[number].trainable
        )
        return [
            SkipLayer(
                self.kind,
                own,
                stale=own if self.fill == "stale" else frozenset(),
                layer=name,
                position=position,
                obeys_min_gap=self.obeys_min_gap,
            )
            for position, (name, parameters) in enumerate(model.columns_by_layer().items())
            if (own := trainable.intersection(parameters))
        ]

    def plan(self, resolved: ResolvedRule, context: StepContext) -> Sequence[SkipLayer]:
        if not self.skips_at(context.step):
            return ()
        return self.choose(_layers(resolved), context.step, context.history)

    def norms_to_read(self, resolved: ResolvedRule, step: int) -> Sequence[int]:
        near = resolved.start - _READ_AHEAD <= step < resolved.end
        return _layers(resolved).parameters if near and self.reads_at(step) else ()

    def gradients_to_keep(self, resolved: ResolvedRule, context: StepContext) -> Iterable[int]:
        following = context.step + 1
        if self.fill != "stale" or not (resolved.acts(following) and self.skips_at(following)):
            return ()
        layers = _layers(resolved)
        if self.norms_to_read(resolved, context.step):  # They can change which layers it wants.
            return layers.parameters
        wanted = self.choose(layers, following, context.history)
        return [number for skip in wanted for number in skip.parameters]
