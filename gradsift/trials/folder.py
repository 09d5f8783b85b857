"""The folder in which a script's trial keeps its policy, its output and its list of runs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import BaseModel

from gradsift.errors import GradsiftError, say
from gradsift.files import write_text
from gradsift.records import RunData
from gradsift.store import Database, read_run, run_versions

_TRIALS = Path("gradsift-trials")
# A larger file, such as a data set, is known by its size and date.
_LARGEST_READ = 10_000_000


class _Entry(BaseModel):
    """A finished run. Its id alone is not enough, as the database may have been replaced."""

    run: int
    started: str
    #: The last value of each metric.
    finals: dict[str, float]
    #: The fingerprints of the files that it depended on.
    inputs: dict[str, str]


class _Index(BaseModel):
    """The contents of a folder's `runs.json`."""

    runs: dict[str, _Entry] = {}
    #: The files in the script's arguments that it has been seen to write.
    outputs: list[str] = []


class TrialFolder:
    """The folder for one script and `settings`. A change in either gives another folder."""

    def __init__(self, script: Path, db: Database, settings: object) -> None:
        self.key = digest([str(script.absolute()), fingerprints([script]), str(db), settings])
        self.path = _TRIALS / f"{script.stem}-{self.key}"
        self._db = db
        self._file = self.path / "runs.json"
        self._index = _Index()
        # The inputs of the runs that this trial has used so far.
        self._in_use: dict[str, str] = {}
        self._said: set[str] = set()
        with contextlib.suppress(OSError, ValueError):  # Without it, the runs are trained again.
            self._index = _Index.model_validate(json.loads(self._file.read_bytes()))

    def finished(self, key: object) -> tuple[RunData, dict[str, float]] | None:
        """The run that was kept under this key and its final values, if they are still valid."""
        entry = self._index.runs.get(digest(key))
        stored = {(info.id, info.started) for info in run_versions(self._db)}
        if entry is None or (entry.run, entry.started) not in stored:
            return None
        if (file := self._changed(entry.inputs)) is not None:
            if file not in self._said:
                self._said.add(file)
                say(f"{file} has changed, so the runs from before that are trained again.")
            return None
        self._in_use |= entry.inputs
        return read_run(self._db, entry.run), entry.finals

    def keep(
        self,
        key: object,
        data: RunData,
        finals: dict[str, float],
        sources: Mapping[str, str],
        named: Mapping[str, tuple[int, str]],
    ) -> None:
        """`named` is what `named_files` gave before the run."""
        written = [file for file, (time, _) in named.items() if _modified(Path(file)) != time]
        self._index.outputs = sorted({*self._index.outputs, *written} - {*sources})
        # A module that is gone was a temporary one.
        inputs = {file: mark for file, mark in sources.items() if Path(file).exists()}
        inputs |= {file: mark for file, (_, mark) in named.items()}
        entry = _Entry(run=data.info.id, started=data.info.started, finals=finals, inputs=inputs)
        self._index.runs[digest(key)] = entry
        write_text(self._file, json.dumps(self._index.model_dump(), indent=2), replace=True)
        self._in_use = inputs | self._in_use
        if (file := self._changed(self._in_use)) is not None:
            raise GradsiftError(
                f"{file} changed during the trial, so its runs cannot be compared. "
                "Give the same command again, and leave that file alone until it ends."
            )

    def _changed(self, inputs: Mapping[str, str]) -> str | None:
        files = [file for file in inputs if file not in self._index.outputs]
        now = fingerprints(map(Path, files))
        return next((file for file in files if now.get(file) != inputs[file]), None)


def named_files(arguments: Iterable[str]) -> dict[str, tuple[int, str]]:
    """The date and fingerprint of each file that is named, as in `a.yaml` or `--config=a.yaml`."""
    words = {word for one in arguments for word in (one, one.partition("=")[2]) if word}
    found = fingerprints(map(Path, words))
    return {file: (_modified(Path(file)), mark) for file, mark in found.items()}


def fingerprints(files: Iterable[Path]) -> dict[str, str]:
    """By absolute path. Whatever is not a readable file is left out."""
    found = {}
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            status = file.stat()
            if stat.S_ISREG(status.st_mode):
                mark = f"{status.st_size} {status.st_mtime_ns}"
                if status.st_size <= _LARGEST_READ:
                    mark = hashlib.sha256(file.read_bytes()).hexdigest()
                found[str(file.absolute())] = mark
    return found


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:10]


def _modified(file: Path) -> int:
    with contextlib.suppress(OSError):
        return file.stat().st_mtime_ns
    return -1
