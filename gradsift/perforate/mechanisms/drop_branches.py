"""Carries out `DropBranches`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from gradsift.attach.compat.tensors import detached
from gradsift.attach.hooks.modules import ModuleListener
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.perforate.mechanisms.base import (
    Done,
    Mechanism,
    RunContext,
    ddp_problems_with_unused_parameters,
)
from gradsift.perforate.structure import Structure
from gradsift.policy import DropBranches, StepPlan


class DropBranchesMechanism(Mechanism):
    """Detaches the output of each dropped branch's last layer. The values stay as they were."""

    action_type = DropBranches

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._modules = dict(zip(self._target.module_names, self._target.modules, strict=True))
        self._parameters: dict[str, tuple[int, ...]] = {}
        self._dropped: set[int] = set()
        self._listener = ModuleListener(leave=self._on_output)

    @classmethod
    def problems(cls, target: Target, actions: Sequence[DropBranches]) -> Iterable[str]:
        return ddp_problems_with_unused_parameters(target)

    def set_structure(self, structure: Structure) -> None:
        self._parameters = {one.name: one.parameters for one in structure.model.branches or ()}

    def install(self, plan: StepPlan, step: int) -> None:
        self._listener.only = self._dropped = {id(self._modules[name]) for name in plan.dropped}
        if self._dropped:
            self._listener.start()
        else:
            self._listener.stop()

    def before_update(self, plan: StepPlan, optimizer: int, step: int) -> None:
        # A gradient of zeros, as `zero_grad(set_to_none=False)` leaves, would still move a weight.
        for name in plan.dropped:
            for number in self._parameters[name]:
                self._target.parameters[number].grad = None

    def after_update(self, plan: StepPlan, pending: PendingStep) -> Done:
        return [(action.kind, action.branches) for action in plan.of(DropBranches)]

    def _on_output(self, module: nn.Module, output: Any) -> Any:
        return detached(output) if id(module) in self._dropped else None
