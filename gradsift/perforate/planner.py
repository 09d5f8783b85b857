"""Decides what each step skips, and reads from the run what the rules and guards go by."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gradsift.attach.device import tensors
from gradsift.attach.device.clock import Clock
from gradsift.attach.graph.ops import Backward
from gradsift.attach.model.target import Target
from gradsift.perforate.filling import Filler
from gradsift.perforate.guard_monitor import GuardMonitor
from gradsift.perforate.rank_sync import RankSync
from gradsift.policy import History, Policy, Schedule, Skipped
from gradsift.policy.guards import READ_EVERY, GuardState
from gradsift.policy.rules import is_exact
from gradsift.records import Model

#: A step, and the gradient norms that one optimizer had in it.
Norms = tuple[int, dict[int, float]]

_HELD = {
    "min_gap": (
        "The min_gap guard held a rule back: a layer rests at most once in {0.min_gap} steps. "
        "Lower guards.min_gap to skip more."
    ),
    "max_skipped": (
        "The max_skipped guard held a rule back: at most {0.max_skipped:.0%} of the model's "
        "elements rest in a step, and never all. Name fewer layers, or raise guards.max_skipped."
    ),
}


@dataclass(frozen=True)
class Memory:
    """All that a pacer carries into the step that it planned last."""

    history: History
    #: From optimizers that updated after that step was planned.
    late: list[Norms]
    brakes: GuardState
    losses: list[float]
    stale: dict[int, Tensor]


class StepPlanner:
    def __init__(
        self,
        target: Target,
        clock: Clock,
        rank_sync: RankSync,
        policy: Policy,
        total_steps: int,
        caution: Callable[[str], None],
    ) -> None:
        model = target.describe()
        self.schedule = Schedule(policy, model, total_steps)
        self._target = target
        self._clock = clock
        self._rank_sync = rank_sync
        self._policy = policy
        self._total_steps = total_steps
        self._caution = caution
        self._history = History.empty(len(model.parameters))
        # The rests before the step that was planned last: a resumed run plans that step again.
        self._rests: dict[str, tuple[int, int]] = {}
        self._unread: list[Callable[[], Norms]] = []
        self._late: list[Norms] = []
        self._brakes = GuardState()
        self._guard_monitor = GuardMonitor(
            target, clock, rank_sync, [one.name for one in model.parameters]
        )
        self._filler = Filler(target)
        self._told: set[str] = set()
        guards = policy.guards
        skips = not all(map(is_exact, policy.rules))
        self._guarded = skips and bool(guards.backoff or guards.min_density)

    def refit(self, model: Model) -> None:
        """Go on with the model as its first step showed it."""
        self.schedule = Schedule(self._policy, model, self._total_steps)

    def take_in(self) -> None:
        """At a step's end: let the rules see the norms that were read since the last."""
        for step, norms in self._fetched():
            self.schedule.read(step, self._history, norms)
        self._late, self._unread = [], []

    def plan(self, step: int) -> Skipped:
        self._rests = dict(self._history.rests)
        skipped = self.schedule.at(step, self._history)
        guards = self._policy.guards
        if skipped.approximate and (holding := self._brakes.holding(guards)):
            self._history.rests = dict(self._rests)
            for guard, message in holding.items():
                self._tell(guard, message)
            return skipped.exact_only(holding)
        for guard in skipped.held_by.intersection(_HELD):
            self._tell(guard, _HELD[guard].format(guards))
        return skipped

    def on_backward(self, backward: Backward) -> None:
        if self._guarded:
            self._guard_monitor.on_backward(backward)

    def before_update(self, optimizer: int, step: int, in_force: Skipped) -> None:
        """The skipped parameters have no gradients. This reads the others', then fills in."""
        if optimizer == 0 and self._guarded:
            self._guard_monitor.end_step()
            first = self.schedule.first_step
            if step % READ_EVERY == 0 or step == first - 1:
                self._guard_monitor.read(self._brakes, step, skipping=step >= first)
        if wanted := self.schedule.to_read(step):
            held = (number for number in self._target.held_by(optimizer) if number in wanted)
            self._read_norms(optimizer, step, self._target.gradients(held))
        keep = self.schedule.to_keep(step, self._history)
        self._filler.before_update(optimizer, in_force.stale, keep)

    def memory(self) -> Memory:
        history = copy.deepcopy(self._history)
        history.rests = dict(self._rests)
        brakes = self._brakes.model_copy(deep=True)
        losses = self._guard_monitor.losses
        return Memory(history, self._fetched(), brakes, losses, dict(self._filler.kept))

    def recall(self, memory: Memory) -> None:
        self._history, self._late, self._brakes = memory.history, memory.late, memory.brakes
        self._guard_monitor.losses = memory.losses
        self._filler.kept = memory.stale

    def _read_norms(self, optimizer: int, step: int, gradients: dict[int, Tensor]) -> None:
        numbers = list(gradients)
        norms = tensors.norms(list(gradients.values()), self._clock, exact=False)
        scale = self._clock.keep(self._target.gradient_scale(optimizer))
        if self._rank_sync.together:  # Now, as one rank alone may ask for the state.
            self._clock.stamp().wait()
            squares = self._rank_sync.totals(dict(zip(numbers, norms() ** 2, strict=True)))
            whole = np.sqrt([*squares.values()])
            numbers, norms = list(squares), lambda: whole
        self._unread.append(
            lambda: (step, dict(zip(numbers, (norms() / float(scale)).tolist(), strict=True)))
        )

    def _fetched(self) -> list[Norms]:
        """On a device this waits: the next step's plan depends on the values."""
        if self._unread:
            self._clock.stamp().wait()
        return self._late + [read() for read in self._unread]

    def _tell(self, guard: str, message: str) -> None:
        if guard not in self._told:
            self._told.add(guard)
            self._caution(message)
