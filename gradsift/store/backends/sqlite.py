"""Connections to an SQLite file.

Only SQLite may open the file: closing any other descriptor drops this process's locks on it.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from gradsift.errors import StoreError
from gradsift.store.backends import forks, mounts
from gradsift.store.location import USE_ANOTHER, foreign_database_error

# In the file's header, where it can be read even while the tables cannot.
_APPLICATION_ID = int.from_bytes(b"grsf")
# A reader of an earlier snapshot holds a checkpoint back.
_READERS_WAIT_S = 2.0
# Each reading has an engine of its own, and compiling its statements would take longer than
# running them. Engines can share what is compiled only if they share a dialect.
_TEMPLATE = sa.create_engine("sqlite://", poolclass=sa.NullPool)
_TEMPLATE.connect().close()  # A dialect learns SQLite's version from its first connection.
_compiled: dict[Any, Any] = {}


def damaged_error(path: Path) -> StoreError:
    return StoreError(f"{path} is damaged or cut short. Restore it from a copy. {USE_ANOTHER}")


def _connect(path: Path, options: str, wait_s: float) -> sqlite3.Connection:
    # The driver's own transaction handling is off: it leaves out reads and schema changes.
    return sqlite3.connect(
        f"{path.resolve().as_uri()}?{options}",
        uri=True,
        timeout=wait_s,
        isolation_level=None,
        check_same_thread=False,
        factory=forks.Connection,
    )


def _engine(path: Path, options: str, wait_s: float, *, pragma: str, begin: str) -> sa.Engine:
    def connect() -> Any:
        connection = _connect(path, options, wait_s)
        connection.execute(f"PRAGMA {pragma}").fetchall()
        return connection

    engine = sa.Engine(
        sa.StaticPool(connect, dialect=_TEMPLATE.dialect),
        _TEMPLATE.dialect,
        _TEMPLATE.url,
        execution_options={"compiled_cache": _compiled},
    )
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(begin))
    return engine


def _pragma(engine: sa.Engine, pragma: str) -> Sequence[Any]:
    """On the raw connection, for what cannot be done inside a transaction."""
    with contextlib.closing(engine.raw_connection()) as connection:
        return connection.cursor().execute(f"PRAGMA {pragma}").fetchall()


def _side_file(path: Path, ending: str) -> Path:
    return Path(f"{path.resolve()}-{ending}")


def _stat(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def is_writable(path: Path) -> bool:
    """The folder counts too, as the journal goes there."""
    return os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)


@contextlib.contextmanager
def snapshot(path: Path, wait_s: float) -> Iterator[sa.Connection]:
    """A reading transaction. It changes no file of another program's, and leaves none behind."""
    if path.is_dir():
        raise StoreError(
            f"{path} is a folder. Name a database file, such as {path / 'gradsift.db'}."
        )
    before = path.stat()
    # SQLite takes a file of one byte for an empty database.
    if not path.is_file() or before.st_size == 1:
        raise StoreError(f"{path} is not a gradsift database. {USE_ANOTHER}")
    if _side_file(path, "journal").exists():
        _undo_unfinished_write(path, wait_s)
    options, pragma, locks = _read_options(path)
    engine = _engine(path, options, wait_s, pragma=pragma, begin="BEGIN")
    try:
        with engine.begin() as connection:
            _check_header(connection, path)
            yield connection
    finally:
        engine.dispose()
        if not locks and path.stat().st_mtime_ns != before.st_mtime_ns:
            raise StoreError(f"{path} changed while it was being read. Try again.")


def _read_options(path: Path) -> tuple[str, str, bool]:
    """The connection's options, its pragma, and whether it takes locks."""
    if _side_file(path, "wal").exists():
        if _side_file(path, "shm").exists() or os.access(path.resolve().parent, os.W_OK):
            return "mode=ro", "query_only = ON", True
        # The log's index cannot be made on disk. In this mode it is kept in memory.
        return "mode=ro&vfs=unix-none", "locking_mode = EXCLUSIVE", False
    if _side_file(path, "journal").exists():
        return "mode=ro", "query_only = ON", True
    if is_writable(path):
        # Reading makes WAL's side files, and only a connection that may write removes them.
        return "mode=rw", "query_only = ON", True
    # Side files cannot be made, or would be read-only like the file and keep its writers out.
    return "mode=ro&immutable=1", "query_only = ON", False


def _undo_unfinished_write(path: Path, wait_s: float) -> None:
    """A killed writer leaves a rollback journal, which a read-only connection cannot play back."""

    def ask(options: str) -> int:
        with contextlib.closing(_connect(path, options, wait_s)) as connection:
            # This lets the header be read though it counts pages that were never written.
            connection.execute("PRAGMA writable_schema = ON")
            return connection.execute("PRAGMA application_id").fetchall()[0][0]

    try:
        ask("mode=ro")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorname != "SQLITE_READONLY_ROLLBACK":
            raise
        if ask("mode=ro&immutable=1") != _APPLICATION_ID:
            raise foreign_database_error(path) from None
        if not is_writable(path):
            raise StoreError(
                f"{path} holds an unfinished write, which cannot be undone while it is read-only. "
                f"Copy it and {_side_file(path, 'journal').name} to a folder of your own."
            ) from None
        ask("mode=rw")


def _check_header(connection: sa.Connection, path: Path) -> None:
    def ask(name: str) -> int:
        return connection.exec_driver_sql(f"PRAGMA {name}").scalar_one()

    if ask("application_id") not in (0, _APPLICATION_ID):
        raise foreign_database_error(path)
    # SQLite notices missing pages, but reads the missing part of its last page as zeros.
    needed = ask("page_count") * ask("page_size")
    log = _stat(_side_file(path, "wal"))
    if path.stat().st_size + (log.st_size if log else 0) < needed:
        raise damaged_error(path)


def mark_as_ours(connection: sa.Connection) -> None:
    connection.exec_driver_sql(f"PRAGMA application_id = {_APPLICATION_ID}")


def writing_engine(
    path: Path, wait_s: float, *, create: bool, foreign_keys: bool = True
) -> sa.Engine:
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not is_writable(path):
        raise StoreError(f"{path} or its folder is read-only. Make it writable. {USE_ANOTHER}")
    # A writer that took its lock only at the first write could fail at once instead of waiting.
    return _engine(
        path,
        "mode=rwc" if create else "mode=rw",
        wait_s,
        pragma=f"foreign_keys = {foreign_keys:d}",
        begin="BEGIN IMMEDIATE",
    )


def set_journal(engine: sa.Engine, path: Path, wait_s: float) -> None:
    mode, synchronous = ("DELETE", "FULL") if mounts.is_shared(path) else ("WAL", "NORMAL")
    deadline = time.monotonic() + wait_s
    while True:
        try:
            _pragma(engine, f"journal_mode = {mode}")
            _pragma(engine, f"synchronous = {synchronous}")
            return
        except sqlite3.OperationalError as error:
            # A change of mode may report a lock without waiting for it.
            if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def checkpoint(engine: sa.Engine) -> None:
    """Move the log into the main file, so that a copy of that file alone is complete."""
    deadline = time.monotonic() + _READERS_WAIT_S
    while True:
        ((busy, logged, moved),) = _pragma(engine, "wal_checkpoint(FULL)")
        if not busy or 0 <= logged == moved or time.monotonic() > deadline:
            return
        time.sleep(0.02)


class OpenFile:
    """Tells whether the file that an engine has open is still in its place and writable.

    SQLite itself would go on writing to a file that was moved or made read-only.
    """

    def __init__(self, path: Path, engine: sa.Engine) -> None:
        self._path, self._engine = path, engine
        _pragma(engine, "schema_version")  # The first read opens the log.
        self._file, self._log = _stat(path), _stat(_side_file(path, "wal"))

    def is_usable(self) -> bool:
        return _same(_stat(self._path), self._file) and is_writable(self._path)

    def empty_log_if_moved(self) -> None:
        """Left as it is, the log would be lost to its file, and played into one in its place."""
        log = _stat(_side_file(self._path, "wal"))
        if not _same(_stat(self._path), self._file) and (log is None or _same(log, self._log)):
            _pragma(self._engine, "wal_checkpoint(TRUNCATE)")


def _same(one: os.stat_result | None, other: os.stat_result | None) -> bool:
    return one is not None and other is not None and os.path.samestat(one, other)
