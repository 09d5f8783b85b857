"""The policies that the advisor weighs, each with its price, its likely harm and its reasons."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradsift.advisor.analysis.thresholds import Threshold
from gradsift.advisor.cost.harm import Harm, of_training_less
from gradsift.advisor.cost.pricing import predict, saving
from gradsift.advisor.cost.replay import replay
from gradsift.advisor.recommendation.highway import HighwayAdvice
from gradsift.advisor.recommendation.search import (
    SHORT_WARMUP,
    Drop,
    Found,
    Search,
    Stage,
    prefixes,
)
from gradsift.policy import (
    BranchDrop,
    Fisher,
    Freeze,
    Guards,
    Magnitude,
    Periodic,
    Policy,
    Rule,
    Schedule,
)
from gradsift.policy.names import covers, shortest
from gradsift.policy.schema import FORMAT
from gradsift.records import Graph, Model, RunData, some_of

GoalName = Literal["careful", "balanced", "fast"]


class Goal(NamedTuple):
    #: The most harm that it accepts for the last bit of time saved.
    price: float
    #: The most harm that it accepts in all, as a share of the control's.
    limit: float


GOALS: dict[GoalName, Goal] = {
    "careful": Goal(0.8, 0.5),
    "balanced": Goal(2.0, 0.95),
    "fast": Goal(3.0, 1.0),
}
#: A smaller saving is lost in the noise of timing, and not worth any risk to quality.
WORTHWHILE = 0.05
_CHEAPER = 0.9
_LOWEST_PRICE = 0.05
# Enough steps in each part of a run to tell a rule that has no chance. A profile ends with this
# search, in the user's own process.
_GLANCE = 12
# With this many layers, one round of the rules' period tells as much.
_MANY_LAYERS, _BRIEF_GLANCE = 500, 3


@dataclass(frozen=True)
class Candidate:
    #: What it does, as the subject of a sentence.
    text: str
    policy: Policy
    saving: float
    harm: float

    @property
    def kinds(self) -> str:
        return " and ".join(dict.fromkeys(rule.kind for rule in self.policy.rules))

    @property
    def against_control(self) -> float | None:
        """Its harm over that of saving the same time with fewer steps. None if it saves none."""
        return self.harm / of_training_less(self.saving) if self.saving > 0 else None

    def within(self, goal: Goal) -> bool:
        return self.saving >= WORTHWHILE and self.harm <= goal.limit * of_training_less(self.saving)

    def worth(self, goal: Goal) -> float:
        return goal.price * self.saving - self.harm


class Candidates:
    def __init__(self, data: RunData, graph: Graph, total_steps: int) -> None:
        self._data = data
        self._model = data.model
        self._graph = graph
        self._total_steps = total_steps
        self.harm = Harm(data, graph)

    def scheduled(self, goal: Goal) -> Candidate | None:
        """The best mix of `freeze` and `branch_drop` that stays within the goal's limit."""
        search, price = Search(self._model, self._graph, self.harm), goal.price
        candidate = last = None
        while price > _LOWEST_PRICE:
            found = search.best(price)
            price *= _CHEAPER
            if not found.stages and not found.drops:
                break
            if found != last and found.harm <= goal.limit * of_training_less(found.saving):
                last, candidate = found, self._priced(self._from_search(found))
                if candidate.within(goal) or candidate.saving < WORTHWHILE:
                    break
        return candidate

    def _from_search(self, found: Found) -> Candidate:
        guards = Guards()
        if found.stages and found.stages[0].after == SHORT_WARMUP:
            reason = "The first layers were trained before, so they need only a short warm-up."
            guards = Guards(warmup=SHORT_WARMUP, reason=reason)
        rules = (*self._freezes(found, guards), *self._drops(found, guards))
        policy = Policy(format=FORMAT, guards=guards, rules=rules)
        return Candidate(self._text(found), policy, found.saving, found.harm)

    def intermittent(self, thresholds: Sequence[Threshold], goal: Goal) -> Iterator[Candidate]:
        """The best setting of each intermittent rule, under the default guards."""
        for settings in (self._periodic(), self._magnitude(thresholds), self._fisher()):
            tried = [self._weigh(text, rule) for text, rule in settings]
            if tried:
                best = max(tried, key=lambda candidate: candidate.worth(goal))
                yield self._priced(best) if best.within(goal) else best

    def highway(self, advice: HighwayAdvice) -> Candidate | None:
        if advice.rule is None or (policy := advice.policy()) is None:
            return None
        layers, k = some_of([name.strip("*") for name in advice.rule.layers]), advice.rule.k
        if k == "exact":
            text, harm = f"The restructured, exact backward pass in {layers}", 0.0
        else:  # The squared error, as for a dropped branch.
            text, harm = f"Highway-BP at k = {k} in {layers}", 1 - (advice.cosine or 0.0) ** 2
        return self._priced(Candidate(text, policy, 0.0, harm))

    def together(self, highway: Candidate, other: Candidate) -> Candidate | None:
        """None if the other skips the recurrent layers, whose time is then no longer there."""
        [rule] = highway.policy.rules
        skipped = Schedule(other.policy, self._model, self._total_steps).fit.rules
        names = [self._model.parameters[n].name for fitted in skipped for n in fitted.parameters]
        dropped = [name for fitted in skipped for name in fitted.branches]
        inside = (b.parameters for b in self._model.branches or () if b.name in dropped)
        names += [self._model.parameters[n].name for numbers in inside for n in numbers]
        if covers(rule.layers, [*names, *dropped]):
            return None
        policy = other.policy.model_copy(update={"rules": (*other.policy.rules, rule)})
        text = f"{other.text}, with {highway.text.replace('The', 'the', 1)},"
        return self._priced(Candidate(text, policy, 0.0, other.harm + highway.harm))

    def _priced(self, candidate: Candidate) -> Candidate:
        """With its saving from a full replay, in place of the search's estimate."""
        saved = predict(candidate.policy, self._data, self._total_steps)
        return dataclasses.replace(candidate, saving=saved)

    def _weigh(self, text: str, rule: Rule) -> Candidate:
        policy = Policy(format=FORMAT, rules=(rule,))
        glance = _GLANCE if len(self._model.layers) < _MANY_LAYERS else _BRIEF_GLANCE
        simulated = replay(policy, self._data, self._total_steps, glance)
        return Candidate(
            text, policy, saving(simulated, self._data), self.harm.of_resting(simulated)
        )

    def _periodic(self) -> Iterator[tuple[str, Rule]]:
        guards, parameters = Guards(), self._model.parameters
        room = guards.max_skipped * sum(parameter.size for parameter in parameters)
        fitting = [p for p in prefixes(self._model) if sum(parameters[n].size for n in p) <= room]
        if prefix := fitting[-1]:
            reason = f"They earn {self._share(prefix):.0%} of the loss decrease."
            names = _names(self._model, prefix)
            rule = Periodic(layers=names, skip_every=guards.min_gap, after=0.5, reason=reason)
            yield f"Resting the first layers one step in {guards.min_gap}", rule

    def _magnitude(self, thresholds: Sequence[Threshold]) -> Iterator[tuple[str, Rule]]:
        for one in thresholds[1:2]:
            reason = f"In the profile, {one.skips:.0%} of layers' norms were under this threshold."
            rule = Magnitude(threshold=one.threshold, reason=reason)
            yield f"Resting layers under {one.threshold:g} of their usual norm", rule

    def _fisher(self) -> Iterator[tuple[str, Rule]]:
        for fraction in (0.2, 0.4):
            reason = "The layers with the least Fisher information change the loss least."
            rule = Fisher(fraction=fraction, update_every=3, reason=reason)
            yield f"Resting the {fraction:.0%} of layers with least information", rule

    def _freezes(self, found: Found, guards: Guards) -> Iterator[Freeze]:
        for before, stage in itertools.pairwise([Stage(0.0, frozenset(), 0.0), *found.stages]):
            added = stage.prefix - before.prefix
            [settled] = self.harm.settled([stage.prefix])
            why = (
                "They were trained before, and move little."
                if settled
                else "This late in the run, the time is worth more."
            )
            reason = (
                f"They earn {self._share(added):.0%} of the loss decrease, and their backward pass "
                f"takes {stage.saving - before.saving:.0%} of a step. {why}"
            )
            after = _unless_warmup(stage.after, guards)
            yield Freeze(layers=_names(self._model, added), after=after, reason=reason)

    def _drops(self, found: Found, guards: Guards) -> Iterator[BranchDrop]:
        def order(name: str) -> Drop:
            return found.drops[name]

        for drop, group in itertools.groupby(sorted(found.drops, key=order), order):
            names = tuple(group)
            largest = max(self._graph.effects.get(name, 1.0) for name in names)
            reason = f"Each changes the gradient that passes it by {largest:.0%} or less."
            after = _unless_warmup(drop.after, guards)
            yield BranchDrop(layers=names, rate=drop.rate, after=after, reason=reason)

    def _share(self, parameters: frozenset[int]) -> float:
        return float(self.harm.progress[list(parameters)].sum())

    def _text(self, found: Found) -> str:
        parts = []
        if found.drops:
            count = len(self._model.branches or ())
            parts.append(
                f"leaving {len(found.drops)} of {count} residual branches out of some backward "
                "passes"
            )
        if found.stages:
            growing = "a growing set of" if len(found.stages) > 1 else "the"
            parts.append(
                f"freezing {growing} first layers from {found.stages[0].after:.0%} of the run"
            )
        return " and ".join(parts).capitalize()


def _unless_warmup(after: float, guards: Guards) -> float | None:
    """A rule with no start of its own follows the warm-up when someone edits that."""
    return None if after == guards.warmup else after


def _names(model: Model, chosen: frozenset[int]) -> tuple[str, ...]:
    """In execution order. A layer that does not train may be covered along with them."""
    order = {name: position for position, name in enumerate(model.layers)}
    numbers = sorted(chosen, key=lambda number: (order[model.parameters[number].layer], number))
    others = (p for n, p in enumerate(model.parameters) if n not in chosen and p.trainable)
    return tuple(
        shortest(
            [name for number in numbers for name in model.parameters[number].names],
            [name for parameter in others for name in parameter.names],
        )
    )
