"""Stores how far a trial has got, so that the dashboard can show it before it has a result."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from dataclasses import replace
from typing import Any, Self

from gradsift.errors import GradsiftError, StoreError
from gradsift.records import TrialRun, UnfinishedTrial
from gradsift.store import Database
from gradsift.store.trials import save_unfinished
from gradsift.trials.process import LAST_LINES

_LONGEST_REASON = 600


class TrialStatus:
    """Wraps a whole trial. Its record is removed at the end, unless the trial gave no result.

    It writes only as a run starts and ends, so it takes no time from the steps that are timed.
    """

    def __init__(self, path: Database, key: str, script: str | None) -> None:
        self._path = path
        self._trial = UnfinishedTrial(key, script, socket.gethostname(), os.getpid(), time.time())

    def plan(self, runs: int) -> None:
        self._trial = replace(self._trial, planned_runs=runs)

    def start(self, role: str, seed: int, steps: int) -> None:
        self._save(runs=(*self._trial.runs, TrialRun(role, seed, steps)))

    def stored_as(self, run: int) -> None:
        """Give the id of the run that was started last, or 0 if it has none yet."""
        *earlier, last = self._trial.runs
        if run and run != last.run:
            self._save(runs=(*earlier, replace(last, run=run)))

    def finish(self, run: int, metric: str | None = None, score: float | None = None) -> None:
        *earlier, last = self._trial.runs
        done = replace(last, run=run, score=score, finished=True)
        self._save(runs=(*earlier, done), metric=metric)

    def stop(self, why: str) -> None:
        self._save(stopped=why[:_LONGEST_REASON])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.stop("It was interrupted.")
        elif isinstance(error, GradsiftError):
            # What the script printed may be private, so it stays in its log.
            self.stop(str(error).partition(f" {LAST_LINES}")[0])
        elif error is not None:
            self.stop(f"It ended with {type(error).__name__}: {error}")
        elif self._trial.stopped is None:
            self._write(None)

    def _save(self, **changes: Any) -> None:
        self._trial = replace(self._trial, updated=time.time(), **changes)
        self._write(self._trial)

    def _write(self, trial: UnfinishedTrial | None) -> None:
        # A trial that is refused before it trains leaves nothing behind, and none ends over this.
        if self._trial.run_ids():
            with contextlib.suppress(StoreError):
                save_unfinished(self._path, self._trial.key, trial)
