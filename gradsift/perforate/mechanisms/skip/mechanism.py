"""Decides how each step's parameters are skipped, and keeps the optimizer off them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.engine import EngineCall
from gradsift.attach.graph.ops import Backward
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.perforate.mechanisms.base import Done, Mechanism, RunContext, static_graph_problems
from gradsift.perforate.mechanisms.skip import ddp
from gradsift.perforate.mechanisms.skip.flags import ClearedFlags
from gradsift.perforate.mechanisms.skip.pruning import ForcedLeaves, PrunedPass
from gradsift.perforate.mechanisms.skip.stale_gradients import StaleGradients
from gradsift.perforate.structure import Structure
from gradsift.policy import SkipParameters, StepPlan

# While flags keep every skipped parameter out of the graph, it is walked only this often. A pass
# that is not pruned when it could be is slower, and no less right.
_WALK_EVERY = 50

_BACKWARD_HOOKS = (
    "The model has module backward hooks, so the backward pass still goes through every layer "
    "that has one, and skipping saves less time. Remove the hooks to get the whole saving."
)
_COMPILED_UNSEEN = (
    "Frozen layers do not move, but they save no time, because gradsift cannot see the compiled "
    "model's calls. Compile the model, or a function that each step calls, not the whole loop."
)


class SkipParametersMechanism(Mechanism):
    """Runs each training pass with `inputs=` all of its leaves but the skipped parameters."""

    action_type = SkipParameters

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._stale = StaleGradients(context.target)
        self._flags = ClearedFlags(context)
        self._forced = ForcedLeaves()
        self._wrappers: list[ddp.DdpWrapper] = []
        self._structure: Structure | None = None
        self._has_stepped = False
        # What was installed last: the skipped and the cleared parameters, and the former by id.
        self._installed: tuple[frozenset[int], frozenset[int]] | None = None
        self._skipped: dict[int, Tensor] = {}
        self._tensors = functools.lru_cache(maxsize=4)(self._by_id)
        self._walks = self._found_any = True
        context.backward.run_training = self._run_pass
        context.backward.on_other = self._on_other_pass

    @classmethod
    def problems(cls, target: Target, actions: Sequence[SkipParameters]) -> Iterator[str]:
        if target.sharded and any(action.stale for action in actions):
            yield "under FSDP2 a stale gradient is sharded, and cannot be saved; use fill: none"
        yield from static_graph_problems(target)

    def set_structure(self, structure: Structure) -> None:
        self._structure, self._installed = structure, None
        self._flags.install(frozenset())
        parallelism = self._target.parallelism
        self._wrappers = [*map(ddp.DdpWrapper, parallelism.wrappers if parallelism else ())]
        skippable = self._context.planner.schedule.skippable
        if self._target.sharded and not structure.before_checkpoints.isdisjoint(skippable):
            self._context.warn_once(
                "Frozen layers feed a reentrant checkpoint, so their gradients are computed and "
                "then discarded. Checkpoint with use_reentrant=False to save that time."
            )

    def on_model_changed(self, gone: Sequence[int]) -> None:
        self._tensors.cache_clear()
        for number in gone:
            self._stale.kept.pop(number, None)

    def install(self, plan: StepPlan, step: int) -> None:
        self._walks, self._found_any = self._found_any or step % _WALK_EVERY == 0, False
        wanted = plan.skipped, self._flags.wanted(plan)
        if wanted == self._installed:
            return
        self._walks = True
        self._skipped = self._tensors(plan.skipped)
        # In the first step the gradients are computed and discarded: the model's structure is
        # unknown, and FSDP2 takes what is frozen in its first forward pass to be frozen for good.
        if self._structure is None or (self._target.sharded and not self._has_stepped):
            return
        self._installed = wanted
        self._flags.install(wanted[1] - self._structure.before_checkpoints)
        if plan.skipped:
            self._forced.find(self._target)
        self._context.forward.listen(self._forced, on=bool(plan.skipped and self._forced.modules))

    def before_backward(self, plan: StepPlan, backward: Backward) -> Callable[[], None] | None:
        if not self._skipped:
            return None
        skipped = self._skipped.values()

        def discard_gradients() -> None:
            """Now, so that clipping does not count them. Even zeros would move a weight."""
            for parameter in skipped:
                parameter.grad = None

        return discard_gradients

    def before_update(self, plan: StepPlan, optimizer: int, step: int) -> None:
        self._has_stepped = True
        # The loop may have added to a gradient, or be inside the backward pass.
        if skipped := self._tensors(plan.skipped):
            for group in self._target.optimizers[optimizer].param_groups:
                for key in skipped.keys() & map(id, group["params"]):
                    skipped[key].grad = None
        keep = self._context.planner.gradients_to_keep(step)
        self._stale.before_update(optimizer, plan.stale, keep)

    def after_update(self, plan: StepPlan, pending: PendingStep) -> Done:
        if self._target.compiled and self._flags.numbers and not self._flags.called:
            self._context.warn_once(_COMPILED_UNSEEN)
        return [(action.kind, action.parameters) for action in plan.of(SkipParameters)]

    def state_dict(self) -> dict[str, Any]:
        return {"stale": dict(self._stale.kept), "flags": self._flags.use}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stale.kept, self._flags.use = state["stale"], state["flags"]

    def remove(self) -> None:
        self._installed, self._skipped = None, {}
        self._flags.install(frozenset())
        self._context.forward.listen(self._forced, on=False)
        # An interrupt may have cut the end of a call short.
        self._flags.leave()
        self._forced.leave()

    def _run_pass(self, call: EngineCall) -> Any:
        if not self._skipped or self._installed is None:
            return call.run()
        if self._flags.numbers:
            call = call.without_constant_roots()
        if not call.roots:
            return None
        if self._target.sharded:  # It reads the flags again whenever it gathers a layer.
            with self._flags.all_cleared():
                return call.run()
        if not autograd.takes_final_callbacks() or not (self._walks or self._wrappers):
            return call.run()
        passes = self._context.backward
        pruned = PrunedPass(call, self._skipped, any_nested=self._any_nested())
        self._found_any |= bool(pruned.cut) or pruned.reentrant
        if pruned.hooked and pruned.cut:
            self._context.warn_once(_BACKWARD_HOOKS)
        if self._wrappers and not passes.nested:
            self._report_to_ddp(call, pruned)
        return pruned.run()

    def _on_other_pass(self, call: EngineCall) -> None:
        self._flags.on_other_pass(call)
        self._walks = True

    def _by_id(self, numbers: frozenset[int]) -> dict[int, Tensor]:
        parameters = self._target.parameters
        return {id(parameters[number]): parameters[number] for number in numbers}

    def _any_nested(self) -> bool:
        known = self._structure is not None and bool(self._structure.before_checkpoints)
        return known or self._context.backward.any_nested

    def _report_to_ddp(self, call: EngineCall, pruned: PrunedPass) -> None:
        def run(root: Tensor) -> None:
            call._replace(roots=(root,), seeds=(torch.ones_like(root),), retain_graph=False).run()

        cleared = self._flags.latest_ids()
        with self._flags.restored():
            for wrapper in self._wrappers:
                ddp.report_skipped(wrapper.awaited(pruned, self._skipped, cleared), run)
