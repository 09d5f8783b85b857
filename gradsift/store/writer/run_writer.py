"""Writing a run, so that training never waits for the database."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import re
import time
import weakref

from gradsift.errors import GradsiftError, say
from gradsift.records import Graph, Metric, Model, RunKind, Status, StepRecord
from gradsift.store.location import Database
from gradsift.store.writer.buffer import Gaps, WriteBuffer, span
from gradsift.store.writer.commits import Committer, Header
from gradsift.store.writer.thread import WriterThread

_EXIT_WAIT_S = 10.0
# One with work left is kept alive by its thread.
_writers: weakref.WeakValueDictionary[int, Writer] = weakref.WeakValueDictionary()


class Writer:
    """Creating one raises if the database is not one to use. Nothing after that raises.

    While the database is away, records wait in memory, with one warning. Any thread may call any
    method, and so may a signal handler. In a forked child, they do nothing.
    """

    def __init__(
        self,
        path: Database,
        *,
        kind: RunKind,
        name: str | None,
        model: Model,
        device: str,
        planned_steps: int | None,
        detail: str | None = None,
        policy: str | None = None,
    ) -> None:
        self.path = path
        self.name = run_name(name, model, kind)
        self._pid = os.getpid()
        self._status: Status = "running"
        self._device, self._model = device, model
        self._graph: Graph | None = None
        self._notes: dict[str, None] = {}
        self._gaps = Gaps()
        self._buffer = WriteBuffer(self._gaps)
        columns = {
            "name": self.name,
            "kind": kind,
            "model": model.name,
            "detail": detail,
            "planned_steps": planned_steps,
        }
        self._committer = Committer(path, columns, policy, self._gaps)
        self._thread = WriterThread(path, self._committer, self._buffer, self._gaps, self._header)
        self._thread.begin()
        _writers[id(self)] = self
        if multiprocessing.parent_process() is not None:
            # A process that multiprocessing forked ends without running `atexit`.
            multiprocessing.util.Finalize(None, _last_try, exitpriority=0)

    @property
    def id(self) -> int:
        """0 until the run is stored, which is at once unless the database is away."""
        return self._committer.id

    @property
    def stored(self) -> bool:
        """Whether nothing is waiting."""
        return self._thread.stored

    def put(self, record: StepRecord | Metric | Model | Graph) -> None:
        """Queue a record. A model or a graph replaces the one before it."""
        if isinstance(record, Model):
            self._model = record
        elif isinstance(record, Graph):
            self._graph = record
        else:
            self._buffer.add(record)
        self._finish_if_closed()

    def note(self, text: str) -> None:
        self._notes[text] = None
        self._finish_if_closed()

    def set_device(self, device: str) -> None:
        self._device = device
        self._finish_if_closed()

    def flush(self, timeout_s: float) -> bool:
        """Wait until all that was put so far is committed. False if the time ran out first."""
        return os.getpid() == self._pid and self._thread.flush(timeout_s)

    def close(self, status: Status) -> None:
        """Store what is waiting, and any record put later. The first status given stands.

        It waits three seconds at most, and not at all for a database that is known to be away.
        What is left is tried again until the interpreter exits.
        """
        if self._status == "running":
            self._status = status
        self._finish_if_closed()

    def _header(self) -> Header:
        notes = (*self._notes.copy(), *self._gaps.notes())
        return Header(self._status, self._device, notes, self._model, self._graph)

    def _finish_if_closed(self) -> None:
        if self._status != "running" and os.getpid() == self._pid:
            self._thread.finish()

    def _say_what_is_lost(self) -> None:
        steps, failure = self._buffer.steps(), self._thread.failure
        lost = f"steps {span(steps[0], steps[-1])}" if steps else "the end"
        why = failure.message if failure else f"{self.path} did not answer in time."
        say(" ".join([f"could not store {lost} of the run {self.name}.", why, *self._gaps.notes()]))


def run_name(name: object, model: Model, kind: RunKind) -> str:
    if name is None:
        return f"{model.name}-{kind}"
    if not isinstance(name, str) or not name.strip() or name.isdecimal():
        raise GradsiftError(
            f"{name!r} cannot name a run. Use text that is not all digits, such as 'run-1': "
            "digits pick a run by its id."
        )
    if re.search("[\0\ud800-\udfff]", name):
        raise GradsiftError(f"{name!r} cannot name a run. Leave out what is not valid text.")
    return name


@atexit.register
def _last_try() -> None:
    """Registered on import, so it runs after the exit handlers that close runs."""
    deadline = time.monotonic() + _EXIT_WAIT_S
    while _writers:
        _, writer = _writers.popitem()
        if writer._pid == os.getpid() and not writer.flush(deadline - time.monotonic()):
            writer._say_what_is_lost()
