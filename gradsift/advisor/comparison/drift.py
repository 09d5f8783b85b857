"""How the machine's speed differed between a policy's run and its baseline, step by step.

Two runs of one seed train on the same batches. So where the policy skipped nothing, the ratio of
their step times is the ratio of the machine's speeds. Where it skipped the same layers in many
steps, a change in that ratio is a change in the machine's speed.
"""

from __future__ import annotations

import itertools
import math

import numpy as np

from gradsift.records import Floats, Integers, RunData

# The speed is taken to be constant within each of this many stretches of a run, of some steps each.
_MOST_STRETCHES, _FEWEST_STEPS = 40, 5
_FEWEST_PLAIN = 5
# The allocator and the caches are still cold in these.
_COLD_STEPS = 2
# The variances of drift that are tried, as multiples of the variance of one step's noise.
_VARIANCES = (0.0, *(10.0**power for power in range(-3, 7)))
# The log-likelihood that each kind of drift must add, or noise would often be taken for drift.
_EVIDENCE = 2.0
# Its k can rise during a run, so equal layers do not mean equal work.
_UNEVEN_RULE = "highway"


def slowdown(baseline: RunData, run: RunData) -> Floats | None:
    """For each step of `run`, how many times slower the machine was than in the baseline's step.

    None if too few of its steps skipped nothing.
    """
    count = min(len(baseline.steps), len(run.steps))
    ours, theirs = (_own_ms(data)[:count] for data in (run, baseline))
    work = _kinds_of_work(run)[:count]
    used = np.flatnonzero((ours > 0) & (theirs > 0) & (work >= 0))
    if np.count_nonzero(work[used] == 0) < _FEWEST_PLAIN:
        return None
    stretches = max(1, min(_MOST_STRETCHES, count // _FEWEST_STEPS))
    stretch = np.minimum(np.arange(len(run.steps)) * stretches // count, stretches - 1)
    logs = _fit(np.log(ours[used] / theirs[used]), work[used], stretch[used], stretches)
    return np.exp(logs[stretch])


def _own_ms(data: RunData) -> Floats:
    """Without gradsift's overhead, which is a cost of the policy and not drift. 0 if untypical."""
    times = np.array([0.0 if s.traced else s.wall_ms - s.overhead_ms for s in data.steps])
    times[:_COLD_STEPS] = 0
    return times


def _kinds_of_work(run: RunData) -> Integers:
    """Steps that skipped the same get one number: 0 if that is nothing, and -1 if it is unknown."""
    skipped: dict[int, dict[str, bytes]] = {}
    for skip in run.skips:
        skipped.setdefault(skip.step, {})[skip.rule] = skip.modules.tobytes()
    numbers: dict[frozenset[tuple[str, bytes]], int] = {frozenset(): 0}
    return np.array(
        [
            -1 if _UNEVEN_RULE in one else numbers.setdefault(frozenset(one.items()), len(numbers))
            for one in (skipped.get(step.step, {}) for step in run.steps)
        ]
    )


def _fit(logs: Floats, work: Integers, stretch: Integers, stretches: int) -> Floats:
    """Each stretch's term in `logs = drift[stretch] + cost[work] + noise`, where `cost[0]` is 0.

    The drift is an offset between the runs plus a random walk within them. Their variances are
    those that make `logs` likeliest, so steady runs get no correction, which would only add noise.
    """
    kinds, work = np.unique(work, return_inverse=True)
    sizes = np.bincount(work)
    counts = np.zeros((len(kinds), stretches))
    np.add.at(counts, (work, stretch), 1)
    # Taking each kind's mean out of both sides of the regression removes the unknown costs.
    weights = np.where(kinds == 0, 0, 1 / sizes)
    centred = logs - (np.bincount(work, logs) * weights)[work]
    normal = np.diag(counts.sum(axis=0)) - counts.T @ (counts * weights[:, None])
    sums = np.bincount(stretch, centred, stretches)
    freedom = len(logs) - (len(kinds) - 1)
    shared_steps = np.minimum.outer(np.arange(stretches), np.arange(stretches))

    def tried(offset: float, walk: float) -> tuple[float, Floats]:
        prior = offset + walk * shared_steps
        system = np.eye(stretches) + normal @ prior
        drift = prior @ np.linalg.solve(system, sums)
        unexplained = max(float(centred @ centred - sums @ drift), 1e-12)
        likelihood = -(freedom * math.log(unexplained) + np.linalg.slogdet(system)[1]) / 2
        return likelihood - _EVIDENCE * (bool(offset) + bool(walk)), drift

    fits = itertools.starmap(tried, itertools.product(_VARIANCES, repeat=2))
    return max(fits, key=lambda fit: fit[0])[1]
