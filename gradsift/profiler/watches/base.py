"""What a watch is told, and what it may use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gradsift.attach.compat import autograd
from gradsift.attach.device.clock import Clock
from gradsift.attach.graph.ops import Backward
from gradsift.attach.hooks.clipping import Clip
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.lifecycle.step_counter import StepCounter
from gradsift.attach.model.target import Target
from gradsift.profiler.plan import Plan
from gradsift.profiler.watches.events import EventLog
from gradsift.profiler.watches.origin.search import OriginSearch
from gradsift.records import Floats


@dataclass(frozen=True)
class WatchContext:
    """The parts of a profile that its watches share."""

    target: Target
    clock: Clock
    steps: StepCounter
    plan: Plan
    events: EventLog
    #: Whether extra passes are allowed.
    probes: bool
    origins: OriginSearch
    #: The norms of the gradients that the update under way is about to use. It may wait.
    norms: Callable[[], Floats]


class Watch:
    """Follows the loop on the first rank. It changes nothing.

    It never waits for a device, except to find a non-finite value's origin with `detail="full"`.
    """

    def __init__(self, context: WatchContext) -> None:
        self._context = context
        self._target = context.target
        self._clock = context.clock
        self._events = context.events

    @property
    def _step(self) -> int:
        return self._context.steps.current.step

    @property
    def _sees_modules(self) -> bool:
        """Whether module calls and their autograd nodes can be followed."""
        return not self._target.compiled and not autograd.missing()

    def begin_step(self, step: int) -> None:
        """Before a step's forward pass. These steps count from the profile's first."""

    def on_backward(self, backward: Backward) -> Callable[[], None] | None:
        """An outermost backward pass is about to start. The result is called when it ends."""
        return None

    def on_clip(self, clip: Clip) -> None:
        """Gradients are about to be clipped."""

    def before_update(self, optimizer: int, pending: PendingStep) -> None:
        """An optimizer's gradients are final."""

    def after_update(self, optimizer: int, pending: PendingStep) -> None:
        """An optimizer has updated its weights. The call for the first one ends the step."""

    def on_model_changed(self) -> None:
        """See `Run._on_model_changed`."""

    def remove(self) -> None:
        """The profile is ending."""
