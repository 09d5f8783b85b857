"""Checking, opening and upgrading a database. One that is not ours is never written to."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from gradsift.errors import EmptyStoreError, StoreError
from gradsift.store import schema
from gradsift.store.backends import postgres, sqlite
from gradsift.store.failures import as_store_errors
from gradsift.store.location import USE_ANOTHER, Database, Server, foreign_database_error

FIRST_RUN = (
    "To record a run, wrap a training loop in `with gradsift.profile(model, optimizer):`, or run "
    "`gradsift demo`."
)
_LOCK_WAIT_S = 10.0
_MIGRATIONS = "gradsift.store:migrations"
# Alembic keeps the migration under way in module-level state.
_migrating = threading.Lock()
_version = sa.Table(
    schema.VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)


def is_absent(path: Database) -> bool:
    with as_store_errors(path):
        return isinstance(path, Path) and not path.exists()


@contextlib.contextmanager
def reading(path: Database) -> Iterator[sa.Connection]:
    """One read-only snapshot of an existing database. An older one is upgraded first."""
    if is_absent(path):
        raise StoreError(
            f"There is no database at {path}. If yours is elsewhere, name it with --db, or with "
            f"db= in Python. {FIRST_RUN}"
        )
    with as_store_errors(path):
        with _snapshot(path, _LOCK_WAIT_S) as connection:
            revision = _revision(connection, path)
            if revision is None:
                raise EmptyStoreError(f"{path} is empty. {FIRST_RUN}")
            if revision == schema.REVISION:
                yield connection
                return
        if isinstance(path, Path) and not sqlite.is_writable(path):
            raise StoreError(
                f"{path} was written by an older gradsift, and cannot be upgraded while it is "
                "read-only. Copy it to a folder of your own."
            )
        _create_or_upgrade(path, _LOCK_WAIT_S, create=False)
        with _snapshot(path, _LOCK_WAIT_S) as connection:
            yield connection


@contextlib.contextmanager
def writing(path: Database) -> Iterator[sa.Connection]:
    """One transaction on a connection of its own, left in the main file."""
    with as_store_errors(path):
        engine = open_for_writing(path, _LOCK_WAIT_S, create=True)
        try:
            with engine.begin() as connection:
                yield connection
            if isinstance(path, Path):
                sqlite.checkpoint(engine)
        finally:
            engine.dispose()


def open_for_writing(path: Database, lock_wait_s: float, *, create: bool) -> sa.Engine:
    """Make or upgrade the tables as needed. Errors are the driver's; the engine is the caller's."""
    revision = None
    if not is_absent(path):
        with _snapshot(path, lock_wait_s) as connection:
            revision = _revision(connection, path)
    if revision is None and not create:
        raise StoreError(f"{path} has been removed or emptied. Put it back.")
    if revision != schema.REVISION:
        _create_or_upgrade(path, lock_wait_s, create=create)
    if isinstance(path, Server):
        return postgres.writing_engine(path, lock_wait_s)
    engine = sqlite.writing_engine(path, lock_wait_s, create=False)
    try:
        sqlite.set_journal(engine, path, lock_wait_s)
    except BaseException:
        engine.dispose()
        raise
    return engine


def _snapshot(
    path: Database, lock_wait_s: float
) -> contextlib.AbstractContextManager[sa.Connection]:
    if isinstance(path, Server):
        return postgres.reading_engine(path).begin()
    return sqlite.snapshot(path, lock_wait_s)


def _revision(connection: sa.Connection, path: Database) -> str | None:
    """The schema's revision, or None for an empty database. Refuses one that we cannot use."""
    inspector = sa.inspect(connection)
    tables = inspector.get_table_names()
    # A server's extensions may have put views of their own in a new database.
    if not tables and (isinstance(path, Server) or not inspector.get_view_names()):
        return None
    if schema.VERSION_TABLE not in tables:
        raise foreign_database_error(path)
    revision = connection.scalar(sa.select(_version))
    if not isinstance(revision, str):
        raise StoreError(f"{path} is damaged: its version is missing. {USE_ANOTHER}")
    if revision > schema.REVISION:
        raise StoreError(f"{path} was written by a newer gradsift. Upgrade gradsift to open it.")
    return revision


def _create_or_upgrade(path: Database, lock_wait_s: float, *, create: bool) -> None:
    """Either happens in one transaction."""
    if isinstance(path, Server):
        engine = postgres.writing_engine(path, lock_wait_s)
    else:
        # SQLite alters a table by dropping it, which would delete every row that refers to it.
        engine = sqlite.writing_engine(path, lock_wait_s, create=create, foreign_keys=False)
    try:
        with engine.begin() as connection:
            if isinstance(path, Server):
                postgres.lock_schema(connection)
            # Checked again under the write lock: another process may have come first.
            revision = _revision(connection, path)
            if revision is None:
                _create(connection, path)
            elif revision != schema.REVISION:
                _upgrade(connection, path, revision)
    finally:
        engine.dispose()


def _create(connection: sa.Connection, path: Database) -> None:
    if isinstance(path, Path):
        sqlite.mark_as_ours(connection)
    # The migrations give the same, but importing Alembic would hold up the first step.
    schema.metadata.create_all(connection, checkfirst=False)
    _version.create(connection)
    connection.execute(sa.insert(_version), {"version_num": schema.REVISION})


def _upgrade(connection: sa.Connection, path: Database, revision: str) -> None:
    try:
        migrate(connection)
    except Exception as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        raise StoreError(
            f"{path} could not be upgraded from revision {revision}, and is unchanged: {cause}. "
            f"The gradsift that wrote it still opens it. {USE_ANOTHER}"
        ) from None


def migrate(connection: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", _MIGRATIONS)
    with _migrating:
        command.upgrade(config, "head")
