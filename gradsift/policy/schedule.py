"""Which actions each step takes: what the rules plan, cut down to what the guards allow.

The one schedule drives both `apply` and the prediction, so that they cannot disagree.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gradsift.policy.actions import (
    Action,
    DropBranches,
    SkipLayer,
    SkipParameters,
    StepPlan,
    exact_parts,
    union,
)
from gradsift.policy.history import History
from gradsift.policy.resolved import ResolvedPolicy
from gradsift.policy.rules.context import StepContext
from gradsift.policy.schema import Policy
from gradsift.records import Model


class Schedule:
    """Plans the steps of one run. Raises `PolicyError` if the policy does not fit the model."""

    def __init__(self, policy: Policy, model: Model, total_steps: int) -> None:
        self.resolved = ResolvedPolicy(policy, model, total_steps)
        self.resolved.raise_problems()
        self._policy = policy
        self._rules = self.resolved.rules
        self._sizes = [parameter.size for parameter in model.parameters]
        # One of these must train in every step: `backward()` raises on a loss that needs none.
        self._learning = model.learning_parameters()
        self._inside = {branch.name: branch.parameters for branch in model.branches or ()}
        self._outside = self._learning.difference(*self._inside.values())
        # Most steps plan the same large skips as the one before.
        self._merged_once = functools.lru_cache(maxsize=32)(_merged)
        # The latest plan, and the steps for which it is known to hold.
        self._latest, self._holds_from, self._holds_until = StepPlan(), 0, 0.0

    @functools.cached_property
    def skippable(self) -> frozenset[int]:
        """The parameters that any rule may skip."""
        return union(resolved.targets.parameters for resolved in self._rules)

    @property
    def first_step(self) -> int:
        """Nothing is skipped before it."""
        return min((one.start for one in self._rules if not one.rule.exact), default=0)

    def at(self, step: int, history: History | None = None) -> StepPlan:
        """Call it once for each step, in order: it notes the step's skips in `history`.

        With no history, the rules that go by gradient norms skip nothing.
        """
        if not self._holds_from <= step < self._holds_until:
            self._latest = self._plan(step, history)
            self._holds_from, self._holds_until = step, self._next_change(step)
        return self._latest

    def untrained(self, plan: StepPlan) -> frozenset[int]:
        """The parameters that get no gradient: those skipped, and those in dropped branches."""
        return plan.skipped.union(*(self._inside[name] for name in plan.dropped))

    def norms_to_read(self, step: int) -> set[int]:
        """The parameters whose gradient norms `read_norms` needs from this step."""
        return {number for one in self._rules for number in one.rule.norms_to_read(one, step)}

    def read_norms(self, step: int, history: History, norms: Mapping[int, float]) -> None:
        """Take in the norms of the gradients that were computed."""
        for one in self._rules:
            if numbers := [n for n in one.rule.norms_to_read(one, step) if n in norms]:
                one.rule.read_norms(history, numbers, np.array([norms[n] for n in numbers]))

    def gradients_to_keep(self, step: int, history: History) -> set[int]:
        """The parameters whose gradients from this step may be reused in the next."""
        context = StepContext(step, history)
        return {n for one in self._rules for n in one.rule.gradients_to_keep(one, context)}

    def _next_change(self, step: int) -> float:
        """The first step whose plan may differ from this one's, or this one if it may not recur."""
        acting = [one.rule for one in self._rules if one.acts(step)]
        ramping = self._ramp(step) < 1
        if any(not rule.steady or (ramping and rule.obeys_ramp) for rule in acting):
            return step
        edges = (edge for one in self._rules for edge in (one.requested_start, one.start, one.end))
        return min((edge for edge in edges if edge > step), default=math.inf)

    def _plan(self, step: int, history: History | None) -> StepPlan:
        context = StepContext(
            step, history or History.empty(len(self._sizes)), self._policy.seed, self._ramp(step)
        )
        requests: list[SkipLayer] = []
        skips: list[SkipParameters] = []
        drops: list[DropBranches] = []
        others: list[Action] = []
        for resolved in self._rules:
            if resolved.requested_start <= step < min(resolved.start, resolved.end):
                context.held_by.add("warmup")
                others += exact_parts(resolved.actions)
            for action in resolved.rule.plan(resolved, context) if resolved.acts(step) else ():
                if isinstance(action, SkipLayer):
                    requests.append(action)
                elif isinstance(action, SkipParameters):
                    skips.append(action)
                elif isinstance(action, DropBranches):
                    drops.append(action)
                else:
                    others.append(action)
        skips = self._merged_once(tuple(skips))
        if requests:
            skips = skips + _merged(self._allowed(requests, _parameters(skips), context))
        drops = self._leaving_one(drops, skips) if drops else drops
        if any(action.stale for action in skips):
            skips = self._stale_where_all_agree(skips, drops)
        return StepPlan((*skips, *drops, *others), frozenset(context.held_by))

    def _ramp(self, step: int) -> float:
        warmup, ramp = self.resolved.warmup, self.resolved.ramp
        return min(1.0, (step - warmup + 1) / ramp) if ramp else 1.0

    def _allowed(
        self, requests: list[SkipLayer], frozen: frozenset[int], context: StepContext
    ) -> list[SkipLayer]:
        """The requests that the guards allow, beside the parameters that are skipped anyway."""
        requests = [request for request in requests if not request.parameters <= frozen]
        # One draw for all, as layers save most when they are skipped together.
        if requests and context.ramp < 1 and context.draws(("",))[0] >= context.ramp:
            context.held_by.add("ramp")
            return []
        guards, step, earlier = self._policy.guards, context.step, context.history.skips
        budget = guards.max_skipped * sum(self._sizes)
        skipped, allowed = set(frozen), []
        learning = set(self._learning - frozen)
        # From the input up: skipping the first layers saves their input gradients too.
        for request in sorted(requests, key=lambda request: request.position):
            new = request.parameters - skipped
            size = sum(self._sizes[number] for number in new)
            last = earlier.get(request.layer)
            if request.obeys_min_gap and last is not None and step - last[0] < guards.min_gap:
                context.held_by.add("min_gap")
            elif size > budget or learning <= new:
                context.held_by.add("max_skipped")
            else:
                budget -= size
                skipped |= new
                learning -= new
                allowed.append(request)
        for layer in {request.layer for request in allowed if request.obeys_min_gap}:
            last_step, in_a_row = earlier.get(layer, (step, 0))
            earlier[layer] = (step, in_a_row + 1 if last_step == step - 1 else 1)
        return allowed

    def _leaving_one(
        self, drops: list[DropBranches], skips: list[SkipParameters]
    ) -> list[DropBranches]:
        """One action for each kind. The last useful branch stays if nothing else would train."""
        by_kind: dict[str, frozenset[str]] = {}
        for action in drops:
            by_kind[action.kind] = by_kind.get(action.kind, frozenset()) | action.branches
        dropped, skipped = union(by_kind.values()), _parameters(skips)
        learning = self._learning - skipped if dropped and self._outside <= skipped else None
        if learning and not learning.difference(*(self._inside[name] for name in dropped)):
            useful = (n for n in reversed(self._inside) if not learning.isdisjoint(self._inside[n]))
            kept = next(name for name in useful if name in dropped)
            by_kind = {kind: branches - {kept} for kind, branches in by_kind.items()}
        return [DropBranches(kind, branches) for kind, branches in by_kind.items() if branches]

    def _stale_where_all_agree(
        self, skips: list[SkipParameters], drops: list[DropBranches]
    ) -> list[SkipParameters]:
        """A parameter gets no old gradient if any action leaves it without one."""
        without = union(action.parameters - action.stale for action in skips).union(
            *(self._inside[name] for action in drops for name in action.branches)
        )
        return [dataclasses.replace(one, stale=one.stale - without) for one in skips]


def _parameters(skips: Iterable[SkipParameters]) -> frozenset[int]:
    return union(action.parameters for action in skips)


def _merged(skips: Sequence[SkipParameters]) -> list[SkipParameters]:
    """One action for each kind of rule that skips anything."""
    by_kind: dict[str, list[SkipParameters]] = {}
    for action in skips:
        if action.parameters:
            by_kind.setdefault(action.kind, []).append(action)
    return [
        SkipParameters(
            kind,
            _parameters(same),
            union(action.stale for action in same),
            union(action.cleared for action in same),
        )
        for kind, same in by_kind.items()
    ]
