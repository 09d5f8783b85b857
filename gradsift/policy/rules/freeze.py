"""The `freeze` rule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, Self

from gradsift.policy.actions import SkipParameters, union
from gradsift.policy.rules.base import ResolvedRule, Rule
from gradsift.policy.rules.context import ProfileFacts
from gradsift.records import label


class Freeze(Rule):
    """The layers get no gradient, and the optimizer leaves them alone."""

    summary = "Stops training these layers."
    works_compiled = True

    kind: Literal["freeze"] = "freeze"
    #: Whether `requires_grad` is cleared while the model runs. By default, if it starts at step 0,
    #: or if the model is compiled.
    clear_flags: bool | None = None

    @property
    def steady(self) -> bool:
        return True

    def describe(self) -> str:
        return "it is frozen"

    def actions(self, resolved: ResolvedRule) -> list[SkipParameters]:
        frozen, model = resolved.targets.parameters, resolved.model
        clears = resolved.start == 0 if self.clear_flags is None else self.clear_flags
        if model.compiled and not model.other_derivatives:
            # Only the flags save time inside compiled code. Whole blocks can do without them.
            clears = self.clear_flags is not False or model.compiled == ("",)
        return [SkipParameters(self.kind, frozen, cleared=frozen if clears else frozenset())]

    @classmethod
    def model_problems(cls, rules: Sequence[ResolvedRule]) -> Iterator[str]:
        model = rules[0].model
        learning = model.learning_parameters()
        for start in sorted({resolved.start for resolved in rules}) if learning else ():
            if union(one.targets.parameters for one in rules if one.acts(start)) >= learning:
                last = label(model.parameters[max(learning)].layer)
                yield (
                    f"from step {start} every parameter is frozen, so nothing would train; "
                    f"exclude a layer, such as {last}"
                )
                return

    @classmethod
    def example(cls, facts: ProfileFacts) -> Self:
        return cls(layers=(facts.first_layer,), after=0.5)
