"""What one training step records."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gradsift.records.probe import Probe
from gradsift.records.series import Flags, Row


class Step(NamedTuple):
    """One training step's times and settings: a row of the `steps` table."""

    step: int
    #: From the end of the previous update to the end of this one, without evaluation.
    wall_ms: float
    #: The part of `wall_ms` that gradsift measured itself using.
    overhead_ms: float
    optimizer_ms: float
    data_ms: float | None = None
    lr: float | None = None
    #: Tracing slowed this step by more than `overhead_ms` can tell.
    traced: bool = False
    eval_ms: float | None = None
    #: On timed steps: all of `backward()`, and the part of it that belongs to no module.
    backward_ms: float | None = None
    unplaced_ms: float | None = None
    #: Whether gradient clipping changed the gradients. None if there was no clipping.
    clipped: bool | None = None
    norm_before_clip: float | None = None
    #: In a profile: the process's page faults, and the share of its processor time in the kernel.
    page_faults: int | None = None
    system_share: float | None = None
    #: In an applied run: the guards that held a rule back, with commas between them.
    held_by: str | None = None
    #: With several ranks: the time spent waiting for collectives, on the rank that waited least.
    communication_ms: float | None = None
    #: The rank whose own work took longest, and by how much more than the quickest one's.
    slowest_rank: int | None = None
    lag_ms: float | None = None


class Kernel(NamedTuple):
    """One kernel's backward work for one layer in one step: a row of the `kernels` table."""

    step: int
    #: None for work outside every module, such as the loss.
    layer: str | None
    kernel: str
    calls: int
    total_ms: float
    flops: float | None = None
    bytes: float | None = None


class Metric(NamedTuple):
    """A value that the training loop logged, such as the loss."""

    step: int
    name: str
    value: float


class Skip(NamedTuple):
    """The modules that one rule skipped in one step."""

    step: int
    rule: str
    #: One flag for each of `Model.modules`.
    modules: Flags


@dataclass
class StepRecord:
    """All that one step produced. It is stored whole or not at all."""

    step: Step
    series: dict[str, Row] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
