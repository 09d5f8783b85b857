"""Times the stretches in which a step waits for the other ranks."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.attach.compat.patches import collective_patches
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp
from gradsift.attach.device.timeline import Timeline
from gradsift.attach.model.target import Target

_WAITING = "waiting"


class CommTimer:
    """Calls `report` with each stretch's start and end. In one process it does nothing."""

    def __init__(
        self, target: Target, clock: Clock, report: Callable[[Stamp, Stamp], None]
    ) -> None:
        #: That of a timed step, whose layers must not be charged for the wait.
        self.timeline: Timeline | None = None
        parallelism = target.parallelism
        self._engine = parallelism.engine if parallelism and len(parallelism.ranks) > 1 else None
        self._clock = clock
        self._report = report
        self._error_handler = target.error_handler
        self._running: tuple[Stamp, Hashable] | None = None
        self._listener = target.error_handler.wrap(self._on_call)
        for patch in collective_patches(self._engine) if self._engine else ():
            patch.listen(self._listener)

    def remove(self) -> None:
        for patch in collective_patches(self._engine) if self._engine else ():
            patch.stop(self._listener)

    def on_backward(self, roots: list[Tensor]) -> Callable[[], None] | None:
        """DDP waits after the pass's last node. What this returns is called when the pass ends."""
        node = next((root.grad_fn for root in roots if root.grad_fn is not None), None)
        if self._engine != "DDP" or node is None or not autograd.takes_final_callbacks():
            return None
        # Ours is queued by the first node, and so runs before DDP's.
        begin = self._error_handler.wrap(self._begin)
        handle = node.register_prehook(
            self._error_handler.wrap(lambda _: autograd.after_last_node(begin))
        )

        def end() -> None:
            handle.remove()
            self._end()

        return end

    def _on_call(self, *_: Any, **__: Any) -> Callable[[], None] | None:
        training = autograd.in_backward() or autograd.in_training_pass()
        if self._running is not None or not training or self._clock.capturing:
            return None
        self._begin()
        return self._error_handler.wrap(self._end)

    def _begin(self) -> None:
        self._running = self._clock.stamp(), self.timeline and self.timeline.switch(_WAITING)

    def _end(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            self._report(running[0], self._clock.stamp())
            if self.timeline is not None:
                self.timeline.switch(running[1])
