"""Decides what each step skips, and reads from the run what the rules and guards go by."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gradsift.attach.device import tensors
from gradsift.attach.device.clock import Clock
from gradsift.attach.graph.ops import Backward
from gradsift.attach.model.target import Target
from gradsift.errors import PolicyError
from gradsift.perforate.guard_monitor import GuardMonitor
from gradsift.perforate.rank_sync import RankSync
from gradsift.policy import History, Policy, Schedule, StepPlan
from gradsift.policy.compiled import compiled_problems
from gradsift.policy.guards import READ_EVERY, GuardState
from gradsift.policy.resolved import ResolvedPolicy
from gradsift.records import Model

#: A step, and the gradient norms that one optimizer had in it.
Norms = tuple[int, dict[int, float]]

_HELD_BACK = {
    "min_gap": (
        "The min_gap guard held a rule back: a layer is skipped at most once in {0.min_gap} steps. "
        "Lower guards.min_gap to skip more."
    ),
    "max_skipped": (
        "The max_skipped guard held a rule back: at most {0.max_skipped:.0%} of the model's "
        "elements are skipped in a step, and never all. Name fewer layers, or raise "
        "guards.max_skipped."
    ),
}


@dataclass(frozen=True)
class PlannerState:
    """All that a planner knew when it planned its latest step."""

    history: History
    #: From optimizers that updated after that step was planned.
    late: list[Norms]
    guard_state: GuardState
    losses: list[float]


class StepPlanner:
    """Gives each step's plan, from the schedule and from how training is doing."""

    def __init__(
        self,
        target: Target,
        clock: Clock,
        rank_sync: RankSync,
        policy: Policy,
        total_steps: int,
        warn_once: Callable[[str], None],
    ) -> None:
        model = target.describe()
        self.schedule = Schedule(policy, model, total_steps)
        self._target = target
        self._clock = clock
        self._rank_sync = rank_sync
        self._policy = policy
        self._total_steps = total_steps
        self._warn_once = warn_once
        self._history = History.empty(len(model.parameters))
        # The skips before the step that was planned last: a resumed run plans that step again.
        self._skips_before: dict[str, tuple[int, int]] = {}
        self._unread: list[Callable[[], Norms]] = []
        self._late: list[Norms] = []
        self._guard_state = GuardState()
        # The guards that stop all skipping, as of their latest reading.
        self._holding: dict[str, str] = {}
        self._guard_monitor = GuardMonitor(
            target, clock, rank_sync, [one.name for one in model.parameters]
        )
        self._warned_guards: set[str] = set()
        # The kinds of rule that a model which was compiled after its first step no longer takes.
        self._stopped_kinds: set[str] = set()
        guards = policy.guards
        skips = not all(rule.exact for rule in policy.rules)
        self._monitoring = skips and bool(guards.backoff or guards.min_density)

    def set_model(self, model: Model) -> None:
        """Go on with the model as its first step showed it."""
        self.schedule = Schedule(self._policy, model, self._total_steps)
        problems = compiled_problems(self.schedule.resolved)
        self._stopped_kinds = {resolved.rule.kind for resolved, _ in problems}

    def change_model(self, model: Model, forget: Sequence[int]) -> None:
        """The model has changed, and the step that was planned last will be planned again.

        `forget` has the parameters that were removed or replaced.
        """
        self._history = self._history.widened(len(model.parameters), forget)
        self._history.skips = dict(self._skips_before)
        self._guard_monitor.names = [parameter.name for parameter in model.parameters]
        try:
            ResolvedPolicy(self._policy, model, self._total_steps).raise_problems()
        except PolicyError as error:
            self._warn_once(f"The model has changed, and nothing is skipped from now on. {error}")
            self._policy = self._policy.model_copy(update={"rules": ()})

    def end_step(self) -> None:
        """Let the rules see the norms that were read since the last."""
        for step, norms in self._fetched():
            self.schedule.read_norms(step, self._history, norms)
        self._late, self._unread = [], []

    def plan(self, step: int) -> StepPlan:
        self._skips_before = dict(self._history.skips)
        plan = self.schedule.at(step, self._history)
        if self._stopped_kinds:
            plan = self._for_compiled_model(plan)
        guards = self._policy.guards
        if not plan.exact and (holding := self._holding):
            self._history.skips = dict(self._skips_before)
            for guard, message in holding.items():
                self._warn_of_guard(guard, message)
            return plan.exact_only(holding)
        for guard in plan.held_by.intersection(_HELD_BACK):
            self._warn_of_guard(guard, _HELD_BACK[guard].format(guards))
        return plan

    def on_backward(self, backward: Backward) -> None:
        if self._monitoring:
            self._guard_monitor.on_backward(backward)

    def before_update(self, optimizer: int, step: int, plan: StepPlan) -> None:
        """Read the gradients that this step computed, as far as the rules and guards need them."""
        if optimizer == 0 and self._monitoring:
            self._guard_monitor.end_step()
            if self._guards_read(step):
                skipping = step >= self.schedule.first_step
                self._guard_monitor.read(self._guard_state, step, plan, skipping=skipping)
                self._holding = self._guard_state.holding(self._policy.guards)
        if wanted := self.schedule.norms_to_read(step) - plan.skipped:
            held = (number for number in self._target.held_by(optimizer) if number in wanted)
            self._read_norms(optimizer, step, self._target.gradients(held))

    def reads(self, step: int) -> bool:
        """Whether a guard or a rule reads or copies this step's gradients."""
        wanted = self.schedule.norms_to_read(step) or self.gradients_to_keep(step)
        return self._guards_read(step) or bool(wanted)

    def gradients_to_keep(self, step: int) -> set[int]:
        return self.schedule.gradients_to_keep(step, self._history)

    def state(self) -> PlannerState:
        history = copy.deepcopy(self._history)
        history.skips = dict(self._skips_before)
        guard_state = self._guard_state.model_copy(deep=True)
        losses = self._guard_monitor.losses
        return PlannerState(history, self._fetched(), guard_state, losses)

    def load_state(self, state: PlannerState) -> None:
        self._history, self._late, self._guard_state = state.history, state.late, state.guard_state
        self._guard_monitor.losses = state.losses
        self._holding = self._guard_state.holding(self._policy.guards)

    def _guards_read(self, step: int) -> bool:
        due = step % READ_EVERY == 0 or step == self.schedule.first_step - 1
        return self._monitoring and due

    def _for_compiled_model(self, plan: StepPlan) -> StepPlan:
        kinds = self._stopped_kinds
        self._warn_once(
            "The model has been compiled, which hides its layers from these rules: "
            f"{', '.join(sorted(kinds))}. They do nothing from now on. To keep them, train the "
            "plain model."
        )
        return StepPlan(tuple(one for one in plan.actions if one.kind not in kinds), plan.held_by)

    def _read_norms(self, optimizer: int, step: int, gradients: dict[int, Tensor]) -> None:
        numbers = list(gradients)
        norms = tensors.norms(list(gradients.values()), self._clock, exact=False)
        scale = self._clock.keep(self._target.gradient_scale(optimizer))
        if self._rank_sync.distributed:  # Now, as one rank alone may ask for the state.
            squares = self._rank_sync.all_reduce(dict(zip(numbers, norms() ** 2, strict=True)))
            whole = np.sqrt([*squares.values()])
            numbers, norms = list(squares), lambda: whole
        self._unread.append(
            lambda: (step, dict(zip(numbers, (norms() / float(scale)).tolist(), strict=True)))
        )

    def _fetched(self) -> list[Norms]:
        """On a device this waits: the next step's plan depends on the values."""
        return self._late + [read() for read in self._unread]

    def _warn_of_guard(self, guard: str, message: str) -> None:
        if guard not in self._warned_guards:
            self._warned_guards.add(guard)
            self._warn_once(message)
