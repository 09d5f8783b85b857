"""Where a typical step's time goes. Every page and message takes these figures from here."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gradsift.advisor.analysis.layers import ModuleTime, module_times
from gradsift.records import RunData, label, once_per_run


@dataclass(frozen=True)
class StepTime:
    """Milliseconds of a typical step, without gradsift's own. None where nothing was timed."""

    step_ms: float
    data_ms: float | None
    forward_ms: float | None
    backward_ms: float | None
    #: The part of `backward_ms` that belongs to no module.
    unplaced_ms: float | None
    optimizer_ms: float | None
    #: The time that gradsift measured itself and its writer using, over the rest of the run's.
    overhead: float
    #: With several ranks: the wait for collectives that no other work hides.
    communication_ms: float | None = None
    #: The model is compiled: its layers were timed eagerly, and scaled to these times.
    layers_timed_eagerly: bool = False
    #: Forward passes without gradients, over all of the run's time. They are no part of a step.
    evaluation: float = 0.0

    @property
    def backward_share(self) -> float | None:
        return self.backward_ms / self.step_ms if self.backward_ms and self.step_ms > 0 else None

    def parts(self) -> dict[str, float]:
        named = {
            "data": self.data_ms,
            "forward": self.forward_ms,
            "backward": self.backward_ms,
            "communication": self.communication_ms,
            "optimizer": self.optimizer_ms,
        }
        return {name: ms for name, ms in named.items() if ms is not None}


def _median(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.median(present) if present else None


@once_per_run
def step_time(data: RunData) -> StepTime | None:
    if not data.steps:
        return None
    ordinary = [step for step in data.steps if not step.traced] or data.steps
    step_ms = statistics.median(step.wall_ms - step.overhead_ms for step in ordinary)
    timed = [step for step in data.steps if step.backward_ms and step.wall_ms > step.overhead_ms]

    def scaled(values: Iterable[float | None]) -> float | None:
        """As shares of their own steps, or on a drifting machine parts exceed the whole."""
        pairs = zip(values, timed, strict=True)
        return _median(step_ms * (ms or 0.0) / (s.wall_ms - s.overhead_ms) for ms, s in pairs)

    forward = data.series["forward_ms"].at(np.array([step.step for step in timed], np.int64))
    overhead = sum(step.overhead_ms for step in data.steps)
    rest = sum(step.wall_ms for step in data.steps) - overhead
    evaluation = sum(step.eval_ms or 0.0 for step in data.steps)
    return StepTime(
        step_ms=step_ms,
        data_ms=_median(step.data_ms for step in ordinary),
        forward_ms=scaled(np.nansum(forward.values, axis=1).tolist()),
        backward_ms=scaled(step.backward_ms for step in timed),
        unplaced_ms=scaled(step.unplaced_ms for step in timed),
        optimizer_ms=_median(step.optimizer_ms for step in ordinary),
        overhead=(overhead + data.info.writer_ms) / rest if rest > 0 else 0.0,
        communication_ms=_median(step.communication_ms for step in ordinary),
        layers_timed_eagerly=data.graph is not None and data.graph.eager,
        evaluation=evaluation / (evaluation + rest) if evaluation else 0.0,
    )


def typical_module_times(data: RunData) -> dict[str, ModuleTime]:
    """Each module's times, scaled so that they add up to the parts of `step_time`.

    A sum of medians is not the median of the sums. Every figure that is shown for a module comes
    from here, so that it agrees with the figures for the whole step.
    """
    times, whole = module_times(data), step_time(data)
    if not times or whole is None or whole.backward_ms is None:
        return times
    unplaced = whole.unplaced_ms or 0.0
    sums = ModuleTime(*(total or 1.0 for total in map(sum, zip(*times.values(), strict=True))))

    def scaled(one: ModuleTime) -> ModuleTime:
        backward = one.backward * ((whole.backward_ms or 0.0) - unplaced) / sums.backward
        weight_grad = backward * one.weight_grad / (one.input_grad + one.weight_grad or 1.0)
        return ModuleTime(
            forward=one.forward * (whole.forward_ms or 0.0) / sums.forward,
            backward=backward,
            input_grad=backward - weight_grad,
            weight_grad=weight_grad,
            optimizer=one.optimizer * (whole.optimizer_ms or 0.0) / sums.optimizer,
        )

    outside = ModuleTime(0.0, unplaced, unplaced, 0.0, 0.0)
    return {name: scaled(one) for name, one in times.items()} | {label(None): outside}
