"""The interface through which a run is stored."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import re
import time
import weakref

from gradsift.errors import GradsiftError, say
from gradsift.records import Events, Graph, Metric, Model, RunKind, Status, StepRecord, Thinning
from gradsift.store.location import Database
from gradsift.store.writer.buffer import LostRecords, WriteBuffer, step_range
from gradsift.store.writer.commits import Committer, RunHeader
from gradsift.store.writer.thread import WriterThread

_EXIT_WAIT_S = 10.0
# A writer with work left is kept alive by its thread.
_writers: weakref.WeakValueDictionary[int, Writer] = weakref.WeakValueDictionary()


class Writer:
    """Stores one run from a background thread, so that training never waits for the database.

    Creating one raises if the database cannot be used. Nothing after that raises. While the
    database is unavailable, records wait in memory, with one warning. Any thread may call any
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
        self._events: Events | None = None
        self._thinning: Thinning | None = None
        self._notes: dict[str, None] = {}
        self._lost = LostRecords()
        self._buffer = WriteBuffer(self._lost)
        columns = {
            "name": self.name,
            "kind": kind,
            "model": model.name,
            "detail": detail,
            "planned_steps": planned_steps,
        }
        self._committer = Committer(path, columns, policy, self._lost)
        self._thread = WriterThread(path, self._committer, self._buffer, self._lost, self._header)
        self._thread.begin()
        _writers[id(self)] = self
        if multiprocessing.parent_process() is not None:
            # A process that multiprocessing forked ends without running `atexit`.
            multiprocessing.util.Finalize(None, _flush_at_exit, exitpriority=0)

    @property
    def id(self) -> int:
        """0 until the run is stored, which is at once unless the database is unavailable."""
        return self._committer.id

    @property
    def stored(self) -> bool:
        """Whether nothing is waiting."""
        return self._thread.stored

    def put(self, record: StepRecord | Metric | Model | Graph | Events | Thinning) -> None:
        """Queue a record. Any but a step or a metric replaces the one of its type before it."""
        if isinstance(record, Model):
            self._model = record
        elif isinstance(record, Graph):
            self._graph = record
        elif isinstance(record, Events):
            self._events = record
        elif isinstance(record, Thinning):
            self._thinning = record
        else:
            self._buffer.add(record)
        self._finish_if_closed()

    def put_later(self, record: Metric) -> None:
        """Queue a value, and do not wait for the database even if the run is closed."""
        self._buffer.add(record)
        if os.getpid() == self._pid:
            self._thread.restart()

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

        It waits three seconds at most, and not at all for a database that is known to be down.
        What is left is tried again until the interpreter exits.
        """
        if self._status == "running":
            self._status = status
        self._finish_if_closed()

    def _header(self) -> RunHeader:
        notes = (*self._notes.copy(), *self._lost.notes())
        return RunHeader(
            self._status,
            self._device,
            notes,
            self._model,
            self._graph,
            self._events,
            self._thinning,
        )

    def _finish_if_closed(self) -> None:
        if self._status != "running" and os.getpid() == self._pid:
            self._thread.finish()

    def _report_unstored(self) -> None:
        steps, failure = self._buffer.steps(), self._thread.failure
        what = f"steps {step_range(steps[0], steps[-1])}" if steps else "the end"
        why = failure.message if failure else f"{self.path} did not answer in time."
        say(" ".join([f"could not store {what} of the run {self.name}.", why, *self._lost.notes()]))


def run_name(name: object, model: Model, kind: RunKind) -> str:
    if name is None:
        return f"{model.name}-{kind}"
    if not isinstance(name, str) or not name.strip() or name.isdecimal():
        raise GradsiftError(
            f"{name!r} cannot name a run. Use text that is not all digits, such as 'run-1': "
            "a number would be taken for a run's id."
        )
    if re.search("[\0\ud800-\udfff]", name):
        raise GradsiftError(f"{name!r} cannot name a run. Remove its NUL or surrogate characters.")
    return name


@atexit.register
def _flush_at_exit() -> None:
    """Registered on import, so it runs after the exit handlers that close runs."""
    deadline = time.monotonic() + _EXIT_WAIT_S
    while _writers:
        _, writer = _writers.popitem()
        if writer._pid == os.getpid() and not writer.flush(deadline - time.monotonic()):
            writer._report_unstored()
