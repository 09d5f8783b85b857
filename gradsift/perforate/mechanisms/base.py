"""The interface of a mechanism."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from gradsift.attach.device.clock import Clock
from gradsift.attach.graph.ops import Backward
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.perforate.passes.backward import BackwardPasses
from gradsift.perforate.passes.forward import ForwardCalls
from gradsift.perforate.planner import StepPlanner
from gradsift.perforate.rank_sync import RankSync
from gradsift.perforate.structure import Structure
from gradsift.policy import Action, StepPlan

#: What a step did: for each kind of rule, parameters' indices or modules' names.
Done = Iterable[tuple[str, frozenset[int] | frozenset[str]]]


@dataclass(frozen=True)
class RunContext:
    """The parts of an applied run that a mechanism may use."""

    target: Target
    clock: Clock
    rank_sync: RankSync
    planner: StepPlanner
    forward: ForwardCalls
    backward: BackwardPasses
    #: Warns the user, once for each message, and notes it in the run.
    warn_once: Callable[[str], None]
    #: Only notes it in the run.
    note: Callable[[str], None]


class Mechanism:
    """Carries out one type of action. A run has one if any of its rules plans that type.

    In each step the run calls `install`, then `before_backward` for each training pass,
    `before_update` for each optimizer, and `after_update`. Each gets the step's whole plan. A
    mechanism must leave every other pass as it would be without gradsift.
    """

    action_type: ClassVar[type[Action]]

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._target = context.target

    @classmethod
    def problems(cls, target: Target, actions: Sequence[Any]) -> Iterable[str]:
        """Why these actions cannot be done on this model. They are all that the rules may plan."""
        return ()

    def set_structure(self, structure: Structure) -> None:
        """The first step has shown the model, or a saved state has."""

    def on_model_changed(self, gone: Sequence[int]) -> None:
        """These parameters were removed or replaced. `set_structure` and `install` follow."""

    def install(self, plan: StepPlan, step: int) -> None:
        """Get ready for a step. It lasts until the next call, so that recomputation agrees."""
        raise NotImplementedError

    def before_backward(self, plan: StepPlan, backward: Backward) -> Callable[[], None] | None:
        """An outermost training pass is about to start. The result is called when it ends."""
        return None

    def before_update(self, plan: StepPlan, optimizer: int, step: int) -> None:
        """The gradients are final, and one optimizer is about to use them."""

    def after_update(self, plan: StepPlan, pending: PendingStep) -> Done:
        """The step has ended. The result goes into the table `skips`."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Its part of a saved state. Each key needs a field, with a default, in `state.py`."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take its own keys from a saved state."""

    def remove(self) -> None:
        """Leave the model as it was. `install` may be called again later."""
        self.install(StepPlan(), 0)


def static_graph_problems(target: Target) -> Iterable[str]:
    if target.parallelism is not None and target.parallelism.static_graph:
        yield (
            "DDP's static_graph allows neither skipping nor extra backward passes; "
            "remove static_graph=True"
        )
