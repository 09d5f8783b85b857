"""Connections to a PostgreSQL server."""

from __future__ import annotations

import re

import sqlalchemy as sa

from gradsift.errors import StoreError
from gradsift.store.location import Server

# Any number that no other program on the server is likely to lock.
_SCHEMA_LOCK = 0x6772616473696674
# SQLSTATE classes: connection, rollback, resources, operator intervention, system.
_OUTAGE_CLASSES = ("08", "40", "53", "57", "58")
# A failure to connect carries no SQLSTATE, only the server's words.
_TEMPORARILY_UNAVAILABLE = re.compile(
    "the database system is|too many (clients|connections)|connection slots"
)
_reached: set[Server] = set()


def reading_engine(server: Server) -> sa.Engine:
    snapshot = {"isolation_level": "REPEATABLE READ", "postgresql_readonly": True}
    return _engine(server, poolclass=sa.NullPool, execution_options=snapshot)


def writing_engine(server: Server, lock_wait_s: float) -> sa.Engine:
    # The level is named because a server's default may be one that hides others' commits.
    engine = _engine(server, pool_size=1, pool_pre_ping=True, isolation_level="READ COMMITTED")
    # The second limit frees a run's row from a session whose client has vanished. Both are set for
    # one transaction, which also works through a connection pooler.
    limits = sa.select(
        sa.func.set_config("lock_timeout", f"{1e3 * lock_wait_s:.0f}ms", True),
        sa.func.set_config("idle_in_transaction_session_timeout", "60s", True),
    )
    sa.event.listen(engine, "begin", lambda connection: connection.execute(limits))
    return engine


def _engine(server: Server, **options: object) -> sa.Engine:
    # A server that has gone silent must not hold a run up for ever.
    limits = {"connect_timeout": "10", "tcp_user_timeout": "30000", "keepalives_idle": "30"}
    try:
        engine = sa.create_engine(server.url.set(query=limits | dict(server.url.query)), **options)
    except ImportError:
        raise StoreError(
            "PostgreSQL needs the psycopg driver. Install gradsift with its `postgres` extra."
        ) from None
    sa.event.listen(engine, "connect", lambda *_: _reached.add(server))
    return engine


def lock_schema(connection: sa.Connection) -> None:
    """Until the transaction ends."""
    connection.execute(
        sa.select(sa.func.pg_advisory_xact_lock(sa.cast(_SCHEMA_LOCK, sa.BigInteger)))
    )


def is_lock(cause: BaseException) -> bool:
    return getattr(cause, "sqlstate", None) == "55P03"


def is_outage(server: Server, cause: BaseException) -> bool:
    """A server that is down looks like a mistyped address, unless this process has reached it."""
    if state := getattr(cause, "sqlstate", None):
        return state.startswith(_OUTAGE_CLASSES)
    return server in _reached or _TEMPORARILY_UNAVAILABLE.search(str(cause)) is not None
