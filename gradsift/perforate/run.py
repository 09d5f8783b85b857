"""`gradsift.apply`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from gradsift.advisor.analysis.savings import Savings
from gradsift.attach.compat import autograd
from gradsift.attach.distributed.channel import RankChannel
from gradsift.attach.graph.ops import Backward
from gradsift.attach.graph.structure_step import StructureStep
from gradsift.attach.lifecycle.opening import AnyWriter, open_run
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.lifecycle.run import Run
from gradsift.attach.model.target import Modules, Optimizers, Target
from gradsift.errors import GradsiftError, say, whole_number
from gradsift.perforate import limits, state
from gradsift.perforate.mechanisms import mechanisms_for
from gradsift.perforate.mechanisms.base import RunContext
from gradsift.perforate.passes.backward import BackwardPasses
from gradsift.perforate.passes.forward import ForwardCalls
from gradsift.perforate.planner import StepPlanner
from gradsift.perforate.rank_sync import RankSync
from gradsift.perforate.run_warnings import RunWarnings
from gradsift.perforate.scaler import ScalerSupport
from gradsift.perforate.skip_recorder import SkipRecorder
from gradsift.perforate.structure import Structure
from gradsift.policy import Policy, StepPlan
from gradsift.policy.resolved import ResolvedPolicy
from gradsift.policy.schema import as_policy, to_text
from gradsift.records import Model, Status, StepRecord
from gradsift.store import Location

# The plan of an update whose gradients came from no training pass.
_NO_TRAINING_PASS = StepPlan()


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
    writer, channel = open_run(target, db, "apply", name, planned_steps=total_steps, policy=text)
    return AppliedRun(target, writer, channel, policy, total_steps or 0, start_step)


class AppliedRun(Run):
    """A run under a policy. It hands the planner's plan for each step to the mechanisms."""

    _attached: ClassVar[list[AppliedRun]] = []

    def __init__(
        self,
        target: Target,
        writer: AnyWriter,
        channel: RankChannel | None,
        policy: Policy,
        total_steps: int,
        start_step: int,
    ) -> None:
        super().__init__(target, writer, channel, start_step)
        self._rank_sync = RankSync(target, channel)
        self._total_steps = total_steps
        self._attached.append(self)
        self._policy = policy
        self._resumed = start_step > 0
        self._begun = False
        self._warnings = RunWarnings(writer.note)
        self._model = target.describe()
        self._skip_recorder = SkipRecorder(self._model)
        self._structure: Structure | None = None
        self._first_step = StructureStep(target, bounded=False) if policy.rules else None
        self._planner = StepPlanner(
            target, self._clock, self._rank_sync, policy, total_steps, self._warnings.once
        )
        self._passes = BackwardPasses()
        self._scaler_support = ScalerSupport(target, lambda: not self._latest_plan.exact)
        context = RunContext(
            target,
            self._clock,
            self._rank_sync,
            self._planner,
            ForwardCalls(target),
            self._passes,
            self._warnings.once,
            writer.note,
        )
        self._mechanisms = [
            kind(context) for kind in mechanisms_for(self._planner.schedule.resolved)
        ]
        self._savings = Savings()
        self._skipping: dict[int, list[str]] = {}
        #: Told the number of steps done, in place of the closing line. A trial shows its own.
        self._progress: Callable[[int], None] | None = None
        self._next_plan = self._planner.plan(start_step)
        # The plan of the latest backward pass. A second optimizer updates after the step has ended.
        self._latest_plan = self._next_plan
        self._trained_since_update = False
        self._replacements = target.replacements
        self._steps.may_count_overflow = self._reads_nothing
        self._listen()
        self._install(start_step)

    def state_dict(self) -> dict[str, Any]:
        """What `load_state_dict` needs to resume bit for bit. Save it with the optimizer's."""
        own = {key: value for one in self._mechanisms for key, value in one.state_dict().items()}
        step = self._steps.current.step
        structure = self._structure and self._structure.without_removed_layers(self._target)
        return state.save(state.RunState(step, structure, self._planner.state(), own), self._model)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a saved state. Call it before the first step."""
        if self._begun or self._closer.ended:
            raise GradsiftError("load_state_dict must come before the run's first step.")
        saved = state.restore(state_dict, self._target.describe())
        if saved.structure is not None and self._policy.rules:
            self._set_structure(saved.structure)
        self._planner.load_state(saved.planner)
        for mechanism in self._mechanisms:
            mechanism.load_state_dict(saved.mechanisms)
        self._resumed = True
        self._steps.restart_at(saved.step)
        self._latest_plan = self._next_plan = self._planner.plan(saved.step)
        self._install(saved.step)

    def _pause(self) -> None:
        """Between two steps: stand aside while another run trains in this process."""
        self._loop.pause()
        self._remove_mechanisms()

    def _resume(self) -> None:
        self._listen()
        self._install(self._steps.current.step)
        self._loop.resume()

    @classmethod
    def _refuse_second(cls, target: Target) -> None:
        for run in cls._attached:
            if any(run._target.parameter_number(p) is not None for p in target.parameters):
                raise GradsiftError(
                    f"Run {run.id} is already applying a policy to this model. Close it first."
                )

    def _on_backward(self, backward: Backward) -> Callable[[], None] | None:
        if self._target.parallelism and self._target.parallelism.meets_in_forward:
            self._ranks.join()  # Now, as FSDP2 hangs in a pass that ranks disagree about.
        with contextlib.ExitStack() as endings:
            if self._first_step and (release := self._first_step.on_backward(backward.roots)):
                endings.callback(release)
            if backward.plain and self._passes.may_train:
                self._passes.begin_training()
                endings.callback(self._passes.end_training)
            if not autograd.in_backward():
                self._before_outermost_pass(backward, endings)
            return endings.pop_all().close

    def _before_outermost_pass(self, backward: Backward, endings: contextlib.ExitStack) -> None:
        if backward.plain:
            # A recompilation in the forward pass would look like a slower machine.
            comparable = not self._target.compiled and not self._clock.backend.launch_times
            if not self._trained_since_update and comparable:
                self._steps.current.end_forward_pass(self._clock.stamp())
            self._latest_plan, self._trained_since_update = self._next_plan, True
            self._planner.on_backward(backward)
            for mechanism in self._mechanisms:
                if ending := mechanism.before_backward(self._latest_plan, backward):
                    endings.callback(ending)
        elif not self._trained_since_update:
            self._latest_plan = _NO_TRAINING_PASS

    def _reads_nothing(self, optimizer: int) -> bool:
        """Then it is not worth a wait for the device to learn whether the update counts."""
        step = self._steps.step_of(optimizer).step
        return not self._latest_plan.stale and not self._planner.reads(step)

    def _on_capture(self) -> None:
        if self._policy.rules:
            self._planner.schedule.resolved.raise_problems([limits.CAPTURED])

    def _on_model_changed(self) -> None:
        target, step = self._target, self._steps.current.step
        before, self._replacements = self._replacements, target.replacements
        gone = [
            number
            for number, count in enumerate(before)
            if count != self._replacements[number]
            or target.parameter_number(target.parameters[number]) is None
        ]
        structure = self._structure and self._structure.following(target)
        model = structure.model if structure else target.describe()
        self._planner.change_model(model, gone)
        for mechanism in self._mechanisms:
            mechanism.on_model_changed(gone)
        if structure is not None:
            self._set_structure(structure)
        else:
            self._refuse_if_compiled(model)
            self._set_model(model)
            if self._first_step is not None and not self._first_step.calls.calls:
                self._stop_tracing()
                self._first_step = StructureStep(target, bounded=False)
        self._next_plan = self._planner.plan(step)
        self._install(step)

    def _on_joined(self) -> None:
        saved = self.state_dict()
        for own in ("losses", "stale", "flags", "rows"):
            del saved[own]
        rules = self._policy.seed, self._policy.guards, self._policy.rules
        settings = {"policy": repr(rules), "total_steps": self._total_steps}
        self._rank_sync.require_equal(
            settings | {"first step": saved["step"], "state": repr(saved)}
        )

    def _on_alone(self, channel: RankChannel) -> None:
        if self._policy.rules:
            self._planner.schedule.resolved.raise_problems([limits.NOT_ON_EVERY_RANK])
        super()._on_alone(channel)

    def _before_update(self, optimizer: int, pending: PendingStep) -> None:
        if self._policy.rules and (problems := limits.distributed_problems(self._target)):
            self._planner.schedule.resolved.raise_problems(problems)
        if self._first_step is not None:
            self._finish_first_step(self._first_step)
        if self._policy.rules:
            self._warn_of_loop(optimizer, pending.step)
        self._begun, self._trained_since_update = True, False
        for mechanism in self._mechanisms:
            mechanism.before_update(self._latest_plan, optimizer, pending.step)
        self._planner.before_update(optimizer, pending.step, self._latest_plan)

    def _after_update(self, optimizer: int, pending: PendingStep) -> None:
        if optimizer != 0:
            return
        plan = self._latest_plan
        done = [
            one for mechanism in self._mechanisms for one in mechanism.after_update(plan, pending)
        ]
        pending.skips = self._skip_recorder.skips(pending.step, done)
        pending.columns["held_by"] = ",".join(sorted(plan.held_by)) or None
        if pending.skips:
            self._skipping[pending.step] = [skip.rule for skip in pending.skips]
        self._planner.end_step()
        self._next_plan = self._planner.plan(pending.step + 1)
        self._install(pending.step + 1)

    def _on_stored(self, record: StepRecord) -> None:
        step = record.step
        self._savings.add(step, self._skipping.pop(step.step, ()))
        if self._progress is not None:
            self._progress(self._savings.steps)

    def _on_ended(self, status: Status) -> None:
        speaks = (
            self._policy.rules and not self._progress and (not self._channel or self._channel.leads)
        )
        if status == "finished" and speaks:
            say(f"run {self.id} ({self.name}): {self._savings.sentence()}")

    def _on_error(self, error: Exception) -> None:
        self._writer.note(str(error))
        self._closer.end("failed")
        raise error

    def _detach(self) -> None:
        self._attached.remove(self)
        self._stop_tracing()
        self._remove_mechanisms()

    def _install(self, step: int) -> None:
        for mechanism in self._mechanisms:
            mechanism.install(self._next_plan, step)

    def _listen(self) -> None:
        if self._mechanisms:
            self._passes.listen()
            self._scaler_support.listen()

    def _remove_mechanisms(self) -> None:
        self._passes.stop()
        self._scaler_support.stop()
        for mechanism in self._mechanisms:
            mechanism.remove()

    def _finish_first_step(self, first_step: StructureStep) -> None:
        traced = first_step.graph_tracer.passes or self._target.compiled
        if not self._steps.backward_passes or not traced:
            self._planner.schedule.resolved.raise_problems([limits.NO_GRAPH])
        own = Structure.of(first_step, any_nested=self._passes.any_nested)
        # A model's path may depend on its batch.
        seen = self._rank_sync.all_gather(own)
        feeding = frozenset[int]().union(*(one.before_checkpoints for one in seen))
        self._refuse_if_compiled(seen[0].model)
        self._set_structure(Structure(seen[0].model, feeding))
        self._steps.current.columns["traced"] = True

    def _refuse_if_compiled(self, model: Model) -> None:
        if model.compiled:
            resolved = ResolvedPolicy(self._policy, model, self._total_steps)
            if problems := limits.compiled_problems(resolved):
                resolved.raise_problems(problems)

    def _set_model(self, model: Model) -> None:
        self._planner.set_model(model)
        self._model = model
        self._skip_recorder = SkipRecorder(model)
        self._writer.put(model)

    def _set_structure(self, structure: Structure) -> None:
        self._set_model(structure.model)
        self._stop_tracing()
        self._structure = structure
        for caution in self._planner.schedule.resolved.cautions():
            self._warnings.once(caution)
        for mechanism in self._mechanisms:
            mechanism.set_structure(structure)

    def _stop_tracing(self) -> None:
        first_step, self._first_step = self._first_step, None
        if first_step is not None:
            first_step.remove()

    def _warn_of_loop(self, optimizer: int, step: int) -> None:
        if self._latest_plan is _NO_TRAINING_PASS:
            self._warnings.of_no_training_pass()
        if optimizer == 0:
            self._warnings.if_past_the_end(step, self._total_steps)
        if not self._begun and not self._resumed:
            self._warnings.if_already_trained(self._target.optimizers)
