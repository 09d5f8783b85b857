"""The interface of a rule. `docs/guides/extending.md` shows how to add one."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import model_validator

from gradsift.policy.actions import Action, DropBranches, SkipParameters, union
from gradsift.policy.guards import Guards
from gradsift.policy.history import History
from gradsift.policy.names import covers
from gradsift.policy.rules.context import ProfileFacts, StepContext
from gradsift.policy.section import Section
from gradsift.policy.values import Names, Point, earlier
from gradsift.records import Floats, Model


class Targets(NamedTuple):
    """The parts of a model that one rule applies to."""

    #: Indices into `Model.parameters`.
    parameters: frozenset[int] = frozenset()
    modules: tuple[str, ...] = ()
    #: False until a backward pass has shown the model's residual branches, if the rule needs them.
    complete: bool = True


class Setting(NamedTuple):
    """A rule that the advisor should try on a profile."""

    #: What it does, as the subject of a sentence: "Skipping the first layers in one step of 3".
    text: str
    rule: Rule


class Rule(Section):
    """One entry in a policy's `rules`. A subclass is a kind of rule, and its fields are its keys.

    A subclass gives `kind` a default, sets `summary`, and writes `describe` and `actions`. The
    other methods have defaults that suit a rule which skips parameters.
    """

    #: One sentence on what this kind of rule does, for the dashboard.
    summary: ClassVar[str]
    #: The type of action that it plans.
    action_type: ClassVar[type[Action]] = SkipParameters
    #: The types of action that no other rule may plan for the same modules.
    conflicts_with: ClassVar[tuple[type[Action], ...]] = ()
    #: Whether the `ramp` guard makes it skip less at first.
    obeys_ramp: ClassVar[bool] = False
    #: Whether it saves time inside compiled code, whose backward pass is one operation.
    works_compiled: ClassVar[bool] = False

    kind: str
    #: `*` matches within one dotted segment, and a name covers all below it.
    layers: Names = ("*",)
    exclude: Names = ()
    #: The first step at which the rule acts.
    after: Point | None = None
    #: The first step at which it no longer does.
    until: Point | None = None
    reason: str | None = None

    @property
    def exact(self) -> bool:
        """Whether it leaves the gradients as they are, in which case no guard holds it back."""
        return False

    def describe(self) -> str:
        """What it does to one of its layers, as in "it is frozen"."""
        raise NotImplementedError

    def covers(self, names: Collection[str]) -> bool:
        """Whether it applies to something that has these names. A tied weight has several."""
        return covers(self.layers, names) and not covers(self.exclude, names)

    # What it applies to.

    def targets(self, model: Model, taken: Collection[int | str]) -> Targets:
        """`taken` has the parameters and modules that later rules of this kind apply to."""
        free = ((n, parameter) for n, parameter in enumerate(model.parameters) if n not in taken)
        return Targets(frozenset(n for n, parameter in free if self.covers(parameter.names)))

    def eligible(self, model: Model) -> tuple[str, Sequence[str]] | None:
        """If it can apply to only some modules: what they are called, and their names."""
        return None

    # What can be wrong with it.

    def guard_problems(self, guards: Guards) -> Iterable[tuple[str, str]]:
        """The keys that contradict the policy's guards, each with the cause and the fix."""
        return ()

    @classmethod
    def model_problems(cls, rules: Sequence[ResolvedRule]) -> Iterable[str]:
        """Why all the rules of this kind, taken together, cannot be applied to their model."""
        return ()

    def cautions(self, resolved: ResolvedRule) -> Iterable[str]:
        """Ways in which it can be applied, but may not do what its author meant."""
        return ()

    # What it does in a step.

    def actions(self, resolved: ResolvedRule) -> Sequence[Action]:
        """The most that it can do in a step. It is called once, and kept as `resolved.actions`."""
        raise NotImplementedError

    def plan(self, resolved: ResolvedRule, context: StepContext) -> Sequence[Action]:
        """What it does in one step between its start and its end. By default, all that it can."""
        return resolved.actions

    @property
    def steady(self) -> bool:
        """Whether it plans the same in every step after the ramp, so that a plan can be reused."""
        return False

    @property
    def period(self) -> int | None:
        """If its plan depends on the steps before: after how many steps its pattern repeats."""
        return None

    def norms_to_read(self, resolved: ResolvedRule, step: int) -> Sequence[int]:
        """The parameters whose gradient norms it needs from this step."""
        return ()

    def read_norms(self, history: History, parameters: list[int], norms: Floats) -> None:
        """Remember the norms that `norms_to_read` asked for, as far as they were computed."""

    def gradients_to_keep(self, resolved: ResolvedRule, context: StepContext) -> Iterable[int]:
        """The parameters whose gradients from this step it may reuse in the next."""
        return ()

    # Which settings are worth trying.

    @classmethod
    def settings(cls, facts: ProfileFacts) -> Iterable[Setting]:
        """The advisor predicts the saving of each, and reports the best."""
        return ()

    @classmethod
    def example(cls, facts: ProfileFacts) -> Self | None:
        """A rule for the dashboard's controls to start from. None if this model cannot take one."""
        return cls.model_validate({"layers": [facts.first_layer]})

    @classmethod
    def reconcile(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """After an edit in the dashboard, bring the keys that have no control into line."""
        return keys

    @model_validator(mode="after")
    def _can_act(self) -> Self:
        if not self.layers:
            raise ValueError("layers is empty; name a layer, or remove the rule")
        if self.after is not None and self.until is not None:
            same = type(self.after) is type(self.until) and self.after == self.until
            if same or earlier(self.until, self.after):
                raise ValueError(
                    "until is not later than after, so the rule never acts; make until the later"
                )
        return self


@dataclass(frozen=True, eq=False)
class ResolvedRule:
    """A rule whose names are matched to one model, and whose points are steps of one run."""

    rule: Rule
    #: Its place in the file, from 1.
    number: int
    model: Model
    targets: Targets
    #: The step that the rule asks to start at, and the one that the warm-up lets it start at.
    requested_start: int
    start: int
    end: float

    def acts(self, step: int) -> bool:
        return self.start <= step < self.end

    @functools.cached_property
    def actions(self) -> Sequence[Action]:
        return self.rule.actions(self)

    @functools.cached_property
    def affected_parameters(self) -> frozenset[int]:
        """Its own parameters, and those inside the residual branches that it may drop."""
        dropped = union(one.branches for one in self.actions if isinstance(one, DropBranches))
        inside = (b.parameters for b in self.model.branches or () if b.name in dropped)
        return self.targets.parameters.union(*inside)
