"""A policy's rules matched to a model's layers and a run's steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from gradsift.errors import PolicyError
from gradsift.policy.file.problems import listed
from gradsift.policy.names import all_names, covers, nearest, unmatched
from gradsift.policy.rules import BranchDrop, Freeze, Highway, Rule, is_exact
from gradsift.policy.schema import Policy, overlap
from gradsift.records import Model, label

_R_co = TypeVar("_R_co", covariant=True)
_R = TypeVar("_R")


@dataclass(frozen=True, eq=False)
class ResolvedRule(Generic[_R_co]):
    """One rule, with what it takes: all that it matches and no later rule of its kind does."""

    rule: _R_co
    #: Its place in the file, from 1.
    number: int
    #: The step that the rule asks to start at, and the one that the warm-up lets it.
    asked: int
    start: int
    end: float
    parameters: frozenset[int]
    #: For `branch_drop`. For `highway`, its joins.
    branches: tuple[str, ...]
    #: For `highway`: its GRUs and LSTMs. None if it covers none, and so takes joins.
    recurrent: tuple[str, ...] | None = None

    def acts(self, step: int) -> bool:
        return self.start <= step < self.end

    def matches(self: ResolvedRule[Rule], name: str) -> bool:
        return _matches(self.rule, [name])


def uses_shares(policy: Policy) -> bool:
    """Whether the policy cannot be placed in a run of unknown length."""
    points = [point for rule in policy.rules for point in (rule.after, rule.until)]
    if not all(map(is_exact, policy.rules)):
        points.append(policy.guards.warmup)
    if any(not isinstance(rule, Freeze | Highway) for rule in policy.rules):
        points.append(policy.guards.ramp)
    return any(isinstance(point, float) and point > 0 for point in points)


class ResolvedPolicy:
    """While the model's branches are unknown, `branch_drop` rules take none."""

    def __init__(self, policy: Policy, model: Model, total_steps: int) -> None:
        self.policy = policy
        self.model = model
        self._total_steps = total_steps
        self.warmup = self._step_of(policy.guards.warmup)
        self.ramp = self._step_of(policy.guards.ramp)
        #: One of these must train in every step: `backward()` raises on a loss that needs none.
        self.training = frozenset(
            number for number, p in enumerate(model.parameters) if p.trainable and not p.unused
        )
        self.rules = list(self._fit_rules())[::-1]
        self._freezes = self.of_kind(Freeze)
        self._frozen: dict[tuple[ResolvedRule[Freeze], ...], frozenset[int]] = {}

    def of_kind(self, kind: type[_R]) -> list[ResolvedRule[_R]]:
        return [fitted for fitted in self.rules if isinstance(fitted.rule, kind)]  # type: ignore[misc]

    def frozen_at(self, step: int) -> frozenset[int]:
        acting = tuple(fitted for fitted in self._freezes if fitted.acts(step))
        if acting not in self._frozen:
            self._frozen[acting] = frozenset[int]().union(*(one.parameters for one in acting))
        return self._frozen[acting]

    def _problems(self) -> Iterator[str]:
        """The ways in which the policy does not fit. Each is slow to word, so they come lazily."""
        for fitted in self.rules:
            yield from self._unmatched(fitted)
        yield from self._highway_problems()
        for start in sorted({fitted.start for fitted in self._freezes}):
            if self.training and self.frozen_at(start) >= self.training:
                last = label(self.model.parameters[max(self.training)].layer)
                yield (
                    f"from step {start} every parameter is frozen, so nothing would train; "
                    f"exclude a layer, such as {last}"
                )
                break

    def refuse(self, others: Collection[str] = ()) -> None:
        """Raise `PolicyError` if there are problems, of the fit or `others`, and list them."""
        misfits = listed(self._problems())
        problems = listed(others) + misfits
        if misfits:
            made_for = self._made_for()
            origin = f" It was made for {made_for}." if made_for else ""
            raise PolicyError(
                f"The policy does not fit this model ({self.model.name}).{origin}{problems}\n"
                "Edit the policy, or profile this model and run `gradsift recommend`."
            )
        if others:
            raise PolicyError(f"The policy cannot be applied:{problems}")

    def cautions(self) -> list[str]:
        """Ways in which the policy fits, but may not do what its author meant."""
        found = []
        if made_for := self._made_for():
            found.append(
                f"The policy was made for {made_for} and this model is {self.model.name}, "
                "so its prediction may not hold."
            )
        for fitted in self.rules:
            found += self._cautions_of(fitted)
        return found

    def _made_for(self) -> str | None:
        """The model that the policy came from, if that is another."""
        source = self.policy.source
        return source.model if source and source.model != self.model.name else None

    def _step_of(self, point: int | float) -> int:
        return point if isinstance(point, int) else round(point * self._total_steps)

    def _fit_rules(self) -> Iterator[ResolvedRule[Rule]]:
        """From the last, since within a kind the last matching rule wins."""
        taken: dict[str, set[int | str]] = {}
        for number, rule in reversed(list(enumerate(self.policy.rules, 1))):
            gone = taken.setdefault(rule.kind, set())
            parameters: list[int] = []
            branches: list[str] = []
            recurrent = None
            if isinstance(rule, Highway):
                if covered := [name for name in self.model.recurrent if _matches(rule, [name])]:
                    recurrent = tuple(name for name in covered if name not in gone)
                    gone.update(recurrent)
                else:
                    branches = [name for name in self.model.joins or () if _matches(rule, [name])]
            elif isinstance(rule, BranchDrop):
                names = (branch.name for branch in self.model.branches or ())
                branches = [name for name in names if name not in gone and _matches(rule, [name])]
            else:
                free = ((n, p) for n, p in enumerate(self.model.parameters) if n not in gone)
                parameters = [n for n, parameter in free if _matches(rule, parameter.names)]
            gone.update(parameters, branches)
            asked = self._step_of(rule.after or 0)
            end = math.inf if rule.until is None else self._step_of(rule.until)
            start = asked if is_exact(rule) else max(self.warmup, asked)
            taking = frozenset(parameters), tuple(branches), recurrent
            yield ResolvedRule(rule, number, asked, start, end, *taking)

    def _highway_problems(self) -> Iterator[str]:
        highways = self.of_kind(Highway)
        deep = [f.number for f in highways if f.recurrent is None and not is_exact(f.rule)]
        if len(deep) > 1:
            yield (
                f"rules {deep[0]} and {deep[1]} both take residual joins, which share one k; "
                "list their layers in one rule"
            )
        for highway, drop in itertools.product(highways, self.of_kind(BranchDrop)):
            if not {*highway.branches, *(highway.recurrent or ())}.isdisjoint(drop.branches):
                yield overlap(highway.number, drop.number)

    def _unmatched(self, fitted: ResolvedRule[Rule]) -> Iterator[str]:
        rule, model = fitted.rule, self.model
        names = all_names(model)
        unknown = unmatched((*rule.layers, *rule.exclude), names)
        for pattern in unknown:
            near = nearest(pattern, [name for name in model.modules if name] or names)
            yield (
                f"rule {fitted.number}: no layer is named {pattern!r}; the nearest names are {near}"
            )
        if isinstance(rule, Highway) and model.joins is not None:
            what, takers = "nn.GRU, nn.LSTM or residual branch", [*model.recurrent, *model.joins]
        elif isinstance(rule, BranchDrop) and model.branches is not None:
            what, takers = "residual branch", [branch.name for branch in model.branches]
        else:
            return
        for pattern in () if unknown else unmatched(rule.layers, takers):
            near = nearest(pattern, takers)
            hint = f"the nearest are {near}" if takers else "none was found in this model"
            yield f"rule {fitted.number}: {pattern!r} covers no {what}; {hint}"

    def _cautions_of(self, fitted: ResolvedRule[Rule]) -> Iterator[str]:
        rule, number = fitted.rule, fitted.number
        if rule.after is not None and fitted.asked < fitted.start:
            yield f"The warmup guard holds rule {number} back until step {self.warmup}."
        if not fitted.acts(fitted.start) or 0 < self._total_steps <= fitted.start:
            yield f"Rule {number} never acts: it would start at step {fitted.start}."
        if isinstance(rule, Highway):
            known = fitted.recurrent is not None or self.model.joins is not None
            idle = known and not fitted.recurrent and not fitted.branches
            if fitted.branches:
                yield _through_joins(rule, number)
        elif isinstance(rule, BranchDrop):
            idle = self.model.branches is not None and not fitted.branches
        else:
            idle = not any(self.model.parameters[n].trainable for n in fitted.parameters)
        if idle:
            yield (
                f"Rule {number} does nothing: its layers are not trained, "
                "or a later rule of its kind takes them all."
            )
        for index in sorted(fitted.parameters):
            names = self.model.parameters[index].names
            if others := [name for name in names if not covers(rule.layers, [name])]:
                named = next(name for name in names if name not in others)
                doing = "Freezing {} also freezes" if rule.kind == "freeze" else "Skipping {} skips"
                yield f"{doing.format(named)} {others[0]}: they are one weight."


def _through_joins(rule: Highway, number: int) -> str:
    if rule.k == "exact":
        return f"Rule {number} changes nothing: through residual joins, k: exact is plain backprop."
    return (
        f"Rule {number} makes training slower: on one device, Highway-BP through residual joins "
        f"takes {rule.k + 2} backward passes a step. It is for testing that k's quality."
    )


def _matches(rule: Rule, names: Collection[str]) -> bool:
    return covers(rule.layers, names) and not covers(rule.exclude, names)
