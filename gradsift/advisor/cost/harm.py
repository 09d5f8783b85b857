"""How much learning a way of skipping is likely to cost.

The unit is a run's worth of learning, so that harm compares with that of training for fewer steps.
It is an estimate to rank policies by, and certifies none: only a trial does. `docs/advisor.md` has
the reasoning, and what the constants were fitted to.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gradsift.advisor.analysis.layers import rate_still_rising, representative_steps
from gradsift.advisor.analysis.outlook import USUALLY_PROFILED, Outlook
from gradsift.advisor.cost.pricing import dropped_flags, flags
from gradsift.advisor.cost.replay import SimulatedRun
from gradsift.policy import DropBranches, SkipParameters
from gradsift.records import Floats, Graph, RunData

# What a share of the loss decrease costs when it is lost. Others cannot make up for a fresh layer.
_LOST = 2.9
# Adapters on frozen, pretrained weights make up for each other in part.
_LOST_IN_ADAPTERS, _BASE_OVER_ADAPTERS = 1.7, 10
# For settled layers others can, until few are left: their share counts to this power.
_LOST_IF_SETTLED, _SETTLED_POWER = 1.5, 4
# Trained weights that a step moves by more than this, as is usual from scratch, are learnt anew.
_SETTLED_RATIO = 1e-3
# From this effect up, a branch's own learning counts in full.
_FULL_EFFECT = 0.5
# The part of a dropped branch's harm that the later steps, which drop nothing, do not make up for.
_LASTING = 0.5


def of_training_less(saving: float) -> float:
    """The control's harm. Each halving of a run costs about the same."""
    return -math.log(max(1.0 - saving, 1e-9))


def dropping_weights(times: Floats, outlook: Outlook) -> Floats:
    """What the harms of dropping count for at points in the run, from 0 to 1.

    A branch that is idle in a profile is less so later, so the evidence loses weight with time.
    """
    return _LASTING * np.sqrt(np.maximum(times / outlook.profiled, 1.0))


class Harm:
    """Estimates the learning that is lost when parameters are skipped or branches dropped."""

    def __init__(self, data: RunData, graph: Graph) -> None:
        model = data.model
        decrease = _later_means(data, "loss_decrease").clip(min=0)
        #: Each parameter's share of the first-order loss decrease.
        self.loss_shares: Floats = decrease / decrease.sum() if decrease.any() else decrease
        self._ratios = _later_means(data, "update_ratio")
        self._rising = rate_still_rising(data)
        judged = [p.size * (p.trained is not None and p.trainable) for p in model.parameters]
        self._judged = np.array(judged, float)
        self._trained = self._judged * [bool(p.trained) for p in model.parameters]
        base = sum(p.size for p in model.parameters if p.trained and not p.trainable)
        adapters = base > _BASE_OVER_ADAPTERS * sum(p.size for p in model.parameters if p.trainable)
        self._lost = _LOST_IN_ADAPTERS if adapters else _LOST

        branches = model.branches or ()
        effects = np.array([graph.effects.get(branch.name, 1.0) for branch in branches])
        places = np.zeros(len(model.parameters))
        for place, columns in enumerate(model.columns_by_layer().values()):
            places[columns] = place
        own = flags([branch.parameters for branch in branches], len(places)).T
        firsts = np.where(own, places, np.inf).min(axis=1, initial=np.inf)
        self._own = own * self.loss_shares * _LOST * np.minimum(1, effects / _FULL_EFFECT)[:, None]
        self._before = (places < firsts[:, None]) * self.loss_shares * effects[:, None] ** 2

    def settled(self, sets: Sequence[frozenset[int]]) -> list[bool]:
        """Whether each set of parameters was trained before, and now moves little."""
        members = flags(sets, len(self.loss_shares))
        judged = self._judged @ members
        # Weighted by loss decrease: a large table that hardly moves says little about the rest.
        slow = (self._ratios * self.loss_shares) @ members < _SETTLED_RATIO * (
            self.loss_shares @ members
        )
        return ((2 * self._trained @ members > judged) & slow & (not self._rising)).tolist()

    def of_freezing(self, sets: Sequence[frozenset[int]], outlook: Outlook) -> Floats:
        """While each set of parameters is frozen, before `freezing_weights`."""
        lost = self.loss_shares @ flags(sets, len(self.loss_shares))
        # Further ahead than it was tested, pretraining is given less and less credit.
        credit = math.sqrt(min(1.0, outlook.profiled / USUALLY_PROFILED))
        settled = _LOST_IF_SETTLED * lost ** (1 + (_SETTLED_POWER - 1) * credit)
        return np.where(self.settled(sets), settled, self._lost * lost)

    def freezing_weights(self, times: Floats, outlook: Outlook) -> Floats:
        """What learning is worth at points in the run, from 0 to 1."""
        weights = 2.0 * (1.0 - times)
        # Layers that are frozen while the rate is high keep its noise, as if the run ended there.
        ending_early = 1 / (self._lost * times.clip(min=0.5))
        return weights if outlook.anneals else np.maximum(weights, ending_early)

    def of_dropping(self, frozen: Sequence[frozenset[int]]) -> tuple[Floats, Floats]:
        """For each branch, beside each frozen set: the two harms of dropping it.

        The first is to its own learning, and is multiplied by `of_training_less(rate)`. The second
        is the error that it hands to earlier layers, and is multiplied by the rate.
        """
        training = ~flags(frozen, len(self.loss_shares))
        return self._own @ training, self._before @ training

    def of_run(self, simulated: SimulatedRun, outlook: Outlook) -> float:
        """Over a whole run. It is infinite for an inexact action that has no estimate here."""
        plans, times = simulated.plans, simulated.times
        inexact = (action for plan in plans for action in plan.actions if not action.exact)
        if not all(isinstance(action, SkipParameters | DropBranches) for action in inexact):
            return math.inf
        skipped = [plan.skipped for plan in plans]
        harms = self.freezing_weights(times, outlook) * self.of_freezing(skipped, outlook)
        if any(plan.dropped for plan in plans):
            dropped = dropped_flags(plans, simulated.policy.model)
            same_part = np.equal.outer(simulated.parts, simulated.parts) * simulated.shares[:, None]
            rates = dropped @ (same_part / same_part.sum(axis=0))
            own, error = self.of_dropping(skipped)
            both = np.vectorize(of_training_less)(rates) * own + rates * error
            harms += dropping_weights(times, outlook) * both.sum(axis=0)
        return float(simulated.shares @ harms)


def _later_means(data: RunData, statistic: str) -> Floats:
    series = data.series[statistic]
    # Most of the profile: one batch's share for each layer is noisy.
    values = series.values[representative_steps(data, series, later=0.9)]
    finite = np.isfinite(values)
    return np.where(finite, values, 0.0).sum(axis=0) / np.maximum(finite.sum(axis=0), 1)
