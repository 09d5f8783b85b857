"""`gradsift.apply`."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

from torch.optim import Optimizer

from gradsift.advisor.analysis.savings import Savings
from gradsift.attach.compat import internals
from gradsift.attach.compat.patches import BACKWARD
from gradsift.attach.distributed.channel import Team
from gradsift.attach.graph.ops import Backward
from gradsift.attach.graph.tracer import Survey
from gradsift.attach.lifecycle.opening import Sink, open_run
from gradsift.attach.lifecycle.pending_step import Draft
from gradsift.attach.lifecycle.run import Run
from gradsift.attach.model.target import Modules, Optimizers, Target
from gradsift.errors import GradsiftError, say, warn, whole_number
from gradsift.perforate import limits, state
from gradsift.perforate.dropping import Dropper
from gradsift.perforate.freezing import Freezer
from gradsift.perforate.highways import Highways
from gradsift.perforate.planner import Pacer
from gradsift.perforate.rank_sync import Accord
from gradsift.perforate.skip_recorder import Ledger
from gradsift.perforate.state import Structure
from gradsift.policy import Policy
from gradsift.policy.schema import as_policy, to_text
from gradsift.records import Status, Step
from gradsift.store import Location


def apply(
    model: Modules,
    optimizer: Optimizers,
    policy: Policy | str | os.PathLike[str],
    *,
    total_steps: int | None = None,
    db: Location = None,
    name: str | None = None,
    start_step: int = 0,
) -> AppliedRun:
    """Skip the backward work that a policy names, and record what was skipped.

    A policy that cannot be honoured raises `GradsiftError`: here if possible, and otherwise
    before the first weight update. Closing the run undoes everything. Under DDP or FSDP2, call it
    on every rank, after wrapping the model.

    Args:
        model: A module, or a dict of named modules.
        optimizer: One optimizer or a list. A step is one update by the first.
        policy: A `Policy`, or the path of its YAML or JSON file.
        total_steps: The whole run's length, which the policy's percentages refer to.
        db: A path or a database URL. The default is `GRADSIFT_DB`, or else `gradsift.db`.
        name: A name for the run, not all digits.
        start_step: The number of the first step, when training resumes.
    """
    if total_steps is not None:
        total_steps = whole_number("total_steps", total_steps, 1)
    start_step = whole_number("start_step", start_step, 0)
    policy = as_policy(policy)
    target = Target(model, optimizer)
    limits.check(target, policy, total_steps)
    AppliedRun._refuse_second(target)
    text = to_text(policy, "json")
    writer, team = open_run(target, db, "apply", name, planned_steps=total_steps, policy=text)
    return AppliedRun(target, writer, team, policy, total_steps or 0, start_step)


def _has_stepped(optimizer: Optimizer) -> bool:
    # Adagrad fills its state at once, with a step count of zero.
    return any(entry and float(entry.get("step", 1)) for entry in optimizer.state.values())


class AppliedRun(Run):
    _attached: ClassVar[list[AppliedRun]] = []

    def __init__(
        self,
        target: Target,
        writer: Sink,
        team: Team | None,
        policy: Policy,
        total_steps: int,
        start_step: int,
    ) -> None:
        super().__init__(target, writer, team, start_step)
        self._accord = Accord(target, team)
        self._total_steps = total_steps
        self._attached.append(self)
        self._policy = policy
        self._resumed = start_step > 0
        self._begun = False
        self._warned: set[str] = set()
        self._freezer = Freezer(target)
        self._dropper = Dropper(target)
        self._model = target.describe()
        self._highways = Highways(target, self._clock, self._accord, self._caution, writer.note)
        self._ledger = Ledger(self._model)
        self._structure: Structure | None = None
        self._survey = Survey(target) if policy.rules else None
        self._pacer = Pacer(target, self._clock, self._accord, policy, total_steps, self._caution)
        self._savings = Savings()
        self._skipping: set[int] = set()
        #: Told the number of steps done, in place of the closing line. A trial shows its own.
        self._progress: Callable[[int], None] | None = None
        self._planned = self._pacer.plan(start_step)
        # The plan of the latest backward pass. A second optimizer updates after the step has ended.
        self._in_force = self._planned
        self._arm()

    def state_dict(self) -> dict[str, Any]:
        """What `load_state_dict` needs to resume bit for bit. Save it with the optimizer's."""
        memory, risen = self._pacer.memory(), self._highways.risen
        return state.save(self._open.step, self._structure, memory, risen, self._model)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a saved state. Call it before the first step."""
        if self._begun or self._ended:
            raise GradsiftError("load_state_dict must come before the run's first step.")
        step, structure, memory, risen = state.restore(state_dict, self._target.describe())
        if structure is not None and self._policy.rules:
            self._adopt(structure)
        self._pacer.recall(memory)
        self._highways.risen = risen
        self._resumed = True
        self._open.step, self._open.started = step, self._clock.stamp()
        self._in_force = self._planned = self._pacer.plan(step)
        self._arm()

    def _pause(self) -> None:
        """Between two steps: stand aside while another run trains in this process."""
        BACKWARD.stop(self._backward_listener)
        self._gaps.remove()
        self._disarm()

    def _resume(self) -> None:
        self._arm()
        BACKWARD.listen(self._backward_listener)
        self._open.started = self._clock.stamp()
        self._open.gaps.clear()
        self._gaps.open(self._open.gaps)

    @classmethod
    def _refuse_second(cls, target: Target) -> None:
        for run in cls._attached:
            if any(run._target.parameter_number(p) is not None for p in target.parameters):
                raise GradsiftError(
                    f"Run {run.id} is already applying a policy to this model. Close it first."
                )

    def _on_backward(self, backward: Backward) -> Callable[[], None] | None:
        if self._target.spread and self._target.spread.meets_in_forward:
            self._muster()  # Now, as FSDP2 hangs in a pass that ranks disagree about.
        self._in_force = self._planned
        seen = None if self._survey is None else self._survey.add_pass(backward.roots)
        outermost = not internals.in_backward()
        if outermost:
            self._freezer.before_backward()
            self._pacer.on_backward(backward)
        unhook = self._highways.on_backward(backward) if outermost else None

        def end() -> None:
            if unhook is not None:
                unhook()
            if seen is not None:
                seen.release()
            if outermost:  # Now, so that the user's gradient clipping does not count them.
                self._discard(self._in_force.frozen)
                self._freezer.after_backward()

        return end

    def _on_mustered(self) -> None:
        saved = self.state_dict()
        for own in ("losses", "stale"):
            del saved[own]
        rules = self._policy.seed, self._policy.guards, self._policy.rules
        terms = {"policy": repr(rules), "total_steps": self._total_steps}
        self._accord.confirm(terms | {"first step": saved["step"], "state": repr(saved)})

    def _on_alone(self, team: Team) -> None:
        if self._policy.rules:
            self._pacer.schedule.fit.refuse([limits.ALONE])
        super()._on_alone(team)

    def _before_update(self, optimizer: int, draft: Draft) -> None:
        if self._policy.rules and (problems := limits.late(self._target)):
            self._pacer.schedule.fit.refuse(problems)
        if self._survey is not None:
            self._finish_survey(self._survey)
        if not self._begun:
            self._begun = True
            if self._policy.rules and not self._resumed:
                self._check_fresh()
        # A gradient of zeros, as `zero_grad(set_to_none=False)` leaves, would still move a weight.
        self._discard(self._in_force.frozen)
        for branch in self._model.branches or ():
            if branch.name in self._in_force.dropped:
                self._discard(branch.parameters)
        self._pacer.before_update(optimizer, draft.step, self._in_force)

    def _after_update(self, optimizer: int, draft: Draft) -> None:
        if optimizer == 0:
            draft.skips = self._ledger.skips(draft.step, self._in_force, self._highways.taken())
            draft.probes = self._highways.checks
            draft.columns["held_by"] = ",".join(sorted(self._in_force.held_by)) or None
            if draft.skips:
                self._skipping.add(draft.step)
            self._highways.end_step()
            self._pacer.take_in()
            self._planned = self._pacer.plan(draft.step + 1)
            self._arm(draft.step + 1)

    def _on_stored(self, step: Step) -> None:
        self._savings.add(step, skipped=step.step in self._skipping)
        self._skipping.discard(step.step)
        if self._progress is not None:
            self._progress(self._savings.steps)

    def _end(self, status: Status) -> None:
        first_time = not self._ended
        super()._end(status)
        speaks = self._policy.rules and not self._progress and (not self._team or self._team.leads)
        if first_time and status == "finished" and speaks:
            say(f"run {self.id} ({self.name}): {self._savings.sentence()}")

    def _on_error(self, error: Exception) -> None:
        self._writer.note(str(error))
        self._end("failed")
        raise error

    def _detach(self) -> None:
        self._attached.remove(self)
        self._stop_survey()
        self._disarm()

    def _disarm(self) -> None:
        self._freezer.arm(())
        self._dropper.arm(())
        self._highways.arm((), self._open.step)

    def _arm(self, step: int | None = None) -> None:
        self._highways.arm(self._planned.highways, self._open.step if step is None else step)
        # Until the structure is known, frozen parameters' gradients are computed and discarded.
        if self._structure is not None:
            # FSDP2 takes what is frozen in its first forward pass to be frozen for good.
            if self._begun or not self._target.sharded:
                self._freezer.arm(self._planned.frozen - self._structure.feeding)
            self._dropper.arm(self._planned.dropped)

    def _discard(self, parameters: Collection[int]) -> None:
        for number in parameters:
            self._target.parameters[number].grad = None

    def _finish_survey(self, survey: Survey) -> None:
        if self._target.compiled or not survey.passes:
            self._pacer.schedule.fit.refuse([limits.HIDDEN])
        # A model's path may depend on its batch.
        seen = self._accord.of_all(
            Structure(survey.model(), frozenset(survey.feeding_checkpoints()))
        )
        self._adopt(
            Structure(seen[0].model, frozenset[int]().union(*(one.feeding for one in seen)))
        )
        self._open.columns["traced"] = True

    def _adopt(self, structure: Structure) -> None:
        self._pacer.refit(structure.model)
        self._stop_survey()
        self._structure, self._model = structure, structure.model
        self._ledger = Ledger(structure.model)
        self._writer.put(structure.model)
        for caution in self._pacer.schedule.fit.cautions():
            self._caution(caution)
        if not structure.feeding.isdisjoint(self._pacer.schedule.freezable):
            self._caution(
                "Frozen layers feed a reentrant checkpoint, so their gradients are computed and "
                "then discarded. Checkpoint with use_reentrant=False to save that time."
            )

    def _stop_survey(self) -> None:
        survey, self._survey = self._survey, None
        if survey is not None:
            survey.remove()

    def _check_fresh(self) -> None:
        if any(_has_stepped(optimizer) for optimizer in self._target.optimizers):
            self._caution(
                "The optimizer has already taken steps, but the policy starts again from step 0. "
                "To resume, pass start_step= or call run.load_state_dict()."
            )

    def _caution(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._writer.note(message)
            warn(message)
