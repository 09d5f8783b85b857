"""What a driver's error means: a message for the user, and whether trying again can help."""

from __future__ import annotations

import contextlib
import errno
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import sqlalchemy as sa

from gradsift.errors import StoreError
from gradsift.store.backends import postgres, sqlite
from gradsift.store.location import USE_ANOTHER, Database, Server

#: A lock and an outage pass by themselves. An unusable database needs a person to fix it. Bad data
#: is the fault of what was being written, so other writes may succeed.
Kind = Literal["lock", "outage", "unusable", "bad data"]


class Failure(NamedTuple):
    """Why a database operation failed: the kind of cause, and a message for the user."""

    kind: Kind
    message: str


def diagnose(path: Database, error: Exception) -> Failure:
    if isinstance(error, StoreError):
        return Failure("unusable", str(error))
    cause = getattr(error, "orig", error)
    if isinstance(error, OSError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "Free some disk space." if full else USE_ANOTHER
        message = f"Cannot use {path}: {error.strerror or error}. {advice}"
        return Failure("outage" if full else "unusable", message)
    if _is_about_data(error):
        return Failure("bad data", f"{path} rejected a value: {_first_line(path, cause)}.")
    return (
        _diagnose_postgres(path, cause)
        if isinstance(path, Server)
        else _diagnose_sqlite(path, cause)
    )


def _is_about_data(error: Exception) -> bool:
    if isinstance(error, sa.exc.ProgrammingError) and error.statement:
        # With no code from the database, it is the driver that could not send a value.
        return not any(getattr(error.orig, code, None) for code in ("sqlstate", "sqlite_errorname"))
    from_driver = isinstance(error, sa.exc.DBAPIError | sqlite3.Error)
    return not from_driver or isinstance(error, sa.exc.IntegrityError | sa.exc.DataError)


def _first_line(path: Database, cause: BaseException) -> str:
    text = path.without_secrets(str(cause)) if isinstance(path, Server) else str(cause)
    return text.partition("\n")[0].rstrip(".")


def _diagnose_sqlite(path: Path, cause: BaseException) -> Failure:
    code = getattr(cause, "sqlite_errorname", "")
    if code == "SQLITE_NOTADB":
        message = f"{path} is not a gradsift database, nor any other SQLite file. {USE_ANOTHER}"
        return Failure("unusable", message)
    if code.startswith("SQLITE_CORRUPT"):
        return Failure("unusable", str(sqlite.damaged_error(path)))
    if code.startswith(("SQLITE_BUSY", "SQLITE_PROTOCOL")):
        message = f"{path} is locked by another program. Close that program, or wait for it."
        return Failure("lock", message)
    # Only ENOSPC gives SQLITE_FULL. A quota gives an I/O error.
    kind: Kind = "outage" if code.startswith(("SQLITE_FULL", "SQLITE_IOERR")) else "unusable"
    advice = "Check its permissions and the free disk space."
    return Failure(kind, f"Cannot use {path}: {cause}. {advice}")


def _diagnose_postgres(server: Server, cause: BaseException) -> Failure:
    if postgres.is_lock(cause):
        return Failure("lock", f"{server} is locked by another session. End it, or wait for it.")
    first_line = _first_line(server, cause)
    return Failure(
        "outage" if postgres.is_outage(server, cause) else "unusable",
        f"Cannot use {server}: {first_line}. Check the URL, and that the server is running.",
    )


@contextlib.contextmanager
def as_store_errors(path: Database) -> Iterator[None]:
    """Turn the driver's errors into ours. They are not chained, as they may show a password."""
    try:
        yield
    except (sa.exc.DBAPIError, sqlite3.Error, OSError) as error:
        raise StoreError(diagnose(path, error).message) from None
