"""Searches the scheduled rules: how deep a prefix to freeze when, and which branches to drop.

It maximises `price` × saving − harm, so it takes every step of skipping whose harm for the time
saved is under that price, and no other.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradsift.advisor.analysis.outlook import Outlook
from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.cost.harm import dropping_weights, of_training_less
from gradsift.advisor.cost.pricing import ANY_LENGTH, flags, saved_ms
from gradsift.policy import Guards, StepPlan
from gradsift.policy.compiled import droppable
from gradsift.records import Floats, Graph, Integers, Model

#: The warm-up for a prefix that was trained before. The head still needs a few steps.
SHORT_WARMUP = 0.03
_WARMUP, _RAMP = float(Guards().warmup), float(Guards().ramp)
_STARTS = np.array([SHORT_WARMUP, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9])
_SPANS = np.diff([*_STARTS, 1.0])
_MIDDLES = _STARTS + _SPANS / 2
# Never 1: a branch that is always dropped would not learn.
_RATES = (0.5, 0.75, 0.9)
# The last part of a run has every branch, so that they can catch up.
_DROP_ENDS = (0.3, 0.4, 0.5, 0.6)
_ROUNDS = 3


class Drop(NamedTuple):
    """How often a branch is dropped, and until which share of the run."""

    rate: float
    until: float


class Stage(NamedTuple):
    """A point in the run from which more of the first layers are frozen."""

    after: float
    prefix: frozenset[int]
    #: The share of a step that all of it saves.
    saving: float


@dataclass(frozen=True)
class SearchResult:
    """The layers to freeze and the branches to drop, as the search chose them."""

    stages: list[Stage]
    drops: dict[str, Drop]
    #: Close to the prediction: it takes the branches' savings to add up.
    saving: float
    harm: float


class Search:
    """Finds the best mix of freezing and dropping for a given price of time.

    Its arrays have a row for each stretch of the run, or each branch, and a column per prefix.
    """

    def __init__(
        self,
        model: Model,
        graph: Graph,
        estimates: Estimates,
        outlook: Outlook,
        total_steps: int = ANY_LENGTH,
    ) -> None:
        # For a compiled model: the most stages, and the share of the run that each one costs.
        self._most_stages = graph.recompilations
        self._stage_cost = graph.compile_ms / graph.step_ms / total_steps
        harm, self._prefixes = estimates.harm, estimates.prefixes
        self._branches = [branch.name for branch in model.branches or ()]
        plans = [StepPlan.skipping(one, cleared=model.may_clear_flags) for one in self._prefixes]
        plans += [StepPlan.dropping(name) for name in self._branches]
        saved = saved_ms(plans, model, graph) / graph.step_ms
        self._freeze_saving, alone = np.split(saved, [len(self._prefixes)])
        alone = alone * np.isin(self._branches, [*droppable(model)])
        weights = harm.freezing_weights(_MIDDLES, outlook)
        self._freeze_harm = np.outer(weights, harm.of_freezing(self._prefixes, outlook))
        self._drop_weights = dropping_weights(_MIDDLES, outlook)
        width = len(model.parameters)
        inside = flags([branch.parameters for branch in model.branches or ()], width).T
        inside &= [parameter.trainable for parameter in model.parameters]
        # A branch saves nothing more once the frozen prefix has passed it.
        frozen = inside.astype(np.float32) @ flags(self._prefixes, width) > 0
        passed = np.logical_or.accumulate(frozen[::-1])[::-1]
        self._drop_saving = alone[:, None] * ~passed
        self._own_harm, self._error_harm = harm.of_dropping(self._prefixes)
        early = np.array(harm.settled(self._prefixes))
        early[0] = True
        self._allowed = (_STARTS >= _WARMUP)[:, None] | early

    def best(self, price: float) -> SearchResult:
        """Settles one branch at a time, each choice beside the prefixes that then suit it best."""
        options = [None, *itertools.starmap(Drop, itertools.product(_RATES, _DROP_ENDS))]
        rates = np.array([_rates(option) for option in options])
        fewer, weights = np.vectorize(of_training_less)(rates), self._drop_weights
        # For each option and stretch: the worth of a branch's saving, and of its two harms.
        prices = np.stack([price * rates, -weights * fewer, -weights * rates], axis=-1)
        parts = np.stack([self._drop_saving, self._own_harm, self._error_harm], axis=1)
        worth = price * self._freeze_saving - self._freeze_harm
        picks = [0] * len(self._branches)
        for _ in range(_ROUNDS):
            before = list(picks)
            for branch, current in enumerate(before):
                tried = (prices - prices[current]) @ parts[branch] + worth
                picks[branch] = int(self._judge(tried)[0].argmax())
                worth = tried[picks[branch]]
            if picks == before:
                break
        depths = self._fewer_stages(self._judge(worth)[1], worth, price)
        at_depths = parts[:, :, depths]
        saving = self._freeze_saving[depths] + (rates[picks] * at_depths[:, 0]).sum(axis=0)
        harms = fewer[picks] * at_depths[:, 1] + rates[picks] * at_depths[:, 2]
        harm = self._freeze_harm[np.arange(len(depths)), depths] + weights * harms.sum(axis=0)
        # A drop ends where its branch is frozen.
        acting = (rates[picks] > 0) & (at_depths[:, 0] > 0)
        drops = {
            name: option._replace(until=float(_STARTS[1:][during[:-1]][-1]))
            for name, pick, during in zip(self._branches, picks, acting, strict=True)
            if (option := options[pick]) and during.any()
        }
        deeper = np.diff(depths, prepend=0) > 0
        return SearchResult(
            stages=[
                Stage(float(start), self._prefixes[depth], float(self._freeze_saving[depth]))
                for start, depth in zip(_STARTS[deeper], depths[deeper], strict=True)
            ],
            drops=drops,
            saving=float(_SPANS @ saving - self._stage_cost * deeper.sum()),
            harm=float(_SPANS @ harm),
        )

    def _fewer_stages(self, depths: Integers, worth: Floats, price: float) -> Integers:
        """For a compiled model: the best choice among these stages, counting their compilation."""
        if self._most_stages is None:
            return depths
        stretches = np.arange(len(depths))
        starts = np.flatnonzero(np.diff(depths, prepend=0)).tolist()

        def staged(kept: tuple[int, ...]) -> Integers:
            return np.maximum.accumulate(np.where(np.isin(stretches, kept), depths, 0))

        def value(kept: tuple[int, ...]) -> float:
            return float(worth[stretches, staged(kept)] @ _SPANS) - price * self._stage_cost * len(
                kept
            )

        counts = range(self._most_stages + 1)
        return staged(
            max((one for n in counts for one in itertools.combinations(starts, n)), key=value)
        )

    def _judge(self, worth: Floats) -> tuple[Floats, Integers]:
        """The best prefix for each stretch, which never shrinks, and what they are worth."""
        best = np.where(self._allowed, worth, -np.inf).argmax(axis=-1)
        depths = np.maximum.accumulate(best, axis=-1)
        return np.take_along_axis(worth, depths[..., None], axis=-1)[..., 0] @ _SPANS, depths


def _rates(drop: Drop | None) -> Floats:
    """In each stretch."""
    if drop is None:
        return np.zeros(len(_MIDDLES))
    return drop.rate * np.clip((_MIDDLES - _WARMUP) / _RAMP, 0, 1) * (drop.until > _MIDDLES)
