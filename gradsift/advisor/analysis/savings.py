"""What an applied run saved, judged against its own steps that skipped nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from gradsift.policy.rules.rows import Rows
from gradsift.records import RunData, Step

# The allocator and the caches are still cold in these.
_COLD_STEPS = 2
_ROWS = Rows().kind


@dataclass
class Savings:
    """Estimates the time that a policy saved, from the run's own steps that skipped nothing.

    It holds running sums, so that a long run can keep it up to date as it goes.
    """

    steps: int = 0
    skipping_steps: int = 0
    _ms: float = 0.0
    _full: int = 0
    _full_ms: float = 0.0
    _skipping: int = 0
    _skipping_ms: float = 0.0
    #: A step in which the `rows` rule finds nothing has another kind of batch than the others.
    _depends_on_batch: bool = False

    @classmethod
    def of(cls, data: RunData) -> Savings:
        savings, rules = cls(), defaultdict(list)
        for skip in data.skips:
            rules[skip.step].append(skip.rule)
        for step in data.steps:
            savings.add(step, rules.get(step.step, ()))
        return savings

    def add(self, step: Step, rules: Collection[str]) -> None:
        """`rules` has the kinds of rule that skipped anything in the step."""
        skipped = bool(rules)
        self._depends_on_batch |= _ROWS in rules
        self.steps += 1
        self.skipping_steps += skipped
        self._ms += step.wall_ms
        if self.steps <= _COLD_STEPS:
            return
        if skipped:
            self._skipping += 1
            self._skipping_ms += step.wall_ms
        else:
            self._full += 1
            self._full_ms += step.wall_ms - step.overhead_ms

    @property
    def full_step_ms(self) -> float | None:
        """None if no step shows it."""
        return self._full_ms / self._full if self._full and not self._depends_on_batch else None

    @property
    def seconds(self) -> float | None:
        full = self.full_step_ms
        return None if full is None else (full * self._skipping - self._skipping_ms) / 1e3

    @property
    def share(self) -> float | None:
        """Of the time that the run would have taken."""
        seconds = self.seconds
        return None if seconds is None else seconds / (self._ms / 1e3 + seconds)

    def sentence(self) -> str:
        if not self.skipping_steps:
            return f"Nothing was skipped in {self.steps} steps."
        skipped = f"The policy skipped work in {self.skipping_steps} of {self.steps} steps"
        if self.seconds is None or self.share is None:
            like = "comparable " if self._full else ""
            return (
                f"{skipped}. No {like}step without skipping was timed, so only a comparison with "
                "a baseline can show the saving."
            )
        if self.seconds <= 0:
            return f"{skipped}, but those were no faster than {self._full} steps without skipping."
        return (
            f"{skipped}. Compared with {self._full} steps without skipping, that saved "
            f"about {self.seconds:.1f} s, or {self.share:.0%}."
        )
