"""The `highway` rule."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from gradsift.policy.actions import DropBranches, Truncate
from gradsift.policy.rules.base import ResolvedRule, Rule, Targets
from gradsift.policy.rules.context import ProfileFacts
from gradsift.policy.values import Choice, Count, Iterations, Share
from gradsift.records import Level, Model

#: How far `k` may rise under `min_cosine`, unless the rule says.
MAX_K = 32


class Highway(Rule):
    """Highway-BP in the covered GRUs and LSTMs, or if there is none, in the residual branches."""

    summary = "Highway-BP: leaves out the gradient's longest paths."
    action_type = Truncate
    conflicts_with = (DropBranches,)

    kind: Literal["highway"] = "highway"
    #: The most costly Jacobians that a gradient's path may cross.
    k: Annotated[Iterations, Choice(("exact", *range(MAX_K + 1)))]
    #: The share of each skip path that counts as costly.
    gamma: Share = Field(0.0, title="γ")
    #: With it, `k` is measured again now and then, and rises until it reaches this cosine.
    min_cosine: Share | None = None
    max_k: Count | None = None

    @property
    def exact(self) -> bool:
        return self.k == "exact"

    @property
    def steady(self) -> bool:
        return True

    def describe(self) -> str:
        return f"its backward pass is Highway-BP's, with k: {self.k}"

    def targets(self, model: Model, taken: Collection[int | str]) -> Targets:
        if recurrent := self._recurrent(model):
            return Targets(modules=tuple(name for name in recurrent if name not in taken))
        joins = tuple(name for name in model.joins or () if self.covers([name]))
        return Targets(modules=joins, complete=model.joins is not None)

    def eligible(self, model: Model) -> tuple[str, list[str]] | None:
        if model.joins is None:
            return None
        return "nn.GRU, nn.LSTM or residual branch", [*model.recurrent, *model.joins]

    def actions(self, resolved: ResolvedRule) -> list[Truncate]:
        level = Level() if self.k == "exact" else Level(self.k, self.gamma)
        action = Truncate(
            self.kind,
            level,
            along="time" if self._recurrent(resolved.model) else "depth",
            modules=resolved.targets.modules,
            layers=self.layers,
            exclude=self.exclude,
            min_cosine=self.min_cosine,
            max_k=MAX_K if self.max_k is None else self.max_k,
            start=resolved.start,
            number=resolved.number,
        )
        return [action]

    @classmethod
    def model_problems(cls, rules: Sequence[ResolvedRule]) -> Iterator[str]:
        actions = (one for rule in rules for one in rule.actions if isinstance(one, Truncate))
        numbers = [one.number for one in actions if one.along == "depth" and not one.exact]
        if len(numbers) > 1:
            yield (
                f"rules {numbers[0]} and {numbers[1]} both apply to residual connections, which "
                "share one k; list their layers in one rule"
            )

    def cautions(self, resolved: ResolvedRule) -> Iterator[str]:
        if self._recurrent(resolved.model) or not resolved.targets.modules:
            return
        if self.k == "exact":
            yield (
                f"Rule {resolved.number} changes nothing: through residual connections, k: exact "
                "is plain backpropagation."
            )
        else:
            yield (
                f"Rule {resolved.number} makes training slower: on one device, Highway-BP through "
                f"residual connections takes {self.k + 2} backward passes a step. Use it only to "
                "test how well a model trains at that k."
            )

    @classmethod
    def example(cls, facts: ProfileFacts) -> Self | None:
        if not facts.model.recurrent and not facts.model.joins:
            return None
        return cls(k=4)

    @classmethod
    def reconcile(cls, keys: dict[str, Any]) -> dict[str, Any]:
        if keys["k"] == "exact":
            return {key: value for key, value in keys.items() if key not in ("min_cosine", "max_k")}
        return keys | {"max_k": max(keys["max_k"], keys["k"])} if "max_k" in keys else keys

    def _recurrent(self, model: Model) -> list[str]:
        return [name for name in model.recurrent if self.covers([name])]

    @model_validator(mode="after")
    def _can_rise(self) -> Self:
        if self.max_k is not None and self.min_cosine is None:
            raise ValueError("max_k needs min_cosine, or k never rises; add min_cosine: 0.99")
        if self.max_k is not None and self.k != "exact" and self.max_k < self.k:
            raise ValueError(f"max_k is under k; raise it to {self.k} or more")
        return self
