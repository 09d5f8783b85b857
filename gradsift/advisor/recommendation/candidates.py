"""The policies that the advisor considers, each with its saving, its harm and its reasons."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradsift.advisor.analysis.outlook import Outlook
from gradsift.advisor.analysis.thresholds import Threshold
from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.cost.harm import of_training_less
from gradsift.advisor.cost.pricing import ANY_LENGTH, predict, saving
from gradsift.advisor.cost.replay import simulate
from gradsift.advisor.recommendation.highway import HighwayAdvice
from gradsift.advisor.recommendation.search import SHORT_WARMUP, Drop, Search, SearchResult, Stage
from gradsift.policy import Guards, Policy
from gradsift.policy.compiled import compiled_problems
from gradsift.policy.names import in_words, names_for
from gradsift.policy.resolved import ResolvedPolicy
from gradsift.policy.rules import RULES
from gradsift.policy.rules.base import Setting
from gradsift.policy.rules.branch_drop import BranchDrop
from gradsift.policy.rules.context import ProfileFacts
from gradsift.policy.rules.freeze import Freeze
from gradsift.policy.rules.rows import Rows
from gradsift.policy.schema import FORMAT
from gradsift.records import Graph, RunData, some_of

GoalName = Literal["careful", "balanced", "fast"]


class Goal(NamedTuple):
    """How much learning a user is willing to give up for time."""

    #: The most harm that it accepts for the last bit of time saved.
    price: float
    #: The most harm that it accepts in all, as a share of the control's.
    limit: float


GOALS: dict[GoalName, Goal] = {
    "careful": Goal(0.8, 0.5),
    "balanced": Goal(1.6, 0.9),
    "fast": Goal(3.0, 1.0),
}
#: A smaller saving is lost in the noise of timing, and not worth any risk to quality.
WORTHWHILE = 0.05
#: The same for the `rows` rule, which risks nothing.
WORTHWHILE_IF_EXACT = 0.02
_ROWS = "Leaving zero rows, such as padding, out of the backward pass"
_CHEAPER = 0.9
_LOWEST_PRICE = 0.05
# Enough steps in each part of a run to tell a rule that has no chance. A profile ends with this
# search, in the user's own process.
_FEW_STEPS = 12
# With this many layers, one round of the rules' period tells as much.
_MANY_LAYERS, _FEWEST_STEPS = 500, 3


@dataclass(frozen=True)
class Candidate:
    """A policy that the advisor could recommend, with its saving and its estimated harm."""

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
    """Makes the policies that the advisor chooses among, for one profile."""

    def __init__(
        self, data: RunData, graph: Graph, estimates: Estimates, total_steps: int | None
    ) -> None:
        self._data = data
        self._model = data.model
        self._graph = graph
        self._estimates = estimates
        self._harm = estimates.harm
        self._outlook = Outlook.of(data, total_steps)
        # What a recompilation costs depends on the run's length.
        assumed = round(data.info.steps / self._outlook.profiled) if graph.eager else ANY_LENGTH
        self._total_steps = total_steps or assumed

    def scheduled(self, goal: Goal) -> Candidate | None:
        """The best mix of `freeze` and `branch_drop` that stays within the goal's limit."""
        search = Search(self._model, self._graph, self._estimates, self._outlook, self._total_steps)
        price = goal.price
        candidate = last = None
        while price > _LOWEST_PRICE:
            found = search.best(price)
            price *= _CHEAPER
            if not found.stages and not found.drops:
                break
            if found != last and found.harm <= goal.limit * of_training_less(found.saving):
                last, candidate = found, self._predicted(self._from_search(found))
                if candidate.within(goal) or candidate.saving < WORTHWHILE:
                    break
        return candidate

    def single_rules(self, thresholds: Sequence[Threshold], goal: Goal) -> Iterator[Candidate]:
        """The best of the settings that each kind of rule offers, under the default guards."""
        facts = ProfileFacts(
            self._model,
            low_norm=low_norm(thresholds),
            prefixes=self._estimates.prefixes,
            loss_shares=self._harm.loss_shares,
        )
        for kind in RULES:
            if tried := [*map(self._estimated, filter(self._can_save, kind.settings(facts)))]:
                best = max(tried, key=lambda candidate: candidate.worth(goal))
                yield self._predicted(best) if best.within(goal) else best

    def rows(self) -> Candidate | None:
        """None if no linear layer has enough zero rows."""
        nodes = [node for node in self._graph.nodes if node.zero_rows and node.compiled is None]
        if not nodes:
            return None
        share = statistics.fmean(
            [one.zero_rows for one in nodes], [one.ms or 1e-9 for one in nodes]
        )
        reason = (
            f"In {len({node.module for node in nodes})} linear layers, {share:.0%} of the "
            "gradient's rows were zero, as they are for padding and for ignored labels."
        )
        policy = Policy(format=FORMAT, rules=(Rows(reason=reason),))
        return self._predicted(Candidate(_ROWS, policy, 0.0, 0.0))

    def together(self, exact: Candidate, other: Candidate) -> Candidate:
        rules = (*exact.policy.rules, *other.policy.rules)
        policy = other.policy.model_copy(update={"rules": rules})
        return self._predicted(dataclasses.replace(other, policy=policy))

    def highway(self, advice: HighwayAdvice) -> Candidate | None:
        if advice.rule is None or (policy := advice.policy()) is None:
            return None
        layers, k = some_of([name.strip("*") for name in advice.rule.layers]), advice.rule.k
        if k == "exact":
            text, harm = f"Using a faster, exact backward pass in {layers}", 0.0
        else:  # The squared error, as for a dropped branch.
            text, harm = f"Using Highway-BP with k = {k} in {layers}", 1 - (advice.cosine or 0) ** 2
        return self._predicted(Candidate(text, policy, 0.0, harm))

    def _can_save(self, setting: Setting) -> bool:
        if not self._model.compiled:
            return True
        policy = Policy(format=FORMAT, rules=(setting.rule,))
        return not any(compiled_problems(ResolvedPolicy(policy, self._model, self._total_steps)))

    def _predicted(self, candidate: Candidate) -> Candidate:
        """With its saving from a full simulation, in place of an estimate."""
        saved = predict(candidate.policy, self._data, self._total_steps)
        return dataclasses.replace(candidate, saving=saved)

    def _estimated(self, setting: Setting) -> Candidate:
        policy = Policy(format=FORMAT, rules=(setting.rule,))
        steps = _FEW_STEPS if len(self._model.layers) < _MANY_LAYERS else _FEWEST_STEPS
        simulated = simulate(policy, self._data, self._total_steps, steps)
        saved, harm = saving(simulated, self._data), self._harm.of_run(simulated, self._outlook)
        return Candidate(setting.text, policy, saved, harm)

    def _from_search(self, found: SearchResult) -> Candidate:
        guards = Guards()
        if found.stages and found.stages[0].after == SHORT_WARMUP:
            reason = "The layers that are frozen first are pretrained, so a short warm-up will do."
            guards = Guards(warmup=SHORT_WARMUP, reason=reason)
        rules = (*self._freezes(found, guards), *self._drops(found, guards))
        policy = Policy(format=FORMAT, guards=guards, rules=rules)
        return Candidate(self._text(found), policy, found.saving, found.harm)

    def _freezes(self, found: SearchResult, guards: Guards) -> Iterator[Freeze]:
        for before, stage in itertools.pairwise([Stage(0.0, frozenset(), 0.0), *found.stages]):
            added = stage.prefix - before.prefix
            [settled] = self._harm.settled([stage.prefix])
            share = float(self._harm.loss_shares[list(added)].sum())
            why = (
                "They are pretrained and barely change, so the later layers can make up for them."
                if settled
                else f"They accounted for {share:.0%} of the loss decrease in the profile, and "
                f"train for the first {stage.after:.0%} of the run."
            )
            if self._outlook.anneals and not settled:
                why += " This relies on the learning rate's cosine decay to zero."
            reason = f"Freezing these layers saves {stage.saving - before.saving:.0%} of a step."
            after = _unless_warmup(stage.after, guards)
            layers = names_for(self._model, added)
            clear_flags = self._model.may_clear_flags or None
            yield Freeze(
                layers=layers, after=after, clear_flags=clear_flags, reason=f"{reason} {why}"
            )

    def _drops(self, found: SearchResult, guards: Guards) -> Iterator[BranchDrop]:
        def order(name: str) -> Drop:
            return found.drops[name]

        for drop, group in itertools.groupby(sorted(found.drops, key=order), order):
            names = tuple(group)
            largest = max(self._graph.effects.get(name, 1.0) for name in names)
            reason = (
                "In the profile, leaving out any one of these residual branches would have changed "
                f"the gradient that reaches the earlier layers by {largest:.0%} or less. Branches "
                f"matter more as training goes on, so this ends at {drop.until:.0%} of the run."
            )
            after = _unless_warmup(Guards().warmup, guards)
            yield BranchDrop(
                layers=names, rate=drop.rate, after=after, until=drop.until, reason=reason
            )

    def _text(self, found: SearchResult) -> str:
        parts = []
        if drops := found.drops.values():
            parts.append(
                f"leaving {len(drops)} of {len(self._model.branches or ())} residual branches out "
                f"of some backward passes until {max(drop.until for drop in drops):.0%} of the run"
            )
        if found.stages:
            first, last = (
                f"{in_words(self._model, stage.prefix)} from {stage.after:.0%} of the run"
                for stage in (found.stages[0], found.stages[-1])
            )
            growing = f", growing to {last}," if len(found.stages) > 1 else ""
            parts.append(f"freezing {first}{growing}")
        text = ", and ".join(parts)
        closing = "," if len(parts) > 1 and not text.endswith(",") else ""
        return text[:1].upper() + text[1:] + closing


def _unless_warmup(after: float, guards: Guards) -> float | None:
    """A rule with no start of its own follows the warm-up when someone edits that."""
    return None if after == guards.warmup else after


def low_norm(thresholds: Sequence[Threshold]) -> tuple[float, float] | None:
    """The middle one of a run's own thresholds, as `ProfileFacts` holds it."""
    return (thresholds[1].threshold, thresholds[1].skips) if thresholds else None
