"""Simulates a policy's schedule over a whole run, on a profile's gradient norms."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradsift.policy import DropBranches, History, Policy, Schedule, StepPlan
from gradsift.policy.resolved import ResolvedPolicy
from gradsift.records import Floats, RunData

# A long run is sampled in stretches of steps in a row, as the rules count and remember steps.
_STRETCH = 120
_PARTS = 10
# Where only random draws tell steps apart, this many in a stretch are enough.
_DRAWS, _SHORTEST = 2000, 12
_MANY_LAYERS = 100


@dataclass(frozen=True)
class SimulatedRun:
    """The different plans that a run under a policy would have, and how often it has each."""

    policy: ResolvedPolicy
    #: The steps at which the run's parts begin, and then its end.
    edges: list[int]
    plans: list[StepPlan]
    #: The part that each plan is from.
    parts: list[int]
    #: Each plan's share of the run's steps.
    shares: Floats
    #: When in the run, from 0 to 1, its steps come on average. Plans far apart are listed apart.
    times: Floats
    #: In a mean step: the gradient elements whose norm is read, and those copied for `fill: stale`.
    elements_read: float
    elements_copied: float

    def held_by(self, guard: str) -> float:
        """The share of steps in which a guard holds a rule back."""
        return float(self.shares @ [guard in plan.held_by for plan in self.plans])


def simulate(
    policy: Policy, data: RunData, total_steps: int, stretch: int = _STRETCH
) -> SimulatedRun:
    schedule, data = Schedule(policy, data.model, total_steps), data.in_detail()
    stretch = min(stretch, _enough(schedule.resolved))
    sizes = np.array([parameter.size for parameter in data.model.parameters])
    norms, averages = data.series["grad_norm"], data.series["grad_norm_ema"]
    history = History.empty(len(sizes))
    # For each plan in each stretch: its share of the run, and that times its place in the run.
    found: dict[tuple[int, StepPlan], Floats] = defaultdict(lambda: np.zeros(2))
    read = copied = 0.0
    edges = _edges(schedule.resolved, total_steps)
    for number, (steps, share) in enumerate(_stretches(edges, stretch)):
        rows = _rows(steps, len(norms.steps))
        if rows and rows[0]:
            history.averages[:] = averages.values[rows[0] - 1]
        for position, step in enumerate(steps):
            plan = schedule.at(step, history)
            found[number, plan] += (share, share * (step + 0.5) / total_steps)
            if fresh := list(schedule.norms_to_read(step) - plan.skipped):
                read += share * sizes[fresh].sum()
                if rows:
                    values, measured = norms.values[rows[position]], norms.measured[rows[position]]
                    schedule.read_norms(step, history, {n: values[n] for n in fresh if measured[n]})
            if moved := [*(schedule.gradients_to_keep(step, history) - plan.skipped), *plan.stale]:
                copied += share * sizes[moved].sum()
    shares, moments = np.array(list(found.values())).T
    parts, plans = map(list, zip(*found, strict=True))
    return SimulatedRun(
        schedule.resolved, edges, plans, parts, shares, moments / shares, read, copied
    )


def _enough(policy: ResolvedPolicy) -> int:
    """Steps for a stretch. A large model averages over its layers, so it needs fewer."""
    periods = [one.rule.period for one in policy.rules if one.rule.period is not None]
    if not periods:
        branches = sum(len(one.targets.modules) for one in policy.planning(DropBranches))
        return max(_SHORTEST, _DRAWS // max(branches, 1))
    return _STRETCH if len(policy.model.layers) < _MANY_LAYERS else math.lcm(_SHORTEST, *periods)


def _edges(policy: ResolvedPolicy, total_steps: int) -> list[int]:
    """No rule starts or ends within a part."""
    cuts = {part * total_steps // _PARTS for part in range(_PARTS + 1)}
    cuts |= {policy.warmup, policy.warmup + policy.ramp}
    cuts |= {int(min(step, total_steps)) for one in policy.rules for step in (one.start, one.end)}
    return sorted(cut for cut in cuts if cut <= total_steps)


def _stretches(edges: list[int], stretch: int) -> Iterator[tuple[range, float]]:
    """For each part: the steps that stand for it, and the share of the run that each stands for."""
    for start, end in itertools.pairwise(edges):
        count = min(end - start, stretch)
        first = start + (end - start - count) // 2
        yield range(first, first + count), (end - start) / count / edges[-1]


def _rows(steps: range, profiled: int) -> list[int]:
    """The profile's row for each step. Past its end, its later half is played again and again."""
    half = profiled // 2
    if not profiled:
        return []
    return [step if step < profiled else half + (step - half) % (profiled - half) for step in steps]
