"""Carries out `SkipParameters`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradsift.attach.graph.ops import Backward
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.perforate.mechanisms.base import (
    Done,
    Mechanism,
    RunContext,
    ddp_problems_with_unused_parameters,
)
from gradsift.perforate.mechanisms.stale_gradients import StaleGradients
from gradsift.perforate.structure import Structure
from gradsift.policy import SkipParameters, StepPlan


class SkipParametersMechanism(Mechanism):
    """Clears `requires_grad` from a training forward pass to the end of its backward pass.

    Otherwise the flags are the user's own, so a copy or an EMA of the model is not misled, even
    after a step that a scaler threw away. Putting them back before the backward pass would corrupt
    a checkpoint's recomputation.
    """

    action_type = SkipParameters

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._stale = StaleGradients(context.target)
        self._structure: Structure | None = None
        self._has_stepped = False
        self._wanted: Collection[int] = ()
        # What this step cleared last, and whether it still is.
        self._cleared: list[Tensor] = []
        self._is_cleared = False
        self._listener = ModuleListener(enter=self._on_forward)

    @classmethod
    def problems(cls, target: Target, actions: Sequence[SkipParameters]) -> Iterator[str]:
        if target.sharded and any(action.stale for action in actions):
            yield "under FSDP2 a stale gradient is sharded, and cannot be saved; use fill: none"
        yield from ddp_problems_with_unused_parameters(target)

    def set_structure(self, structure: Structure) -> None:
        self._structure = structure
        if not structure.before_checkpoints.isdisjoint(self._context.planner.schedule.skippable):
            self._context.warn_once(
                "Frozen layers feed a reentrant checkpoint, so their gradients are computed and "
                "then discarded. Checkpoint with use_reentrant=False to save that time."
            )

    def install(self, plan: StepPlan, step: int) -> None:
        # In the first step the gradients are computed and discarded: the model's structure is
        # unknown, and FSDP2 takes what is frozen in its first forward pass to be frozen for good.
        self._wanted = ()
        if self._structure is not None and (self._has_stepped or not self._target.sharded):
            self._wanted = plan.skipped - self._structure.before_checkpoints
        self._restore_flags()
        self._cleared = []

    def before_backward(self, plan: StepPlan, backward: Backward) -> Callable[[], None]:
        if self._cleared:  # A second graph of this step was built while the flags were cleared.
            self._clear_flags()

        def after_backward() -> None:
            self._discard_gradients(plan)  # Now, so that gradient clipping does not count them.
            self._restore_flags()

        return after_backward

    def before_update(self, plan: StepPlan, optimizer: int, step: int) -> None:
        self._has_stepped = True
        # A gradient of zeros, as `zero_grad(set_to_none=False)` leaves, would still move a weight.
        self._discard_gradients(plan)
        keep = self._context.planner.gradients_to_keep(step)
        self._stale.before_update(optimizer, plan.stale, keep)

    def after_update(self, plan: StepPlan, pending: PendingStep) -> Done:
        return [(action.kind, action.parameters) for action in plan.of(SkipParameters)]

    def state_dict(self) -> dict[str, Any]:
        return {"stale": dict(self._stale.kept)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stale.kept = state["stale"]

    def _discard_gradients(self, plan: StepPlan) -> None:
        for number in plan.skipped:
            self._target.parameters[number].grad = None

    def _on_forward(self, module: nn.Module) -> None:
        if torch.is_grad_enabled() and self._target.module_number(module) is not None:
            self._clear_flags()

    def _clear_flags(self) -> None:
        if self._is_cleared:
            return
        self._listener.stop()
        wanted = (self._target.parameters[number] for number in self._wanted)
        self._cleared = [p for p in wanted if p.requires_grad and not nn.parameter.is_lazy(p)]
        self._is_cleared = True
        for parameter in self._cleared:
            parameter.requires_grad_(False)

    def _restore_flags(self) -> None:
        if self._is_cleared:
            for parameter in self._cleared:
                parameter.requires_grad_(True)
        self._is_cleared = False
        if self._wanted:
            self._listener.start()
        else:
            self._listener.stop()
