"""A step that is still being recorded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsFloat

from numpy.typing import NDArray

from gradsift.attach.device.stamp import Stamp
from gradsift.attach.device.tensors import Values
from gradsift.attach.hooks.data_wait import DataWait
from gradsift.records import FORWARD_PASS, Kernel, Probe, Row, Skip, Step, StepRecord

#: From the parameters' gradient norms after a clipping call, gives those before it.
NormsBefore = Callable[[Mapping[int, float]], dict[int, float]]


class RankPart(NamedTuple):
    """Another rank's part of some values. The rest of it is zero."""

    start: int
    values: NDArray[Any]


@dataclass
class PendingStep:
    """Collects what is measured during one step, until `record` turns it into a `StepRecord`."""

    #: Provisional while an earlier step may yet turn out to have overflowed.
    step: int
    started: Stamp
    ended: Stamp | None = None
    data_waits: list[DataWait] = field(default_factory=list)
    overhead_s: float = 0.0
    #: The part of `overhead_s` that went on reading gradient norms.
    reading_s: float = 0.0
    #: The optimizers that have updated in it, and the stretches of time that they took.
    updated: set[int] = field(default_factory=set)
    updates: list[tuple[Stamp, Stamp]] = field(default_factory=list)
    #: For each of those stretches, its optimizer.
    updated_by: list[int] = field(default_factory=list)
    #: One for each clipping call, in order.
    clipped: list[NormsBefore] = field(default_factory=list)
    #: The stretches in which it waited for other ranks.
    waits: list[tuple[Stamp, Stamp]] = field(default_factory=list)
    #: Values of which this rank has a part, or None, and for each the other ranks' parts.
    shared: list[Values | None] = field(default_factory=list)
    rank_parts: list[list[RankPart]] = field(default_factory=list)
    #: A gradient scaler's verdict, if the device had not reached it. Nonzero: this was no step.
    overflow: SupportsFloat = 0.0
    #: Work on fetched values. It runs once the device has caught up, and fills in what follows.
    jobs: list[Callable[[PendingStep], None]] = field(default_factory=list)
    #: The optional fields of `Step`.
    columns: dict[str, Any] = field(default_factory=dict)
    series: dict[str, Row] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)

    def row(self, name: str, width: int) -> Row:
        row = self.series.get(name)
        row = self.series[name] = Row.empty(width) if row is None else row.widened(width)
        return row

    def share(self, values: Values, *, counts: bool) -> Values:
        """The sum of these over the ranks on which they count, for a job to read."""
        number = len(self.shared)
        self.shared.append(values if counts else None)
        rank_parts = self.rank_parts

        def total() -> NDArray[Any]:
            summed = values().copy()
            for start, part in rank_parts[number]:
                summed[start : start + len(part)] += part
            return summed

        return total

    def end_forward_pass(self, now: Stamp) -> None:
        """Time the step's first forward pass, if its start was seen."""
        if self.data_waits and (start := self.data_waits[0].closed) is not None:
            self.jobs.append(lambda done: done.row(FORWARD_PASS, 1).set(0, 1e3 * now.since(start)))

    def waited_s(self) -> float:
        return sum(end.since(start) for start, end in self.waits)

    def wall_s(self) -> float:
        """Without evaluation, which is not training time."""
        assert self.ended is not None
        return self.ended.since(self.started) - self._evaluation_s()

    def _evaluation_s(self) -> float:
        return sum(data_wait.evaluation_s() for data_wait in self.data_waits)

    def optimizer_s(self, optimizer: int | None = None) -> float:
        """The time of one optimizer's updates, or of all."""
        pairs = zip(self.updates, self.updated_by, strict=True)
        return sum(end.since(start) for (start, end), by in pairs if optimizer in (None, by))

    def record(self) -> StepRecord:
        if self.waits:
            self.columns.setdefault("communication_ms", 1e3 * self.waited_s())
        for job in self.jobs:
            job(self)
        self.jobs.clear()
        if waits := [
            data_s for data_wait in self.data_waits if (data_s := data_wait.data_s()) is not None
        ]:
            self.columns["data_ms"] = 1e3 * sum(waits)
        if evaluation_s := self._evaluation_s():
            self.columns["eval_ms"] = 1e3 * evaluation_s
        step = Step(
            step=self.step,
            wall_ms=1e3 * self.wall_s(),
            overhead_ms=1e3 * self.overhead_s,
            optimizer_ms=1e3 * self.optimizer_s(),
            **self.columns,
        )
        return StepRecord(step, self.series, self.kernels, self.skips, self.probes)
