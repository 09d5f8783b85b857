"""Keeps SQLite out of forked children, such as a DataLoader's workers.

A child that closes its parent's connection can corrupt the file. One that opens its own believes
that it holds the parent's locks. And one forked while a thread is inside SQLite inherits that
thread's mutexes, so it hangs if its dataset uses SQLite too.
"""

from __future__ import annotations

import ctypes
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

_WAIT_S = 0.5
_forking: set[int] = set()
_connections: weakref.WeakValueDictionary[int, Connection] = weakref.WeakValueDictionary()
#: For each thread that has a connection or is about to: a function that asks it to disconnect.
connection_holders: set[Callable[[], None]] = set()


class Connection(sqlite3.Connection):
    """An SQLite connection that a forked child never closes, if it does inherit it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _connections[id(self)] = self


def in_progress() -> bool:
    return bool(_forking)


def _before() -> None:
    _forking.add(threading.get_ident())
    for wake in list(connection_holders):
        wake()
    deadline = time.monotonic() + _WAIT_S
    while connection_holders and time.monotonic() < deadline:
        time.sleep(0.001)


def _after_in_parent() -> None:
    _forking.discard(threading.get_ident())


def _after_in_child() -> None:
    _forking.clear()
    connection_holders.clear()
    for connection in list(_connections.values()):
        # A reference that not even the interpreter's exit gives up.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child
    )
