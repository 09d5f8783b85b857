"""The `branch_drop` rule."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Literal, Self

from pydantic import Field

from gradsift.policy.actions import DropBranches
from gradsift.policy.rules.base import ResolvedRule, Rule, Targets
from gradsift.policy.rules.context import ProfileFacts, StepContext
from gradsift.policy.values import Share
from gradsift.records import Model


class BranchDrop(Rule):
    """Each residual branch is left out of a step's backward pass with probability `rate`."""

    summary = "Leaves residual branches out of some backward passes."
    action_type = DropBranches
    obeys_ramp = True

    kind: Literal["branch_drop"] = "branch_drop"
    rate: Share = Field(title="Rate")

    @property
    def steady(self) -> bool:
        return self.rate == 1

    def describe(self) -> str:
        return f"its residual branch is left out of {self.rate:.0%} of the backward passes"

    def targets(self, model: Model, taken: Collection[int | str]) -> Targets:
        names = (branch.name for branch in model.branches or () if branch.name not in taken)
        covered = tuple(name for name in names if self.covers([name]))
        return Targets(modules=covered, complete=model.branches is not None)

    def eligible(self, model: Model) -> tuple[str, list[str]] | None:
        if model.branches is None:
            return None
        return "residual branch", [branch.name for branch in model.branches]

    def actions(self, resolved: ResolvedRule) -> list[DropBranches]:
        return [DropBranches(self.kind, frozenset(resolved.targets.modules))]

    def plan(self, resolved: ResolvedRule, context: StepContext) -> list[DropBranches]:
        branches = resolved.targets.modules
        draws = context.draws(branches)
        dropped = draws < self.rate * context.ramp
        if context.ramp < 1 and (~dropped & (draws < self.rate)).any():
            context.held_by.add("ramp")
        return [DropBranches(self.kind, frozenset(itertools.compress(branches, dropped.tolist())))]

    @classmethod
    def example(cls, facts: ProfileFacts) -> Self | None:
        return cls(rate=0.3) if facts.model.branches else None
