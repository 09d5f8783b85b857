"""Which layers skip at which step.

The one schedule drives both `apply` and the prediction, so that they cannot disagree.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeVar

from gradsift.errors import PolicyError
from gradsift.policy.names import all_names, covers, nearest
from gradsift.policy.schema import BranchDrop, Freeze, Policy
from gradsift.records import Model, label

_R = TypeVar("_R", Freeze, BranchDrop)


@dataclass(frozen=True)
class Skipped:
    """What one step leaves out."""

    #: Indices into `Model.parameters`.
    frozen: frozenset[int] = frozenset()
    #: Names of branches.
    dropped: frozenset[str] = frozenset()


def _draw(seed: int, step: int, branch: str) -> float:
    """Uniform in [0, 1). A hash has no state to resume, and leaves the user's generators alone."""
    digest = hashlib.blake2b(f"{seed}/{step}/{branch}".encode(), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48


def _matches(rule: Freeze | BranchDrop, names: Collection[str]) -> bool:
    return covers(rule.layers, names) and not covers(rule.exclude, names)


def uses_shares(policy: Policy) -> bool:
    """Whether the policy cannot be placed in a run of unknown length."""
    points = [point for rule in policy.rules for point in (rule.after, rule.until)]
    if policy.rules:
        points.append(policy.guards.warmup)
    if any(isinstance(rule, BranchDrop) for rule in policy.rules):
        points.append(policy.guards.ramp)
    return any(isinstance(point, float) and point > 0 for point in points)


class Schedule:
    """A policy fitted to a model and a run's length. Raises `PolicyError` if it does not fit.

    While the model's branches are unknown, `branch_drop` rules drop nothing.
    """

    def __init__(self, policy: Policy, model: Model, total_steps: int) -> None:
        self._policy = policy
        self._model = model
        self._total_steps = total_steps
        self._warmup = self._step_of(policy.guards.warmup)
        self._ramp = self._step_of(policy.guards.ramp)

        self._trainable = {i for i, parameter in enumerate(model.parameters) if parameter.trainable}
        self._frozen: dict[Freeze, set[int]] = {}
        for index, parameter in enumerate(model.parameters):
            if freeze := self._last_match(Freeze, parameter.names):
                self._frozen.setdefault(freeze, set()).add(index)
        self._dropped: dict[BranchDrop, set[str]] = {}
        for branch in model.branches or ():
            if drop := self._last_match(BranchDrop, [branch.name]):
                self._dropped.setdefault(drop, set()).add(branch.name)

        if problems := self._problems():
            listed = "".join(f"\n  - {problem}" for problem in problems)
            made_for = policy.source.model if policy.source else None
            origin = f" It was made for {made_for}." if made_for not in (None, model.name) else ""
            raise PolicyError(
                f"The policy does not fit this model ({model.name}).{origin}{listed}\n"
                "Edit the policy, or profile this model and run `gradsift recommend`."
            )

    @property
    def freezable(self) -> set[int]:
        """The parameters that are frozen at any point."""
        return set().union(*self._frozen.values())

    def at(self, step: int) -> Skipped:
        frozen: set[int] = set()
        for freeze, parameters in self._frozen.items():
            if self._acts(freeze, step):
                frozen |= parameters
        dropped: set[str] = set()
        ramp = min(1.0, (step - self._warmup + 1) / self._ramp) if self._ramp else 1.0
        for drop, branches in self._dropped.items():
            if self._acts(drop, step):
                rate = drop.rate * ramp
                dropped.update(b for b in branches if _draw(self._policy.seed, step, b) < rate)
        if dropped:
            self._spare_a_branch(self._trainable - frozen, dropped)
        return Skipped(frozenset(frozen), frozenset(dropped))

    def cautions(self) -> list[str]:
        """Ways in which the policy fits, but may not do what its author meant."""
        found = []
        source = self._policy.source
        if source and source.model not in (None, self._model.name):
            found.append(
                f"The policy was made for {source.model} and this model is {self._model.name}, "
                "so its prediction may not hold."
            )
        for number, rule in enumerate(self._policy.rules, 1):
            if rule.after is not None and self._step_of(rule.after) < self._warmup:
                found.append(
                    f"The warmup guard holds rule {number} back until step {self._warmup}."
                )
            start = self._start(rule)
            if not self._acts(rule, start) or 0 < self._total_steps <= start:
                found.append(f"Rule {number} never acts: it would start at step {start}.")
            if isinstance(rule, Freeze):
                idle = self._trainable.isdisjoint(self._frozen.get(rule, ()))
            else:
                idle = self._model.branches is not None and rule not in self._dropped
            if idle:
                found.append(
                    f"Rule {number} does nothing: its layers are not trained, "
                    "or a later rule of its kind takes them all."
                )
        for freeze, parameters in self._frozen.items():
            for index in sorted(parameters):
                names = self._model.parameters[index].names
                if others := [name for name in names if not covers(freeze.layers, [name])]:
                    named = next(name for name in names if name not in others)
                    found.append(f"Freezing {named} also freezes {others[0]}: they are one weight.")
        return found

    def _spare_a_branch(self, training: set[int], dropped: set[str]) -> None:
        """Leave something to train: `backward()` raises on a loss that needs no gradient."""
        branches = [branch for branch in self._model.branches or () if branch.name in dropped]
        if not training.difference(*(branch.parameters for branch in branches)):
            useful = [branch for branch in branches if not training.isdisjoint(branch.parameters)]
            dropped.difference_update(branch.name for branch in useful[-1:])

    def _step_of(self, point: int | float) -> int:
        return point if isinstance(point, int) else round(point * self._total_steps)

    def _start(self, rule: Freeze | BranchDrop) -> int:
        return max(self._warmup, self._step_of(rule.after or 0))

    def _acts(self, rule: Freeze | BranchDrop, step: int) -> bool:
        return self._start(rule) <= step and (
            rule.until is None or step < self._step_of(rule.until)
        )

    def _last_match(self, kind: type[_R], names: Collection[str]) -> _R | None:
        for rule in reversed(self._policy.rules):
            if isinstance(rule, kind) and _matches(rule, names):
                return rule
        return None

    def _problems(self) -> list[str]:
        names = all_names(self._model)
        branches = [branch.name for branch in self._model.branches or ()]
        problems = []
        for number, rule in enumerate(self._policy.rules, 1):
            unknown = [p for p in (*rule.layers, *rule.exclude) if not covers([p], names)]
            problems += [
                f"rule {number}: no layer is named {pattern!r}; the nearest names are "
                + nearest(pattern, [name for name in self._model.modules if name] or names)
                for pattern in unknown
            ]
            if isinstance(rule, BranchDrop) and self._model.branches is not None and not unknown:
                problems += [
                    f"rule {number}: {pattern!r} covers no residual branch; "
                    + (
                        f"the nearest branches are {nearest(pattern, branches)}"
                        if branches
                        else "none was found in this model"
                    )
                    for pattern in rule.layers
                    if not covers([pattern], branches)
                ]
        for start in sorted({self._start(freeze) for freeze in self._frozen}):
            if self._trainable and self.at(start).frozen >= self._trainable:
                last = label(self._model.parameters[max(self._trainable)].layer)
                problems.append(
                    f"from step {start} every parameter is frozen, so nothing would train; "
                    f"exclude a layer, such as {last}"
                )
                break
        return problems
