"""A policy's rules matched to a model's layers and a run's steps."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from gradsift.errors import PolicyError
from gradsift.policy.actions import Action
from gradsift.policy.conflicts import conflicts_in_model
from gradsift.policy.file.problems import listed
from gradsift.policy.names import all_names, covers, nearest, unmatched
from gradsift.policy.rules.base import ResolvedRule, Rule
from gradsift.policy.schema import Policy
from gradsift.records import Model


def uses_shares(policy: Policy) -> bool:
    """Whether the policy cannot be placed in a run of unknown length."""
    points = [point for rule in policy.rules for point in (rule.after, rule.until)]
    if not all(rule.exact for rule in policy.rules):
        points.append(policy.guards.warmup)
    if any(rule.obeys_ramp for rule in policy.rules):
        points.append(policy.guards.ramp)
    return any(isinstance(point, float) and point > 0 for point in points)


class ResolvedPolicy:
    """A policy whose names are matched to one model, and whose points are steps of one run.

    Until a backward pass has shown the model's residual branches, rules for those apply to none.
    """

    def __init__(self, policy: Policy, model: Model, total_steps: int) -> None:
        self.policy = policy
        self.model = model
        self._total_steps = total_steps
        self.warmup = self._step_of(policy.guards.warmup)
        self.ramp = self._step_of(policy.guards.ramp)
        self.rules = list(self._resolve_rules())[::-1]

    def planning(self, action_type: type[Action]) -> list[ResolvedRule]:
        """The rules that plan this type of action."""
        return [one for one in self.rules if issubclass(one.rule.action_type, action_type)]

    def raise_problems(self, others: Collection[str] = ()) -> None:
        """Raise a `PolicyError` that lists its own problems and `others`, if there are any."""
        own = listed(self._problems())
        problems = listed(others) + own
        if own:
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
        for resolved in self.rules:
            found += self._cautions_of(resolved)
        return found

    def _made_for(self) -> str | None:
        """The model that the policy came from, if that is another."""
        source = self.policy.source
        return source.model if source and source.model != self.model.name else None

    def _step_of(self, point: int | float) -> int:
        return point if isinstance(point, int) else round(point * self._total_steps)

    def _resolve_rules(self) -> Iterator[ResolvedRule]:
        """From the last, since within a kind the last matching rule wins."""
        taken: dict[str, set[int | str]] = {}
        for number, rule in reversed(list(enumerate(self.policy.rules, 1))):
            targets = rule.targets(self.model, taken.setdefault(rule.kind, set()))
            taken[rule.kind].update(targets.parameters, targets.modules)
            requested = self._step_of(rule.after or 0)
            start = requested if rule.exact else max(self.warmup, requested)
            end = math.inf if rule.until is None else self._step_of(rule.until)
            yield ResolvedRule(rule, number, self.model, targets, requested, start, end)

    def _problems(self) -> Iterator[str]:
        """Each is slow to word, so they come lazily."""
        by_kind: dict[type[Rule], list[ResolvedRule]] = {}
        for resolved in self.rules:
            by_kind.setdefault(type(resolved.rule), []).append(resolved)
            yield from self._unmatched(resolved)
        for kind, rules in by_kind.items():
            yield from kind.model_problems(rules)
        yield from conflicts_in_model(self.rules)

    def _unmatched(self, resolved: ResolvedRule) -> Iterator[str]:
        rule, number, model = resolved.rule, resolved.number, self.model
        names = all_names(model)
        unknown = unmatched((*rule.layers, *rule.exclude), names)
        for pattern in unknown:
            near = nearest(pattern, [name for name in model.modules if name] or names)
            yield f"rule {number}: no layer is named {pattern!r}; the nearest names are {near}"
        if not unknown and (eligible := rule.eligible(model)):
            what, modules = eligible
            for pattern in unmatched(rule.layers, modules):
                near = nearest(pattern, modules)
                hint = f"the nearest are {near}" if modules else "none was found in this model"
                yield f"rule {number}: {pattern!r} covers no {what}; {hint}"

    def _cautions_of(self, resolved: ResolvedRule) -> Iterator[str]:
        rule, number, targets = resolved.rule, resolved.number, resolved.targets
        if rule.after is not None and resolved.requested_start < resolved.start:
            yield f"The warmup guard holds rule {number} back until step {self.warmup}."
        if not resolved.acts(resolved.start) or 0 < self._total_steps <= resolved.start:
            yield f"Rule {number} never acts: it would start at step {resolved.start}."
        yield from rule.cautions(resolved)
        parameters = [self.model.parameters[index] for index in sorted(targets.parameters)]
        if targets.complete and not targets.modules and not any(p.trainable for p in parameters):
            yield (
                f"Rule {number} does nothing: its layers are not trained, "
                "or a later rule of its kind applies to them all."
            )
        for names in (parameter.names for parameter in parameters):
            if others := [name for name in names if not covers(rule.layers, [name])]:
                named = next(name for name in names if name not in others)
                yield f"Rule {number} skips {others[0]} along with {named}: they are one weight."
