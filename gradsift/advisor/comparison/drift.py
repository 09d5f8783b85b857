"""How the machine's speed differed between a policy's run and its baseline, step by step.

Two runs of one seed train on the same batches. So where the policy skipped nothing, the ratio of
their step times is the ratio of the machine's speeds. Where it skipped the same layers in many
steps, a change in that ratio is a change in the machine's speed.
"""

from __future__ import annotations

import math

import numpy as np

from gradsift.records import Floats, Integers, RunData

# The speed is taken to be constant within each of this many stretches of a run, of some steps each.
_MOST_STRETCHES, _FEWEST_STEPS = 40, 5
_FEWEST_PLAIN = 5
# The allocator and the caches are still cold in these.
_COLD_STEPS = 2
# The variances of drift that are tried, as multiples of the variance of one step's noise.
_VARIANCES = (0.0, *(10.0 ** (power / 2) for power in range(-6, 13)))
_OFFSET, _WALK, _SWINGS = range(3)
# The share of a brief swing in speed that is left in the next stretch.
_SWING_KEPT = 0.5
# The log-likelihood that a lasting drift must add, or noise would often be taken for one.
_EVIDENCE = {_OFFSET: 2.0, _WALK: 4.0, _SWINGS: 0.0}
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
    plain = used[work[used] == 0]
    if len(plain) < _FEWEST_PLAIN:
        return None
    stretches = max(1, min(_MOST_STRETCHES, count // _FEWEST_STEPS))
    stretch = np.minimum(np.arange(len(run.steps)) * stretches // count, stretches - 1)
    logs = _fit(np.log(ours[used] / theirs[used]), work[used], stretch[used], stretches)
    slower = np.exp(logs[stretch])
    # A policy's hooks cost about as much again as can be measured. That is no drift either.
    extra = np.median([run.steps[n].overhead_ms - baseline.steps[n].overhead_ms for n in plain])
    hidden = max(0.0, float(extra / np.median(ours[plain])))
    return slower / np.clip(slower[plain].mean(), 1, 1 + hidden)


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

    The drift is the sum of an offset between the runs, a random walk, and brief swings, which
    even out over a run. Their variances are those that make `logs` likeliest, so steady runs get
    no correction, and a swing during the warm-up is not taken to last.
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
    at = np.arange(stretches)
    apart = np.abs(at[:, None] - at)
    shapes = np.stack([np.ones(apart.shape), np.minimum.outer(at, at), _SWING_KEPT**apart])

    def fitted(variances: tuple[float, ...]) -> tuple[float, Floats]:
        prior = np.tensordot(variances, shapes, 1)
        system = np.eye(stretches) + normal @ prior
        drift = prior @ np.linalg.solve(system, sums)
        unexplained = max(float(centred @ centred - sums @ drift), 1e-12)
        likelihood = -(freedom * math.log(unexplained) + np.linalg.slogdet(system)[1]) / 2
        return likelihood, drift

    def likeliest(parts: tuple[int, ...]) -> tuple[float, Floats]:
        """With the other parts at 0. It tunes one variance at a time."""
        best: tuple[float, ...] = 0.0, 0.0, 0.0
        for part in parts * 2:
            tried = [(*best[:part], variance, *best[part + 1 :]) for variance in _VARIANCES]
            best = max(tried, key=lambda variances: fitted(variances)[0])
        likelihood, drift = fitted(best)
        return likelihood - sum(_EVIDENCE[part] for part in parts), drift

    choices = (_SWINGS,), (_OFFSET, _SWINGS), (_WALK, _OFFSET, _SWINGS)
    return max(map(likeliest, choices), key=lambda fit: fit[0])[1]
