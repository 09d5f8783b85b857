"""The metric that runs are judged by, and the logged one that shows when they got there."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from gradsift.advisor.comparison.outcomes import WINDOW, Curve, Outcome, curves, mean
from gradsift.advisor.comparison.verdicts import Difference, difference
from gradsift.errors import GradsiftError
from gradsift.records import Floats, Mode, RunData


class Quality:
    """Reads the metric that a comparison goes by from its runs, and when each reached a target."""

    def __init__(
        self,
        arms: Sequence[Sequence[RunData]],
        metric: str | None,
        mode: Mode,
        target: float | None,
        scores: Mapping[int, float] | None,
    ) -> None:
        self._curves = {data.info.id: curves(data) for arm in arms for data in arm}
        every = list(self._curves.values())
        shared = [name for name in every[0] if all(name in logged for logged in every)]
        if metric is not None and scores is None and metric not in shared:
            known = f"They share {', '.join(shared)}." if shared else "Log it with run.log."
            raise GradsiftError(f"Not all of these runs logged {metric!r}. {known}")
        self.metric = metric or _default(shared, every[0])
        self._mode = mode
        self._given = scores is not None
        self._scores = scores or {
            run: mean(list(logged[self.metric].last().values()))
            for run, logged in self._curves.items()
            if self.metric is not None
        }
        over_time = [name for name in shared if all(len(one[name].steps) > 1 for one in every)]
        self.target_metric = next(
            (name for name in (self.metric, "loss") if name in over_time), None
        )
        # Times -1 where more is better, so that less always is.
        self._sign = -1 if mode == "max" and self.target_metric == self.metric else 1
        self.notes = []
        if target is not None and self.target_metric != self.metric:
            self.target_metric, target = None, None
        if self.target_metric is None:
            target = None
            if self.metric is not None:
                self.notes.append(f"For the time to a target, log {self.metric} during training.")
        self.target = target
        if target is None and self.target_metric is not None:
            bests = [self._smoothed(run)[1].min(initial=np.inf) for run in self._curves]
            reached = [float(best) for best in bests if np.isfinite(best)]
            self.target = self._sign * max(reached) if reached else None

    def add_to(self, found: Outcome, runs: Sequence[RunData]) -> Outcome:
        if self.metric is None:
            return found
        times = [self._seconds_to_target(data.info.id) for data in runs]
        reached = [seconds for seconds in times if seconds is not None]
        return dataclasses.replace(
            found,
            quality=mean([self._scores[data.info.id] for data in runs]),
            seconds_to_target=mean(reached) if len(reached) == len(times) else None,
        )

    def between(self, ours: Sequence[RunData], theirs: Sequence[RunData]) -> Difference | None:
        if self.metric is None or not theirs:
            return None
        ids = [[data.info.id for data in arm] for arm in (ours, theirs)]
        if len(ours) == 1 and not self._given:
            one, other = (list(self._curves[run][self.metric].last().values()) for [run] in ids)
            if (count := min(len(one), len(other))) > 1:
                return difference(one[-count:], other[-count:], self._mode, "steps")
        one, other = ([self._scores[run] for run in arm] for arm in ids)
        return difference(one, other, self._mode)

    def baseline_was_ahead(self, baseline: RunData, policy: Outcome) -> bool:
        """Whether the baseline, stopped when the policy ended, was already better."""
        if self.target_metric != self.metric or policy.quality is None:
            return False
        seconds, values = self._smoothed(baseline.info.id)
        so_far = values[seconds <= policy.seconds]
        return bool(len(so_far)) and not so_far[-1] >= self._sign * policy.quality

    def _smoothed(self, run: int) -> tuple[Floats, Floats]:
        """Times and smoothed values, from the first whole window on: one batch can be lucky."""
        assert self.target_metric is not None
        curve = self._curves[run][self.target_metric]
        values = self._sign * curve.smoothed()
        whole = curve.steps >= min(curve.steps[0] + WINDOW - 1, curve.steps[-1])
        whole |= np.diff(curve.steps).min() >= WINDOW
        whole &= ~np.isnan(values)
        return curve.seconds[whole], values[whole]

    def _seconds_to_target(self, run: int) -> float | None:
        if self.target is None:
            return None
        seconds, values = self._smoothed(run)
        there = seconds[values <= self._sign * self.target]
        return float(there[0]) if len(there) else None


def _default(shared: Sequence[str], logged: Mapping[str, Curve]) -> str | None:
    """The loss that is logged most rarely, which is likely the held-out one."""
    losses = [name for name in shared if "loss" in name.lower()]
    return min(losses, key=lambda name: len(logged[name].steps), default=None)
