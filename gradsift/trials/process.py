"""The process of one run of a script. `integrations/_trial_run.py` is its other end."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from gradsift.errors import GradsiftError
from gradsift.trials.messages import Report, Request

LAST_LINES = "The script's last lines"
_POLL_S, _ENDING_S = 0.05, 3.0
_SHOWN_LINES, _SHOWN_BYTES = 20, 8000
_NOT_TEXT = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class RunProcess:
    """Runs a request, with its output going to `log`, and `variables` in its environment.

    The process ends itself, and all that it has started, when its standard input closes. So it
    does not outlive a trial that was killed.
    """

    def __init__(self, request: Request, log: Path, variables: Mapping[str, str] = {}) -> None:
        self.report = Report()
        self._log = log
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("wb") as output:
                self._process = subprocess.Popen(
                    [sys.executable, "-u", "-m", "gradsift.integrations._trial_run"],
                    env={**os.environ, **variables},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=output,
                    start_new_session=True,  # Ctrl-C is for the trial to handle.
                )
        except OSError as error:
            raise GradsiftError(
                f"Cannot start a run: {error}. Run the trial from a folder that you can write to."
            ) from None
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # If it has died, `wait` says so.
            self._process.stdin.write(json.dumps(request.model_dump()).encode() + b"\n")
            self._process.stdin.flush()

    def wait(self) -> int | None:
        """Wait a moment. Returns the exit code, or None if it is still running."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_POLL_S)
        return None

    def crash(self, what: str) -> GradsiftError:
        code = self._process.returncode
        how = f"failed with exit code {code}"
        if code < 0:
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return GradsiftError(f"{what} {how}. {last_lines(self._log)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """After this the process is gone, and `report` is its last."""
        assert self._process.stdin is not None
        try:
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_ENDING_S)
        finally:
            # It may be stuck, or have left a process of its own behind.
            if os.name == "posix":
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
        self._reader.join(_ENDING_S)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                # Python's start-up may print, and a killed process may leave half a line.
                with contextlib.suppress(ValueError):
                    self.report = Report.model_validate(json.loads(line))


def last_lines(log: Path) -> str:
    """The end of what the script printed, as the last part of a message."""
    text = ""
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _SHOWN_BYTES))
        text = file.read().decode(errors="replace")
    # Of a progress bar, only the last state is shown.
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    shown = [f"    {line}" for one in lines if (line := _NOT_TEXT.sub("", one).rstrip())]
    if not shown:
        return "The script printed nothing."
    return "\n".join([f"{LAST_LINES}, from {log}:", *shown[-_SHOWN_LINES:]])
