"""`min_cosine`: checks a truncated gradient against the true one, and raises k if it must."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from gradsift.highway.agreement import Agreement
from gradsift.highway.passes import Gradients
from gradsift.highway.sweep import Sweep
from gradsift.perforate.mechanisms.base import RunContext
from gradsift.policy.actions import CHECK_EVERY, Truncate
from gradsift.records import Level, Probe


class AdaptiveK:
    """Keeps each rule's current k, which only rises, and is the same on every rank."""

    def __init__(self, context: RunContext) -> None:
        #: By a rule's number, the k that it has been raised to.
        self.raised: dict[int, int] = {}
        #: The actions that still have to be checked in this step, and what the checks measured.
        self.due: list[Truncate] = []
        self.probes: list[Probe] = []
        self._context = context
        self._step = 0
        self._checking: list[Truncate] = []
        # With several ranks, what this one asks for. All rise together at the step's end.
        self._requested: dict[int, int] = {}

    def begin_step(self, actions: Sequence[Truncate], step: int) -> None:
        self._checking = [a for a in actions if a.checked and (step - a.start) % CHECK_EVERY == 0]
        self._step, self.due, self.probes = step, list(self._checking), []

    def end_step(self) -> None:
        rank_sync = self._context.rank_sync
        if self._checking and rank_sync.distributed:
            requested, self._requested = rank_sync.all_gather(self._requested), {}
            for action in self._checking:
                self._raise(action, max(one.get(action.number, 0) for one in requested))

    def level(self, action: Truncate) -> Level:
        if not action.checked:
            return action.level
        return action.level._replace(k=max(action.level.k or 0, self.raised.get(action.number, 0)))

    def check(
        self,
        action: Truncate,
        true: Gradients,
        levels: Iterator[tuple[int, Gradients]],
        branches: Collection[int],
        length: int,
    ) -> None:
        """Raise the action's k to the first of `levels` that reaches its cosine."""
        first, wanted = self.level(action).k or 0, action.min_cosine or 0.0
        agreement = Agreement(true, self._context.clock, exact=False)
        if first >= length or not agreement.usable:  # A scaler's next try may be usable.
            return
        self.due.remove(action)
        most, sweep = max(first, action.max_k), Sweep(agreement, branches, {})
        for k, gradients in (level for level in levels if level[0] >= first):
            cosine = sweep.add(Level(k, action.level.gamma), agreement.sums(gradients)())
            if cosine >= wanted or k >= min(most, length):
                break
        self.probes.append(sweep.probe(action.along, length))
        if self._context.rank_sync.distributed:
            self._requested[action.number] = k
        else:
            self._raise(action, k)
        if cosine < wanted and k < length:
            self._context.warn_once(
                f"Rule {action.number} is at its max_k of {most}, and its gradient's cosine is "
                f"under its min_cosine of {wanted:g}. Raise max_k, or use k: exact."
            )

    def _raise(self, action: Truncate, k: int) -> None:
        if k > (before := self.level(action).k or 0):
            self.raised[action.number] = k
            self._context.note(
                f"Rule {action.number}: k rose from {before} to {k} at step {self._step}."
            )
