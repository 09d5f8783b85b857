"""Carries out `DropBranches`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.hooks import TensorHooks, have_backward_hooks
from gradsift.attach.compat.tensors import view_base
from gradsift.attach.graph.ops import Backward
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.perforate.mechanisms.base import Done, Mechanism, RunContext, static_graph_problems
from gradsift.perforate.passes.outputs import ModuleOutputs
from gradsift.perforate.structure import Structure
from gradsift.policy import DropBranches, StepPlan
from gradsift.policy.compiled import droppable

_Gradients = tuple[Tensor | None, ...]

_BACKWARD_HOOKS = (
    "The model has module backward hooks, which expect a gradient. Dropped branches therefore get "
    "a gradient of zeros, and branch_drop saves no time. Remove the hooks to get the saving."
)


class DropBranchesMechanism(Mechanism):
    """Hooks the node that made each branch's output. In a training pass the hook may return None.

    Autograd does no work for a gradient that is None, but it still visits the branch's nodes. So
    their activations are freed, and DDP hears of their parameters.
    """

    action_type = DropBranches

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._parameters: dict[str, list[Tensor]] = {}
        # The branches that are hooked in this step, and the rules that they belong to.
        self._outputs = ModuleOutputs(self._on_output)
        self._rules: Sequence[object] | None = None
        self._tensor_hooks = TensorHooks()
        self._dropped: frozenset[str] = frozenset()
        self._with_zeros = False

    @classmethod
    def problems(cls, target: Target, actions: Sequence[DropBranches]) -> Iterable[str]:
        return static_graph_problems(target)

    def set_structure(self, structure: Structure) -> None:
        self._parameters = {
            branch.name: [self._target.parameters[number] for number in branch.parameters]
            for branch in structure.model.branches or ()
        }
        self._rules = None

    def install(self, plan: StepPlan, step: int) -> None:
        # Not only the plan's: a graph may be built before an update, and used after it.
        rules = self._context.planner.schedule.resolved.planning(DropBranches)
        rules = [one for one in rules if one.start - 1 <= step < one.end]
        if rules != self._rules:
            names = {name for one in rules for name in one.targets.modules}
            self._hook(names & droppable(self._context.planner.schedule.resolved.model))
            self._rules = rules
        self._context.forward.listen(self._outputs, on=bool(self._outputs.names))

    def before_backward(self, plan: StepPlan, backward: Backward) -> Callable[[], None] | None:
        self._dropped = plan.dropped
        if not plan.dropped:
            return None
        self._with_zeros = have_backward_hooks(self._target.modules)
        if self._with_zeros:
            self._context.warn_once(_BACKWARD_HOOKS)
        restore_hooks = self._tensor_hooks.skip_none()

        def after_backward() -> None:
            if restore_hooks is not None:
                restore_hooks()
            self._discard_gradients(plan)

        return after_backward

    def before_update(self, plan: StepPlan, optimizer: int, step: int) -> None:
        if autograd.in_backward():
            self._discard_gradients(plan)

    def after_update(self, plan: StepPlan, pending: PendingStep) -> Done:
        return [(action.kind, action.branches) for action in plan.of(DropBranches)]

    def remove(self) -> None:
        self._context.forward.listen(self._outputs, on=False)
        self._outputs.leave()
        self._hook(())
        self._rules = None

    def _hook(self, names: Iterable[str]) -> None:
        modules = dict(zip(self._target.module_names, self._target.modules, strict=True))
        self._outputs.names = {modules[name]: name for name in names}
        self._tensor_hooks.stop()
        if self._outputs.names:
            self._tensor_hooks.start(self._target.parameters)

    def _on_output(self, name: str, first: int, tensors: list[Tensor]) -> None:
        cut = functools.partial(self._cut, name)
        for tensor in tensors:
            # A change in place, such as `out += x`, bypasses a view's own node.
            for part in (tensor, view_base(tensor)):
                node = None if part is None else part.grad_fn
                # An older node made one of the module's inputs, which other paths use too.
                if node and autograd.sequence_number(node) >= first:
                    node.register_prehook(cut)

    def _cut(self, name: str, gradients: _Gradients) -> _Gradients | None:
        if name not in self._dropped or not self._context.backward.in_training_pass:
            return None
        if self._with_zeros:
            return tuple(None if one is None else torch.zeros_like(one) for one in gradients)
        return (None,) * len(gradients)

    def _discard_gradients(self, plan: StepPlan) -> None:
        """Zeros, as DDP or `zero_grad(set_to_none=False)` leaves, would still move a weight."""
        for name in plan.dropped:
            for parameter in self._parameters[name]:
                parameter.grad = None
