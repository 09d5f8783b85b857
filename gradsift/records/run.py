"""A stored run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from gradsift.records.event import Event
from gradsift.records.graph import Graph
from gradsift.records.model import Model
from gradsift.records.probe import Probe
from gradsift.records.series import Series
from gradsift.records.step import Kernel, Metric, Skip, Step
from gradsift.records.thinning import Thinning
from gradsift.records.trial import Trial

RunKind = Literal["profile", "apply"]
Status = Literal["running", "finished", "failed", "interrupted", "lost"]
#: A profile without an end measures so many steps as any other does, and then keeps only watch.
DETAILED_STEPS = 1000
_ON_HOST = ("cpu", "meta")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class RunInfo:
    """A run's entry in the list of runs: what it is and how far it got."""

    id: int
    name: str
    kind: RunKind
    status: Status
    #: How many steps were stored, with any that have been thinned out since.
    steps: int
    #: How many were asked for: a profile's `steps`, or an applied run's `total_steps`.
    planned_steps: int | None
    model: str
    device: str
    detail: str | None
    #: ISO 8601, in UTC.
    started: str
    #: What the run could not measure or do, and why.
    notes: tuple[str, ...]
    #: The processor time of the thread that stored the run.
    writer_ms: float

    @property
    def launch_times(self) -> bool:
        """Whether the device could not be timed. Such a one is stored by its type, not its name."""
        return self.device.isalpha() and self.device.islower() and self.device not in _ON_HOST


@dataclass(frozen=True)
class RunData:
    """One run, as the store held it at one moment."""

    info: RunInfo
    model: Model
    steps: Sequence[Step]
    #: Has every stored statistic, "histogram", and every series that `records/statistics.py` names.
    #: One that the run did not measure has no rows.
    series: Mapping[str, Series]
    graph: Graph | None = None
    kernels: Sequence[Kernel] = ()
    metrics: Sequence[Metric] = ()
    skips: Sequence[Skip] = ()
    #: The policy of an applied run, as JSON.
    policy: str | None = None
    #: The trials that it took part in or gave the policy for, oldest first.
    trials: Sequence[Trial] = ()
    probes: Sequence[Probe] = ()
    #: By step and name: the last of several values logged in one step. `metrics` has their mean.
    last_logged: Mapping[tuple[int, str], float] = field(default_factory=dict)
    events: Sequence[Event] = ()
    thinning: Thinning | None = None

    def until(self, last: int) -> RunData:
        """As it was after that step, but for its logged values."""
        if not self.steps or self.steps[-1].step <= last:
            return self
        series = {name: one.at(one.steps[one.steps <= last]) for name, one in self.series.items()}
        steps = [step for step in self.steps if step.step <= last]
        return replace(self, info=replace(self.info, steps=len(steps)), steps=steps, series=series)

    def in_detail(self) -> RunData:
        """The steps that a policy can be judged by: of a profile without an end, the first ones."""
        if (
            len(self.steps) <= DETAILED_STEPS
            or self.info.planned_steps
            or self.info.kind == "apply"
        ):
            return self
        return self.until(self.steps[0].step + DETAILED_STEPS - 1)


def once_per_run(function: Callable[[RunData], _Result]) -> Callable[[RunData], _Result]:
    """Keeps the result with the run, as `cached_property` would. Callers must not change it."""
    key = f"{function.__module__}.{function.__name__}"

    @functools.wraps(function)
    def kept(data: RunData) -> _Result:
        if key not in vars(data):
            vars(data)[key] = function(data)
        return vars(data)[key]

    return kept
