"""What a step can do differently from plain backpropagation.

Rules plan actions. The advisor predicts the time that actions save, and a mechanism in
`perforate/mechanisms/` carries out each type of action. Neither of them needs to know the rule.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from gradsift.policy.names import covers
from gradsift.records import Level


@dataclass(frozen=True)
class Action:
    """One thing to do in a step. Parameters are indices into `Model.parameters`."""

    #: The kind of the rule that planned it, as the table `skips` shows it.
    kind: str

    @property
    def exact(self) -> bool:
        """Whether the gradients stay those of plain backpropagation, up to rounding."""
        return False

    def exact_part(self) -> Action | None:
        """What is left of it while the guards allow no change to the gradients."""
        return self if self.exact else None


@dataclass(frozen=True)
class SkipParameters(Action):
    """Compute no gradient for these parameters."""

    parameters: frozenset[int]
    #: Those of them whose optimizer gets their last gradient again.
    stale: frozenset[int] = frozenset()
    #: Those of them whose `requires_grad` is cleared in the forward pass, which saves more.
    cleared: frozenset[int] = frozenset()


@dataclass(frozen=True, kw_only=True)
class SkipLayer(SkipParameters):
    """Skip one layer's parameters, if the guards `ramp`, `min_gap` and `max_skipped` allow it."""

    layer: str
    #: The layer's place in execution order.
    position: int
    obeys_min_gap: bool


@dataclass(frozen=True)
class DropBranches(Action):
    """Leave these residual branches out of the backward pass."""

    branches: frozenset[str]


@dataclass(frozen=True)
class SkipRows(Action):
    """Leave the zero rows of a gradient out of the backward matrix products of these modules."""

    modules: frozenset[str]
    #: Above 0, rows are also sampled for the weight gradient, which adds this share of variance.
    variance: float = 0.0

    @property
    def exact(self) -> bool:
        return not self.variance

    def exact_part(self) -> SkipRows:
        return replace(self, variance=0.0)


@dataclass(frozen=True)
class Truncate(Action):
    """Use Highway-BP, which leaves out the gradient's paths through more than k costly steps."""

    level: Level
    #: Through the time steps of recurrent layers, or through residual connections.
    along: Literal["time", "depth"]
    #: The recurrent layers, or the last module of each residual branch that is known so far.
    modules: tuple[str, ...]
    #: The rule's own names, for the residual connections that only a backward pass shows.
    layers: tuple[str, ...]
    exclude: tuple[str, ...]
    #: If set, k is checked at regular steps from `start`, and rises until it reaches this cosine.
    min_cosine: float | None
    max_k: int
    start: int
    #: The rule's place in the file, from 1.
    number: int

    @property
    def exact(self) -> bool:
        return self.level.k is None

    @property
    def checked(self) -> bool:
        """Whether k is checked against the true gradient, which takes extra backward passes."""
        return not self.exact and self.min_cosine is not None

    def covers(self, module: str) -> bool:
        return covers(self.layers, [module]) and not covers(self.exclude, [module])


#: The steps between two checks of a `Truncate` action's k.
CHECK_EVERY = 100

_A = TypeVar("_A", bound=Action)
_T = TypeVar("_T")


@dataclass(frozen=True)
class StepPlan:
    """All the actions of one step."""

    actions: tuple[Action, ...] = ()
    #: The guards that held a rule back.
    held_by: frozenset[str] = frozenset()

    @classmethod
    def skipping(cls, parameters: Collection[int], *, cleared: bool = True) -> StepPlan:
        """A step that only skips these parameters, for the advisor to predict its saving."""
        skipped = frozenset(parameters)
        return cls(
            (SkipParameters("freeze", skipped, cleared=skipped if cleared else frozenset()),)
        )

    @classmethod
    def dropping(cls, branch: str) -> StepPlan:
        return cls((DropBranches("branch_drop", frozenset([branch])),))

    def of(self, action_type: type[_A]) -> list[_A]:
        return [action for action in self.actions if isinstance(action, action_type)]

    @functools.cached_property
    def skipped(self) -> frozenset[int]:
        """The parameters that are skipped. Those inside dropped branches are not among them."""
        return union(action.parameters for action in self.of(SkipParameters))

    @functools.cached_property
    def stale(self) -> frozenset[int]:
        return union(action.stale for action in self.of(SkipParameters))

    @functools.cached_property
    def cleared(self) -> frozenset[int]:
        return union(action.cleared for action in self.of(SkipParameters))

    @functools.cached_property
    def dropped(self) -> frozenset[str]:
        return union(action.branches for action in self.of(DropBranches))

    @functools.cached_property
    def exact(self) -> bool:
        return all(action.exact for action in self.actions)

    def exact_only(self, held_by: Collection[str]) -> StepPlan:
        """What is left of the plan when these guards stop all skipping."""
        return StepPlan(exact_parts(self.actions), frozenset(held_by))


def exact_parts(actions: Iterable[Action]) -> tuple[Action, ...]:
    return tuple(filter(None, (action.exact_part() for action in actions)))


def union(sets: Iterable[frozenset[_T]]) -> frozenset[_T]:
    """A single set is returned itself, so that steps which skip the same share one object."""
    first, *others = list(sets) or [frozenset()]
    return first.union(*others) if others else first
