"""What the Compare page shows when its address does not name every run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gradsift.advisor.comparison.outcomes import applied_policy
from gradsift.dashboard.comparing.catalogue import Finished, Unfinished, is_running
from gradsift.dashboard.run_cache import RunCache
from gradsift.records import RunInfo
from gradsift.store import pick

# How many runs are read in looking for one with rules, or for a likely partner.
_MOST_READ = 6


class Runs(NamedTuple):
    """The runs to compare. Two runs of a trial need no control, as they bring their own."""

    baseline: int
    policy: int
    control: int | None = None


def opening(
    cache: RunCache,
    stored: Sequence[RunInfo],
    trials: Sequence[Finished | Unfinished],
    query: Mapping[str, str],
) -> Runs | Unfinished | None:
    """By default a running trial, or else the latest trial or run with rules. None if too few."""
    if "b" in query:
        run = pick(list(stored), query["b"], None, cache.db)
        tried = (one for trial in trials if isinstance(trial, Finished) for one in trial.policies)
        own = next((one for one in tried if run.id in (s.run for s in one.trial.runs)), None)
        return Runs(own.baseline, run.id) if own else _guessed(cache, stored, run)
    if "a" in query:
        trials = [one for one in trials if isinstance(one, Finished)]
    # A trial that has been deleted, or resumed without that run, gives way to the default.
    wanted = (one for one in trials if any(map(one.involves, _ids(stored, query.get("trial")))))
    trial = next(wanted, None)
    if trial is None:
        trial = next(iter(trials), None)
        later = [info for info in stored if trial is None or info.id > max(trial.runs)]
        with_rules = (info for info in later[::-1][:_MOST_READ] if _has_rules(cache, info))
        if not (trial and is_running(trial)) and (loose := next(with_rules, None)):
            return _guessed(cache, stored, loose)
    if isinstance(trial, Finished):
        return Runs(trial.policies[0].baseline, trial.policies[0].run)
    return trial or (_guessed(cache, stored, stored[-1]) if stored else None)


def _ids(stored: Sequence[RunInfo], text: str | None) -> list[int]:
    return [info.id for info in stored if str(info.id) == text] if text else []


def _has_rules(cache: RunCache, info: RunInfo) -> bool:
    return info.kind == "apply" and applied_policy(cache.read(info.id)) is not None


def _guessed(cache: RunCache, stored: Sequence[RunInfo], run: RunInfo) -> Runs | None:
    """The nearest plain run of the same length, and a shorter plain one after it."""
    others = [info for info in stored if info.id != run.id]
    if not others:
        return None
    alike = sorted(
        (i for i in others if i.model == run.model), key=lambda i: (abs(i.id - run.id), i.id)
    )
    plains = [i for i in alike[:_MOST_READ] if i.kind == "apply" and not _has_rules(cache, i)]
    same = [info for info in plains if info.planned_steps == run.planned_steps]
    shorter = [
        i for i in plains if i.id > run.id and (i.planned_steps or 0) < (run.planned_steps or 0)
    ]
    first = (same or [info for info in alike if info.kind == "profile"] or others[::-1])[0]
    return Runs(first.id, run.id, shorter[0].id if shorter else None)
