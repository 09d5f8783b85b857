"""The `rows` rule."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, Self

from pydantic import Field

from gradsift.policy.actions import SkipRows
from gradsift.policy.rules.base import ResolvedRule, Rule, Targets
from gradsift.policy.rules.context import ProfileFacts
from gradsift.policy.values import Share
from gradsift.records import Model


class Rows(Rule):
    """Rows of a linear layer's gradient that are all zero are left out of its backward products."""

    summary = "Leaves padding and ignored labels out of the backward pass of linear layers."
    action_type = SkipRows

    kind: Literal["rows"] = "rows"
    #: What sampling the other rows may add to a weight gradient's variance, as a share of it.
    variance: Share = Field(0.0, title="Added variance")

    @property
    def exact(self) -> bool:
        return not self.variance

    @property
    def steady(self) -> bool:
        return True

    def describe(self) -> str:
        sampled = ", and the others are sampled for its weight gradient" if self.variance else ""
        return f"any zero rows are left out of its backward matrix products{sampled}"

    def targets(self, model: Model, taken: Collection[int | str]) -> Targets:
        """Any module may multiply matrices, as a tied head does without parameters of its own."""
        plain = (name for name in model.modules if model.compiled_part(name) is None)
        return Targets(modules=tuple(n for n in plain if n not in taken and self.covers([n])))

    def eligible(self, model: Model) -> tuple[str, tuple[str, ...]]:
        return "module", model.modules

    def actions(self, resolved: ResolvedRule) -> list[SkipRows]:
        return [SkipRows(self.kind, frozenset(resolved.targets.modules), self.variance)]

    @classmethod
    def example(cls, facts: ProfileFacts) -> Self | None:
        return None if facts.model.compiled == ("",) else cls()
