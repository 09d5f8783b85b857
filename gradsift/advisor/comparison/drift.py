"""How the machine's speed differed between a policy's run and its baseline, step by step.

Two runs of one seed train on the same batches, and skipping leaves the forward pass as it is. So
the ratio of their forward times is the ratio of the machine's speeds.
"""

from __future__ import annotations

import numpy as np

from gradsift.records import FORWARD_PASS, Flags, Floats, RunData, once_per_run

# The speed is taken to be constant within each of this many stretches of a run, of some steps each.
_MOST_STRETCHES, _FEWEST_STEPS = 40, 5
# The allocator and the caches are still cold in these.
_COLD_STEPS = 2
# A policy's hooks slow a forward pass a little, and frozen layers that keep no activations speed it
# up a little. A difference up to this share may be theirs.
_UNCERTAIN = 0.04
# It replaces a recurrent layer's forward pass.
_OTHER_FORWARD = "highway"


def slowdown(baseline: RunData, run: RunData) -> Floats | None:
    """For each step of `run`, how many times slower the machine was than in the baseline's step.

    None if too few of their steps can be compared.
    """
    count = min(len(baseline.steps), len(run.steps))
    whole = np.stack([_own_ms(data)[:count] for data in (run, baseline)])
    forward = np.stack([_forward_ms(data)[:count] for data in (run, baseline)])
    skipping, unlike = _changed_steps(run)[:, :count]
    # A step that skips nothing can be compared as a whole.
    times = np.where(skipping, forward, whole)
    used = (times > 0).all(axis=0) & (whole > 0).all(axis=0) & ~unlike
    if used.sum() < _FEWEST_STEPS:
        return None
    stretches = max(1, min(_MOST_STRETCHES, count // _FEWEST_STEPS))
    stretch = np.minimum(np.arange(len(run.steps)) * stretches // count, stretches - 1)
    ours, theirs = (np.bincount(stretch[:count][used], row[used]) for row in times)
    seen = np.flatnonzero(theirs)
    slower: Floats = np.interp(stretch, seen, ours[seen] / theirs[seen])
    overall = whole[0].sum() / (whole[0] / slower[:count]).sum()
    return slower if abs(overall - 1) > _UNCERTAIN else np.ones(len(slower))


@once_per_run
def _changed_steps(run: RunData) -> Flags:
    """Two rows: the steps in which any rule acted, and those with another forward pass."""
    numbers = np.array([step.step for step in run.steps])
    unlike = [skip.step for skip in run.skips if skip.rule == _OTHER_FORWARD]
    return np.stack([np.isin(numbers, [skip.step for skip in run.skips]), np.isin(numbers, unlike)])


@once_per_run
def _own_ms(data: RunData) -> Floats:
    """Without gradsift's overhead, which is a cost of the policy and not drift. 0 if untypical."""
    times = np.array([0.0 if s.traced else s.wall_ms - s.overhead_ms for s in data.steps])
    times[:_COLD_STEPS] = 0
    return times


@once_per_run
def _forward_ms(data: RunData) -> Floats:
    """NaN where it was not timed, as in a compiled model."""
    return data.series[FORWARD_PASS].at(np.array([step.step for step in data.steps])).values[:, 0]
