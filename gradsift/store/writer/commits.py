"""One run's transactions. A failed one can be tried again, and none reaches another run."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from gradsift.records import Events, Graph, Model, Status, Thinning
from gradsift.store import documents, schema
from gradsift.store.backends import sqlite
from gradsift.store.database import open_for_writing
from gradsift.store.location import Database
from gradsift.store.rows import Rows
from gradsift.store.writer.buffer import LostRecords
from gradsift.store.writer.thinning import thin

# Short, so that the writer's thread is soon free to handle a fork or a close.
_LOCK_WAIT_S = 0.2
_runs = schema.runs
# Made once: building these would take a third of a commit's time.
_IDENTIFIED = [_runs.c[name] == sa.bindparam(name) for name in ("started", "host", "pid")]
# The row's lock waits out an earlier try that the server is still committing.
_FIND = sa.select(_runs.c.id, _runs.c.commits).where(*_IDENTIFIED).with_for_update()
_FIND_BY_ID = _FIND.where(_runs.c.id == sa.bindparam("id"))
_RECORD = (
    sa.update(_runs)
    .where(_runs.c.id == sa.bindparam("run"))
    .values(steps=_runs.c.steps + sa.bindparam("added"))
)


class RunHeader(NamedTuple):
    """The parts of a stored run that may change while it is written, besides its steps."""

    status: Status
    device: str
    notes: tuple[str, ...]
    model: Model
    graph: Graph | None
    events: Events | None = None
    thinning: Thinning | None = None


class Committer:
    """Writes one run's rows to the database, a transaction at a time.

    Only one thread may use it at a time.
    """

    def __init__(
        self, path: Database, columns: dict[str, Any], policy: str | None, lost: LostRecords
    ) -> None:
        self._path, self._columns, self._policy, self._lost = path, columns, policy, lost
        # With the id, these tell the run from one that has its id in another file.
        self._identity = {"started": time.time(), "host": socket.gethostname(), "pid": os.getpid()}
        self._engine: sa.Engine | None = None
        self._file: sqlite.OpenFile | None = None
        self._commits = 0
        # The first and the last step that were committed.
        self._committed_steps: tuple[int, int] | None = None
        self._unconfirmed = False
        #: 0 until the first commit.
        self.id = 0
        #: As last committed.
        self.header: RunHeader | None = None
        #: Whether earlier commits were ever found to be missing from the database.
        self.lost_commits = False

    def commit(self, header: RunHeader, rows: Rows, writer_ms: float) -> None:
        """Store all or nothing. After the driver's error, call it with the same arguments."""
        with self._connected().begin() as connection:
            run, commits = self._find(connection) or (self._insert(connection, header), 0)
            behind = commits < self._commits
            # The last try may have been committed, and only its answer lost.
            if commits <= self._commits:
                if behind:
                    self._note_lost_steps(connection, run)
                self._write(connection, run, rows)
                self._write_header(connection, run, header, None if behind else self.header)
                self._record_commit(connection, run, len(rows[schema.steps]), writer_ms)
            self._unconfirmed = True
        self._unconfirmed = False
        self._commits += 1
        self.id, self.header = run, header
        if steps := [row["step"] for row in rows[schema.steps]]:
            self._committed_steps = (
                self._committed_steps[0] if self._committed_steps else steps[0],
                steps[-1],
            )

    def disconnect(self, *, checkpoint: bool = False) -> None:
        engine, file, self._engine, self._file = self._engine, self._file, None, None
        if engine is None:
            return
        with contextlib.suppress(Exception):  # The log still holds whatever was committed.
            if file is not None:
                file.empty_log_if_moved()
                if checkpoint and file.is_usable():
                    sqlite.checkpoint(engine)
        with contextlib.suppress(Exception):
            engine.dispose()

    def _connected(self) -> sa.Engine:
        if self._file is not None and not self._file.is_usable():
            self.disconnect()
        if self._engine is None:
            self._engine = open_for_writing(self._path, _LOCK_WAIT_S, create=not self.id)
        if self._file is None and isinstance(self._path, Path):
            self._file = sqlite.OpenFile(self._path, self._engine)
        return self._engine

    def _find(self, connection: sa.Connection) -> tuple[int, int] | None:
        """The run's id, and how many of its commits the database has."""
        if not self.id and not self._unconfirmed:
            return None
        row = connection.execute(_FIND_BY_ID, {**self._identity, "id": self.id}).first()
        # An insert whose answer was lost has left the run under an id that we never learnt.
        if row is None and self._unconfirmed:
            row = connection.execute(_FIND, self._identity).first()
        return (row.id, row.commits) if row else None

    def _insert(self, connection: sa.Connection, header: RunHeader) -> int:
        blank = {"steps": 0, "commits": 0, "notes": [], "writer_ms": 0.0, "heartbeat": 0.0}
        state = {"status": header.status, "device": header.device}
        row = self._columns | self._identity | blank | state
        # Not RETURNING, which SQLite has only from 3.35 on.
        run: int = connection.execute(sa.insert(_runs), row).inserted_primary_key[0]  # type: ignore[index]
        if self._policy is not None:
            _replace_document(connection, run, "policy", self._policy)
        return run

    def _note_lost_steps(self, connection: sa.Connection, run: int) -> None:
        self.lost_commits = True
        if self._committed_steps is None:
            return
        steps = schema.steps
        kept = connection.scalar(sa.select(sa.func.max(steps.c.step)).where(steps.c.run_id == run))
        first, last = (
            self._committed_steps[0] if kept is None else kept + 1,
            self._committed_steps[1],
        )
        if first <= last:
            self._lost.add_steps(first, last, "the run was deleted, or its database replaced")

    def _write(self, connection: sa.Connection, run: int, rows: Rows) -> None:
        for table, values in rows.items():
            if values:
                connection.execute(sa.insert(table), [{"run_id": run, **row} for row in values])

    def _write_header(
        self, connection: sa.Connection, run: int, header: RunHeader, before: RunHeader | None
    ) -> None:
        if header == before:
            return
        for name in ("model", "graph", "events", "thinning"):
            document = getattr(header, name)
            if document is not None and document is not getattr(before, name, None):
                _replace_document(connection, run, name, documents.dump(document))
                if isinstance(document, Thinning):
                    thin(connection, run, document)
        state = {"status": header.status, "device": header.device, "notes": list(header.notes)}
        connection.execute(sa.update(_runs).where(_runs.c.id == run), state)

    def _record_commit(
        self, connection: sa.Connection, run: int, steps: int, writer_ms: float
    ) -> None:
        values = {"commits": self._commits + 1, "heartbeat": time.time(), "writer_ms": writer_ms}
        connection.execute(_RECORD, {"run": run, "added": steps, **values})


def _replace_document(connection: sa.Connection, run: int, name: str, body: str) -> None:
    table = schema.documents
    connection.execute(sa.delete(table).where(table.c.run_id == run, table.c.name == name))
    connection.execute(sa.insert(table), {"run_id": run, "name": name, "body": body})
