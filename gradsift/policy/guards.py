"""The limits on skipping, and the state of the two that watch how training is doing."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from gradsift.policy.section import Section
from gradsift.policy.values import Interval, Point, Share
from gradsift.units import in_digits

#: Steps between readings.
READ_EVERY = 10
# The gradient norm has blown up at this many times its usual largest, which may grow by the second
# factor at a reading.
_NORM_LIMIT, _NORM_GROWTH = 10.0, 1.5


class Guards(Section):
    """Limits on what the rules may skip."""

    #: Nothing is skipped before it.
    warmup: Point = 0.1
    #: Rates then rise to their full value over this span.
    ramp: Point = 0.1
    #: A layer is skipped at most once in this many steps, by the intermittent rules that obey it.
    min_gap: Interval = 3
    #: The intermittent rules together skip at most this share of the model's elements in a step.
    max_skipped: Share = 0.3
    #: Nothing is skipped while a smaller share of the gradients' elements is nonzero.
    min_density: Share = 0.05
    #: Skipping ends if the loss or the gradient norm blows up.
    backoff: bool = True
    #: Why a guard is not at its default.
    reason: str | None = None


class GuardState(BaseModel):
    """What `min_density` and `backoff` have seen of a run. It goes into a checkpoint as it is."""

    #: Why `backoff` has ended all skipping, if it has.
    blown: str | None = None
    #: Each parameter's count of nonzero gradient elements and of all, when it was last read.
    elements: dict[str, tuple[float, int]] = {}
    largest_norm: float | None = None
    first_loss: float | None = None
    lowest_loss: float | None = None
    #: A typical loss above this is a blow-up.
    loss_limit: float | None = None

    @property
    def density(self) -> float:
        total = sum(size for _, size in self.elements.values())
        return sum(nonzero for nonzero, _ in self.elements.values()) / total if total else 1.0

    def holding(self, guards: Guards) -> dict[str, str]:
        """The guards that stop all skipping now, each with what to tell the user."""
        found = {}
        if guards.backoff and self.blown:
            found["backoff"] = (
                f"The backoff guard has ended all skipping: {self.blown}. Training goes on with "
                "plain backpropagation. If the run does not recover, go back to a checkpoint."
            )
        if self.density < guards.min_density:
            found["min_density"] = (
                f"The min_density guard has stopped all skipping: {self.density:.1%} of the "
                f"gradients' elements are nonzero, under its {guards.min_density:.1%}. "
                "Lower guards.min_density to skip regardless."
            )
        return found

    def read_density(self, elements: Mapping[str, tuple[float, int]]) -> None:
        self.elements |= elements

    def read_norm(self, step: int, norm: float, *, skipping: bool) -> None:
        largest = self.largest_norm
        if not math.isfinite(norm):
            self._back_off(f"the gradient norm was {norm} at step {step}", skipping)
        elif not largest or not skipping:
            self.largest_norm = max(norm, largest or 0.0)
        elif norm > _NORM_LIMIT * largest:
            rose = f"from {in_digits(largest)} to {in_digits(norm)} by step {step}"
            self._back_off(f"the gradient norm rose {rose}")
        else:
            self.largest_norm = max(largest, min(norm, _NORM_GROWTH * largest))

    def read_losses(self, step: int, losses: Sequence[float], *, skipping: bool) -> None:
        """Take in the losses since the last reading. Their median ignores a hard batch or two."""
        if not all(map(math.isfinite, losses)):
            self._back_off(f"the loss was not finite by step {step}", skipping)
        elif len(losses) >= READ_EVERY // 2:
            self._read_median(step, statistics.median(losses), max(losses) - min(losses), skipping)

    def _read_median(self, step: int, loss: float, spread: float, skipping: bool) -> None:
        if self.first_loss is None:
            self.first_loss = loss
        if self.lowest_loss is None or self.loss_limit is None or loss < self.lowest_loss:
            # Doubled, half of all its progress given back, and well outside its noise.
            room = max(abs(loss), (self.first_loss - loss) / 2, 2 * spread)
            self.lowest_loss, self.loss_limit = loss, loss + room
        elif loss > self.loss_limit:
            rose = f"from {in_digits(self.lowest_loss)} to {in_digits(loss)} by step {step}"
            self._back_off(f"the loss rose {rose}", skipping)
            # Before any skipping the rise is the run's own, so it sets the level to go by.
            self.lowest_loss = None

    def _back_off(self, why: str, skipping: bool = True) -> None:
        if skipping and self.blown is None:
            self.blown = why
