"""The `periodic` rule."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field

from gradsift.policy.guards import Guards
from gradsift.policy.names import in_words, names_for
from gradsift.policy.rules.base import Setting
from gradsift.policy.rules.context import ProfileFacts
from gradsift.policy.rules.intermittent import IntermittentRule
from gradsift.policy.values import Period


class Periodic(IntermittentRule):
    """The layers are skipped in the last step of each `skip_every`."""

    summary = "Skips these layers at regular steps."

    kind: Literal["periodic"] = "periodic"
    skip_every: Period = Field(title="Skip one step in")

    def describe(self) -> str:
        return f"it is skipped in one step out of {self.skip_every}"

    def skips_at(self, step: int) -> bool:
        return (step + 1) % self.skip_every == 0

    @property
    def period(self) -> int:
        return self.skip_every

    def guard_problems(self, guards: Guards) -> Iterator[tuple[str, str]]:
        if self.skip_every < guards.min_gap:
            text = (
                f"skips one step in {self.skip_every}, more often than the min_gap guard of "
                f"{guards.min_gap} allows; raise skip_every, or lower guards.min_gap"
            )
            yield "skip_every", text
        yield from super().guard_problems(guards)

    @classmethod
    def settings(cls, facts: ProfileFacts) -> Iterator[Setting]:
        """As many of the first layers, as often, as the default guards allow."""
        guards, parameters = Guards(), facts.model.parameters
        limit = guards.max_skipped * sum(parameter.size for parameter in parameters)
        allowed = [one for one in facts.prefixes if sum(parameters[n].size for n in one) <= limit]
        if prefix := allowed[-1]:
            reason = (
                "Skipping the first layers ends the backward pass early. In the profile, they "
                f"accounted for {facts.loss_share(prefix):.0%} of the loss decrease."
            )
            layers = names_for(facts.model, prefix)
            rule = cls(layers=layers, skip_every=guards.min_gap, after=0.5, reason=reason)
            which = in_words(facts.model, prefix)
            yield Setting(f"Skipping {which} in one step out of {guards.min_gap}", rule)

    @classmethod
    def example(cls, facts: ProfileFacts) -> Self:
        return cls(layers=(facts.first_layer,), skip_every=3)
