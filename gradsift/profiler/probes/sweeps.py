"""Which levels of Highway-BP a probe measures, through depth or through time."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection, Mapping, Sequence

from gradsift.advisor.recommendation.highway import MIN_COSINE
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp
from gradsift.highway.agreement import Agreement, GammaSums
from gradsift.highway.depth import ResidualChain
from gradsift.highway.passes import Passes
from gradsift.highway.replay import RecordedCall, Replay
from gradsift.highway.sweep import Sweep
from gradsift.profiler.budget import Budget
from gradsift.profiler.probes.sampled_passes import SampledPasses
from gradsift.records import Level, PassTimes, Probe

_GAMMAS = (0.0, 0.2, 0.5, 0.8, 1.0)
# Where each γ needs passes of its own.
_FEW_GAMMAS = (0.0, 0.2)
_DEEPEST = 32
# Through time a level costs k iterations, so the later ones are spaced out.
_IN_TIME = (*range(9), 12, 16, 24, _DEEPEST)
# From the least k on, a sweep ends at this cosine, unless its paths are short enough to finish.
_SETTLED, _SETTLED_IN_FULL = 0.999, 0.999999
_LEAST, _SHORT = 3, 6
# What the levels past the least k may bring a sweep to: its time, and the samples that it keeps.
_MOST_SECONDS, _MOST_BYTES = 3.0, 256 << 20
# Besides one for each level: the true gradient, the part above the joins, and three being compared.
_OTHER_SAMPLES = 5
#: The share of the budget that is left which a probe may spend on an answer that it already has.
REFINING_SHARE = 0.2


@dataclasses.dataclass
class ProbeHistory:
    """What a profile's probes share."""

    #: How many values of k a sweep may try. The first sets it, by its own pace, so that the
    #: sweeps' results can be compared.
    levels: int | None = None
    #: The k at which it last ended a sweep.
    ended_at: int | None = None
    #: What the latest probe took, and the latest timing of the recurrent calls within one.
    probe_ms: float = 0.0
    timing_ms: float = 0.0


class Sweeps:
    """Each method gives None if the true gradient is zero or not finite."""

    def __init__(
        self,
        clock: Clock,
        layers: Mapping[str, Collection[int]],
        history: ProbeHistory,
        budget: Budget,
        *,
        full: bool,
    ) -> None:
        self._history = history
        self._budget = budget
        self._started = time.perf_counter()
        self._clock = clock
        self._layers = layers
        self._full = full
        self._gammas = _GAMMAS if full else _FEW_GAMMAS

    def through_depth(self, passes: Passes) -> Probe | None:
        passes = passes if self._full else SampledPasses(passes, self._clock)
        true, whole = self._clock.stopwatch(passes.gradients)
        agreement = Agreement(true, self._clock, exact=self._full, whole=passes.parameters)
        del true
        # Only now: that pass has told the in-place adds from the products.
        chain = ResidualChain(passes, passes.seen.joins)
        if not chain.joins or not agreement.usable:
            return None
        sweep = Sweep(agreement, chain.in_branches, self._layers)
        if (depths := chain.depths()) is not None:
            parts = GammaSums(agreement, depths, chain.above_joins())
            kept = sum(sample.nbytes for sample in agreement.true)
            for k, gradients in enumerate(chain.levels(0.0)):
                parts.add(gradients)
                best = max([sweep.add(Level(k, gamma), parts.sums(gamma)) for gamma in _GAMMAS])
                ends = self._ends(k, chain.length, best) or self._has_answer(best)
                if ends or self._is_spent(k, k + 1, kept=kept):
                    break
        else:
            last = _DEEPEST
            for gamma in self._gammas:
                for k, gradients in enumerate(chain.levels(gamma)):
                    cosine = sweep.add(Level(k, gamma), agreement.sums(gradients)())
                    ends = k == last or self._ends(k, chain.length, cosine)
                    ends = ends or self._has_answer(cosine)
                    if ends or self._is_spent(k, k + 1, repeats=len(self._gammas)):
                        last = k
                        break
        probe = sweep.probe("depth", chain.length)
        return dataclasses.replace(probe, passes=self._pass_times(chain, 1e3 * whole()))

    def through_time(
        self, passes: Passes, calls: Sequence[RecordedCall], recurrent: Collection[int]
    ) -> Probe | None:
        replay = Replay(passes, calls)
        agreement = Agreement(replay.gradients(Level()), self._clock, exact=self._full)
        if not agreement.usable:
            return None
        sweep = Sweep(agreement, recurrent, self._layers)
        length = max(one.call.length for one in calls)
        for tried, k in enumerate(sorted({min(k, length) for k in _IN_TIME}), 1):
            levels = [Level(k, gamma) for gamma in self._gammas]
            sums = [agreement.sums(replay.gradients(one)) for one in levels]
            cosines = [sweep.add(one, read()) for one, read in zip(levels, sums, strict=True)]
            if self._ends(k, length, max(cosines)) or self._is_spent(k, tried):
                break
        return sweep.probe("time", length)

    def _ends(self, k: int, length: int, cosine: float) -> bool:
        settled = cosine >= (_SETTLED_IN_FULL if self._full else _SETTLED)
        return k >= min(length, _DEEPEST) or (settled and k >= _LEAST and length > _SHORT)

    def _has_answer(self, cosine: float) -> bool:
        """Each level through depth costs a backward pass, so more is sought only in spare time."""
        return cosine >= MIN_COSINE and not self._budget.affords(
            1e3 * (time.perf_counter() - self._started), share=REFINING_SHARE
        )

    def _is_spent(self, k: int, tried: int, *, repeats: int = 1, kept: int = 0) -> bool:
        """The sweep will be made `repeats` times, and each of its levels keeps `kept` bytes."""
        limit = self._history
        if self._full or k < _LEAST:
            return False
        if limit.levels is None:
            each_s = repeats * (time.perf_counter() - self._started) / tried
            in_time = int(_MOST_SECONDS / each_s) if each_s else _DEEPEST + 1
            limit.levels = min(in_time, _MOST_BYTES // max(kept, 1) - _OTHER_SAMPLES)
        if tried >= limit.levels:
            limit.ended_at = k
        return tried >= limit.levels

    def _pass_times(self, chain: ResidualChain, whole_ms: float) -> PassTimes:
        _, carrying = self._clock.stopwatch(chain.carry)
        stamps: list[Stamp] = []
        chain.carry_trunk(lambda: stamps.append(self._clock.stamp_when_done()))
        stamps[-1].wait()
        return PassTimes(whole_ms, 1e3 * carrying(), 1e3 * stamps[-1].since(stamps[0]))
