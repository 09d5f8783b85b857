"""The stored trials, as far as their runs are still stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradsift.advisor.comparison.differences import Difference, difference, rank
from gradsift.records import RunInfo, Trial, UnfinishedTrial
from gradsift.store import Database
from gradsift.store.trials import TrialState, list_trials
from gradsift.trials.procedure import is_one_of_several


class TriedPolicy(NamedTuple):
    """One policy of a finished trial."""

    trial: Trial
    #: The runs of its first seed, which stand for all of them in an address.
    baseline: int
    run: int
    control: int
    against_control: Difference


class Finished(NamedTuple):
    """A trial that has its result."""

    #: The best first.
    policies: list[TriedPolicy]

    @property
    def runs(self) -> list[int]:
        arms = ((t.baselines, t.runs, t.controls) for t, *_ in self.policies)
        return [score.run for three in arms for arm in three for score in arm]

    def involves(self, run: int) -> bool:
        return any(one.trial.involves(run) for one in self.policies)


class Unfinished(NamedTuple):
    """A trial that is running, or that ended without a result."""

    trial: UnfinishedTrial
    state: TrialState

    @property
    def runs(self) -> list[int]:
        return self.trial.run_ids()

    @property
    def lasting_run(self) -> int:
        """The run that stands for it in an address. Resuming keeps a finished one."""
        finished = [one.run for one in self.trial.runs if one.finished and one.run]
        return (finished or self.runs)[-1]

    def involves(self, run: int) -> bool:
        return run in self.runs


def stored_trials(db: Database, stored: Sequence[RunInfo]) -> list[Finished | Unfinished]:
    """Those that are running first, and then the latest first."""
    if not stored:
        return []
    infos, trials = {info.id: info for info in stored}, list_trials(db)
    unfinished = [Unfinished(*one) for one in trials.unfinished]
    found: list[Finished | Unfinished] = [one for one in unfinished if infos.keys() & one.runs]
    found += _grouped(trials.finished, infos)
    return sorted(found, key=lambda one: (not is_running(one), -max(one.runs)))


def is_running(trial: Finished | Unfinished) -> bool:
    return isinstance(trial, Unfinished) and trial.state == "running"


def _grouped(trials: Sequence[Trial], infos: Mapping[int, RunInfo]) -> list[Finished]:
    """A trial of several policies stores a record for each, and they share their baselines."""
    groups: dict[int, dict[int, TriedPolicy]] = {}
    for trial in trials:
        seeds = zip(trial.baselines, trial.runs, trial.controls, strict=True)
        if whole := [seed for seed in seeds if all(score.run in infos for score in seed)]:
            _, ours, theirs = ([score.value for score in arm] for arm in zip(*whole, strict=True))
            baseline, run, control = (score.run for score in whole[0])
            tried = TriedPolicy(trial, baseline, run, control, difference(ours, theirs, trial.mode))
            # A command that is given again, with another policy, keeps its baselines too.
            shared = trial.baselines if is_one_of_several(infos[run].name) else trial.runs
            groups.setdefault(shared[0].run, {})[run] = tried
    return [
        Finished(sorted(group.values(), key=lambda one: rank(one.against_control, one.trial.mode)))
        for group in groups.values()
    ]
