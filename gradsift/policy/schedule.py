"""Which layers skip at which step.

The one schedule drives both `apply` and the prediction, so that they cannot disagree.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from gradsift.policy.history import History
from gradsift.policy.resolved import ResolvedPolicy, ResolvedRule
from gradsift.policy.resting import Layer, Resting, resting_rules
from gradsift.policy.rules import BranchDrop, Highway, is_exact
from gradsift.policy.schema import Policy
from gradsift.records import Floats, Model


@dataclass(frozen=True)
class Skipped:
    """What one step leaves out. Parameters are indices into `Model.parameters`."""

    #: The parameters whose gradients are not computed, under any rule but `branch_drop`.
    frozen: frozenset[int] = frozenset()
    #: Names of branches.
    dropped: frozenset[str] = frozenset()
    #: The part of `frozen` that gets its last gradient again.
    stale: frozenset[int] = frozenset()
    #: `frozen`, by the kind of rule that asked for it.
    kinds: tuple[tuple[str, frozenset[int]], ...] = ()
    #: The guards that held a rule back.
    held_by: frozenset[str] = frozenset()
    #: The `highway` rules that act.
    highways: tuple[ResolvedRule[Highway], ...] = ()

    @property
    def approximate(self) -> bool:
        """Whether the step's gradient differs from backprop's."""
        truncated = not all(is_exact(fitted.rule) for fitted in self.highways)
        return bool(self.frozen or self.dropped or truncated)

    def exact_only(self, held_by: Collection[str] = ()) -> Skipped:
        """What is left of it when guards stop all skipping."""
        exact = tuple(fitted for fitted in self.highways if is_exact(fitted.rule))
        return Skipped(held_by=frozenset(held_by), highways=exact)


def _draw(seed: int, step: int, name: str) -> float:
    """Uniform in [0, 1). A hash has no state to resume, and leaves the user's generators alone."""
    digest = hashlib.blake2b(f"{seed}/{step}/{name}".encode(), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48


@functools.lru_cache(maxsize=4096)
def _draws(seed: int, step: int, names: tuple[str, ...]) -> Floats:
    """Kept, since pricing plays the same steps again for every change to a policy."""
    return np.array([_draw(seed, step, name) for name in names])


class Schedule:
    """A policy fitted to a model and a run's length. Raises `PolicyError` if it does not fit."""

    def __init__(self, policy: Policy, model: Model, total_steps: int) -> None:
        self.fit = ResolvedPolicy(policy, model, total_steps)
        self.fit.refuse()
        self._policy = policy
        self._model = model
        self._drops = self.fit.of_kind(BranchDrop)
        self._highways = self.fit.of_kind(Highway)
        self._resting = resting_rules(self.fit)
        self._sizes = [parameter.size for parameter in model.parameters]
        self._inside = {branch.name: branch.parameters for branch in model.branches or ()}
        self._outside = self.fit.training.difference(*self._inside.values())

    @property
    def freezable(self) -> frozenset[int]:
        """The parameters that any rule may freeze for a step."""
        return frozenset[int]().union(*(fitted.parameters for fitted in self.fit.rules))

    @property
    def first_step(self) -> int:
        """Nothing is skipped before it."""
        return min((f.start for f in self.fit.rules if not is_exact(f.rule)), default=0)

    def at(self, step: int, history: History | None = None) -> Skipped:
        """Call it once for each step, in order: it notes the step's rests in `history`.

        With no history, the rules that go by gradient norms skip nothing.
        """
        held: set[str] = set()
        if any(f.asked <= step < min(f.start, f.end) for f in self.fit.rules):
            held.add("warmup")
        frozen = self.fit.frozen_at(step)
        freezing = frozen
        kinds: dict[str, set[int]] = {}
        stale: set[int] = set()
        if self._resting:
            plain = set(frozen)
            history = history or History.empty(len(self._sizes))
            for rule, layer in self._rests(step, history, frozen, held):
                kinds.setdefault(rule.kind, set()).update(layer.parameters)
                (stale if rule.stale else plain).update(layer.parameters)
            frozen, stale = frozenset(plain | stale), stale - plain
        dropped = self._dropped(step, frozen, held)
        return Skipped(
            frozen=frozen,
            dropped=dropped,
            stale=frozenset(stale and stale.difference(*(self._inside[name] for name in dropped))),
            kinds=tuple(
                (kind, frozenset(numbers))
                for kind, numbers in (("freeze", freezing), *kinds.items())
                if numbers
            ),
            held_by=frozenset(held),
            highways=tuple(fitted for fitted in self._highways if fitted.acts(step)),
        )

    def to_read(self, step: int) -> set[int]:
        """The parameters whose gradient norms `read` needs from this step."""
        return {number for rule in self._resting if rule.reads(step) for number in rule.numbers}

    def read(self, step: int, history: History, norms: Mapping[int, float]) -> None:
        """Take in the norms of the gradients that were computed."""
        for rule in self._resting:
            if rule.reads(step) and (numbers := [n for n in rule.numbers if n in norms]):
                rule.read(history, numbers, np.array([norms[number] for number in numbers]))

    def to_keep(self, step: int, history: History) -> set[int]:
        """The parameters whose gradients from this step may have to fill in for the next one's."""
        kept: set[int] = set()
        for rule in self._resting:
            if rule.stale and rule.due(step + 1):
                # A reading can change which layers the rule wants.
                layers = rule.layers if rule.reads(step) else rule.wanted(step + 1, history)
                kept.update(*(layer.parameters for layer in layers))
        return kept

    def _ramp(self, step: int) -> float:
        return min(1.0, (step - self.fit.warmup + 1) / self.fit.ramp) if self.fit.ramp else 1.0

    def _rests(
        self, step: int, history: History, frozen: frozenset[int], held: set[str]
    ) -> list[tuple[Resting, Layer]]:
        wanted = [
            (rule, layer)
            for rule in self._resting
            if rule.due(step)
            for layer in rule.wanted(step, history)
            if not layer.parameters <= frozen
        ]
        # One draw for all, as layers save most when they rest together.
        if wanted and _draw(self._policy.seed, step, "") >= self._ramp(step):
            held.add("ramp")
            return []
        guards = self._policy.guards
        room = guards.max_skipped * sum(self._sizes)
        skipped, granted = set(frozen), []
        training = set(self.fit.training - frozen)
        # From the input up: a skipped prefix saves its input gradients too.
        for rule, layer in sorted(wanted, key=lambda pair: pair[1].position):
            new = layer.parameters - skipped
            size = sum(self._sizes[number] for number in new)
            last = history.rests.get(layer.name)
            if rule.spaced and last is not None and step - last[0] < guards.min_gap:
                held.add("min_gap")
            elif size > room or training <= new:
                held.add("max_skipped")
            else:
                room -= size
                skipped |= new
                training -= new
                granted.append((rule, layer))
        for name in {layer.name for rule, layer in granted if rule.spaced}:
            before, run = history.rests.get(name, (step, 0))
            history.rests[name] = (step, run + 1 if before == step - 1 else 1)
        return granted

    def _dropped(self, step: int, frozen: frozenset[int], held: set[str]) -> frozenset[str]:
        dropped: list[str] = []
        ramp = self._ramp(step)
        for fitted in self._drops:
            if fitted.acts(step):
                draws = _draws(self._policy.seed, step, fitted.branches)
                taken = draws < fitted.rule.rate * ramp
                dropped += itertools.compress(fitted.branches, taken.tolist())
                if ramp < 1 and (~taken & (draws < fitted.rule.rate)).any():
                    held.add("ramp")
        at_risk = dropped and self._outside <= frozen
        training = self.fit.training - frozen if at_risk else frozenset()
        if training and not training.difference(*(self._inside[name] for name in dropped)):
            useful = (n for n in reversed(self._inside) if not training.isdisjoint(self._inside[n]))
            dropped.remove(next(name for name in useful if name in dropped))
        return frozenset(dropped)
