"""Whether a profile's timings can be trusted to price a policy."""

from __future__ import annotations

import statistics
from typing import NamedTuple

import numpy as np

from gradsift.records import RunData

UNRELIABLE = "The predicted saving is unreliable"
ALLOCATOR = "MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_MAX_=0"

# Under either of these, page faults are not what a step waits for.
_MANY_FAULTS, _SYSTEM_SHARE = 1000, 0.05
# The standard error of the backward pass's share of a step.
_NOISE = 0.03
_FEWEST_TIMED = 3
_NEARLY_ALL = 0.8


class Faults(NamedTuple):
    """A run's page faults, in a typical step."""

    per_step: float
    #: The share of the process's processor time that the kernel took.
    share: float


def heavy_faults(data: RunData) -> Faults | None:
    later = [step for step in data.steps[len(data.steps) // 2 :] if not step.traced]
    counts = [step.page_faults for step in later if step.page_faults is not None]
    shares = [step.system_share for step in later if step.system_share is not None]
    if not counts or not shares or data.info.device != "cpu":
        return None
    found = Faults(statistics.median(counts), statistics.fmean(shares))
    return found if found.per_step >= _MANY_FAULTS and found.share >= _SYSTEM_SHARE else None


def is_host_bound(data: RunData) -> bool:
    """Whether an accelerator waited for work, in the timed steps and in nearly all the others."""
    graph = data.graph
    return graph is not None and graph.host_times and graph.host_bound_share >= _NEARLY_ALL


def cautions(data: RunData) -> list[str]:
    found = []
    if faults := heavy_faults(data):
        found.append(
            f"{UNRELIABLE}: a step has {faults.per_step:,.0f} page faults, and skipping layers "
            f"changes the time that they take. Set {ALLOCATOR} and profile again."
        )
    if data.graph is not None and data.graph.host_times and not is_host_bound(data):
        found.append(
            f"{UNRELIABLE}: the host only just keeps the device busy, and fell behind it in the "
            "timed steps. Profile with a larger batch."
        )
    shares = [
        step.backward_ms / (step.wall_ms - step.overhead_ms)
        for step in data.steps
        if step.backward_ms and step.wall_ms > step.overhead_ms
    ][-(data.graph.timed_steps if data.graph else 0) :]
    if len(shares) < _FEWEST_TIMED:
        found.append(f"{UNRELIABLE}: only {len(shares)} steps were timed. Profile for longer.")
    elif np.std(shares, ddof=1) / np.sqrt(len(shares)) > _NOISE:
        found.append(
            f"{UNRELIABLE}: the backward pass took from {min(shares):.0%} to {max(shares):.0%} of "
            "a step. Profile for longer, on a machine that is otherwise idle."
        )
    return found
