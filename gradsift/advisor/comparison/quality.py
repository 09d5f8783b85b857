"""The metric that runs are judged by, and the logged one that shows when they got there."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from gradsift.advisor.comparison import metric_names
from gradsift.advisor.comparison.differences import Difference, difference
from gradsift.advisor.comparison.outcomes import WINDOW, Curve, Outcome, curves, has_diverged, mean
from gradsift.errors import GradsiftError
from gradsift.records import Floats, Mode, RunData

# An evaluation this near to a run's end, as a share of its steps, counts as being at the end.
_NEAR_THE_END = 0.01


class Quality:
    """Reads the metric that a comparison goes by from its runs, and when each reached a target."""

    def __init__(
        self,
        arms: Sequence[Sequence[RunData]],
        metric: str | None,
        mode: Mode | None,
        target: float | None,
        scores: Mapping[int, float] | None,
    ) -> None:
        self._curves = {data.info.id: curves(data) for arm in arms for data in arm}
        every = list(self._curves.values())
        shared = [name for name in every[0] if all(name in logged for logged in every)]
        if metric is not None and scores is None and metric not in shared:
            known = f"They share {', '.join(shared)}." if shared else "Log it with run.log."
            raise GradsiftError(f"Not all of these runs logged {metric!r}. {known}")
        self.metric = metric or metric_names.best_held_out(shared) or _loss(shared, every[0])
        #: Whether the user named the metric, or its name marks it as held out.
        self.held_out = bool(metric) or metric_names.is_held_out(self.metric or "")
        usual = metric_names.mode_of(self.metric or "")
        self.mode: Mode = mode or usual or "min"
        finals = scores or {
            run: logged[self.metric].last if self.held_out else logged[self.metric].final()
            for run, logged in self._curves.items()
            if self.metric is not None
        }
        # A network of NaNs still has an accuracy, which must not pass for a result.
        broken = {run for run, logged in self._curves.items() if has_diverged(logged)}
        self._scores = {run: math.nan if run in broken else one for run, one in finals.items()}
        self.notes = []
        if usual not in (None, self.mode):
            self.notes.append(
                f"The mode is {self.mode}, but the name {self.metric} suggests {usual}. If that is "
                f"a mistake, compare again with --mode {usual}."
            )
        elif self.metric is not None and not (mode or usual):
            self.notes.append(
                f"The name {self.metric} does not say whether lower or higher is better. "
                "If higher is, compare again with --mode max."
            )
        if metric and scores is None and metric_names.looks_like_training(metric):
            self.notes.append(
                f"{metric} counts as held out because you named it. If it was measured on "
                "training data, it says little about the model's quality."
            )
        over_time = [name for name in shared if all(len(one[name].steps) > 1 for one in every)]
        self.target_metric = next(
            (name for name in (self.metric, "loss") if name in over_time), None
        )
        # Times -1 where more is better, so that less always is.
        self._sign = -1 if self.mode == "max" and self.target_metric == self.metric else 1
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
        quality = mean([self._scores[data.info.id] for data in runs])
        return dataclasses.replace(
            found,
            metrics=found.metrics | {self.metric: quality},
            quality=quality,
            seconds_to_target=mean(reached) if len(reached) == len(times) else None,
        )

    def between(self, ours: Sequence[RunData], theirs: Sequence[RunData]) -> Difference | None:
        if self.metric is None or not theirs:
            return None
        one, other = ([self._scores[data.info.id] for data in arm] for arm in (ours, theirs))
        return difference(one, other, self.mode)

    def stale_step(self, data: RunData) -> int | None:
        """The step of a run's last evaluation, if it trained on after that."""
        curve = self._curves[data.info.id].get(self.metric or "")
        # A score that is not the logged value was returned after the last step.
        if curve is None or curve.last != self._scores[data.info.id]:
            return None
        step = int(curve.steps[-1])
        return None if is_at_the_end(data, step) else step

    def lacking_held_out(self) -> tuple[int, str] | None:
        """A run that did not log the held-out metric that another one did, and that metric."""
        name = metric_names.best_held_out(n for logged in self._curves.values() for n in logged)
        runs = (run for run, logged in self._curves.items() if name not in logged)
        return None if name is None else (next(runs), name)

    def repeats(self, runs: Sequence[RunData]) -> bool:
        """Whether these runs have the very same score and losses, as if they had one seed."""

        def results(run: int) -> list[float]:
            logged = self._curves[run]
            losses = (logged[name].last for name in sorted(logged) if "loss" in name.lower())
            return [self._scores[run], *losses]

        first, *others = (results(data.info.id) for data in runs)
        return all(other == first for other in others)

    def _smoothed(self, run: int) -> tuple[Floats, Floats]:
        """Times and smoothed values, from the first whole window on: one batch can be lucky."""
        assert self.target_metric is not None
        curve = self._curves[run][self.target_metric]
        values = self._sign * curve.smoothed()
        whole = curve.steps >= min(curve.steps[0] + WINDOW - 1, curve.steps[-1])
        whole |= not curve.per_batch
        whole &= ~np.isnan(values)
        return curve.seconds[whole], values[whole]

    def _seconds_to_target(self, run: int) -> float | None:
        if self.target is None:
            return None
        seconds, values = self._smoothed(run)
        there = seconds[values <= self._sign * self.target]
        return float(there[0]) if len(there) else None


def is_at_the_end(data: RunData, step: int) -> bool:
    """Whether an evaluation at this step speaks for the whole run."""
    # Many loops evaluate at the top of their last iteration, which is one step early.
    return data.steps[-1].step - step <= max(1, _NEAR_THE_END * len(data.steps))


def _loss(shared: Sequence[str], logged: Mapping[str, Curve]) -> str | None:
    """The loss that is logged most rarely, which is likely the least noisy."""
    losses = [name for name in shared if "loss" in name.lower()]
    return min(losses, key=lambda name: len(logged[name].steps), default=None)
