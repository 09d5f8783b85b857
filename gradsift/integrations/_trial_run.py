"""The program that `gradsift trial` starts for each run: `gradsift run`, reporting to the trial.

It reads a request from standard input, and writes reports to standard output. The script gets
neither: it has no input, and all that it prints goes to standard error.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import gradsift
from gradsift.errors import GradsiftError, PolicyError
from gradsift.integrations._printed import Pattern
from gradsift.integrations._script import Script, after_import
from gradsift.policy import Policy
from gradsift.policy.schema import from_text
from gradsift.store import Writer, locate
from gradsift.trials.folder import fingerprints
from gradsift.trials.messages import Report, Request

if TYPE_CHECKING:
    from gradsift.attach.lifecycle.run import Run

_REPORT_EVERY_S = 0.25
_BY_HAND = "The script updates its weights by hand. A policy needs a torch.optim optimizer."
# Far from the seeds that people pick, so that a script's own can be told from ours.
_FIRST_SEED, _MOST_RANKS = 770_000_000, 10_000


class TrialRun:
    """Runs the script of a request, and writes reports on it to the file descriptor `reports`."""

    def __init__(self, request: Request, reports: int) -> None:
        self._request = request
        self._reports = reports
        self._report = Report()
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._seed: int | None = None
        self._started = False
        self._ended: Run | None = None
        self._script = Script(
            Path(request.script),
            request.arguments,
            _policy(request.policy),
            locate(request.db),
            request.name,
            request.profiled_steps,
            request.total_steps,
            0,
            request.models,
            request.pattern and Pattern.checked(*request.pattern),
            on_start=self._on_start,
        )
        searched = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self._own_folders = [Path(request.script).resolve().parent, Path.cwd()]
        self._own_folders += [Path(folder).absolute() for folder in searched if folder]

    def run(self) -> None:
        if self._request.seed is not None:
            self._set_seed(self._request.seed)
        self._report.sources = fingerprints([self._script.file])
        threading.Thread(target=self._keep_reporting, name="gradsift-trial", daemon=True).start()
        try:
            self._script.run()
        except GradsiftError as error:
            self._report.refusal = str(error)
            raise
        finally:
            if os.getpid() == self._pid:
                self._add_sources()
                self._send()

    def _set_seed(self, trial_seed: int) -> None:
        """Ranks get different ones, as they would with no seed at all."""
        seed = self._seed = _FIRST_SEED + trial_seed * _MOST_RANKS + int(os.environ.get("RANK", 0))
        random.seed(seed)
        np.random.seed(seed)
        after_import("torch", lambda: sys.modules["torch"].manual_seed(seed))

    def _on_start(self, run: Run) -> None:
        from gradsift.perforate import limits

        run._closer.finally_call.append(lambda: setattr(self, "_ended", run))
        if self._started:
            return
        self._started = True
        self._add_sources()
        if self._seed not in (None, seed := sys.modules["torch"].initial_seed()):
            self._report.own_seed = seed
        if (later := _policy(self._request.later_policy)) is not None:
            try:
                limits.check(run._target, later, self._request.total_steps)
            except PolicyError as error:
                self._report.refusal = str(error)
        self._send()

    def _add_sources(self) -> None:
        """A file keeps its first fingerprint, which is the nearest to when it was imported."""
        files = [_file_of(module) for module in sys.modules.copy().values()]
        ours = Path(gradsift.__file__).parent
        own = [
            file
            for file in (Path(name) for name in files if name and "-packages" not in name)
            if any(map(file.is_relative_to, self._own_folders)) and not file.is_relative_to(ours)
        ]
        self._report.sources = fingerprints(own) | self._report.sources

    def _keep_reporting(self) -> None:
        while True:
            time.sleep(_REPORT_EVERY_S)
            self._send()

    def _send(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._update()
            with os.fdopen(self._reports, "w", closefd=False) as pipe:
                print(json.dumps(self._report.model_dump()), file=pipe)

    def _update(self) -> None:
        report, follower = self._report, self._script.follower
        if follower is None:
            return
        if (run := follower.run) is None:
            report.refusal = report.refusal or follower.failure
            return
        # A run's id is 0 until it is stored.
        report.runs = [*follower.run_ids[:-1], run.id] if follower.stores else []
        report.steps = run._lasting_log.next_step
        if self._request.policy is None and report.steps >= self._request.profiled_steps:
            report.profiled = report.profiled or (run is self._ended and _flush(run))
            if follower.by_hand:
                report.refusal = _BY_HAND


def _flush(run: Run) -> bool:
    return isinstance(run._writer, Writer) and run._writer.flush(_REPORT_EVERY_S)


def _policy(text: str | None) -> Policy | None:
    return None if text is None else from_text(text, "json", "The policy")


def _file_of(module: Any) -> str | None:
    """Asking a lazy module for an attribute would make it import more."""
    with contextlib.suppress(AttributeError):
        file = object.__getattribute__(module, "__dict__").get("__file__")
        return file if isinstance(file, str) else None
    return None


def _end_with_the_trial(requests: int) -> None:
    """The trial's end of the pipe closes when it has seen enough, or has died."""
    os.read(requests, 1)
    if os.name == "posix" and os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def main() -> None:
    # A launcher that stands in for Python may have put this process in its own group.
    with contextlib.suppress(OSError, AttributeError):
        os.setsid()
    requests, reports = os.dup(0), os.dup(1)
    with Path(os.devnull).open() as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    with os.fdopen(requests, closefd=False) as pipe:
        request = Request.model_validate(json.loads(pipe.readline()))
    threading.Thread(target=_end_with_the_trial, args=[requests], daemon=True).start()
    TrialRun(request, reports).run()


if __name__ == "__main__":
    main()
