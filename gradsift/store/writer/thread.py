"""The thread that commits a run every second, and keeps trying while the database is away.

Other threads only assign, queue and poll. They share no lock with it, so a signal handler may call
any public method, whichever one it interrupted.
"""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

from gradsift.errors import StoreError, warn
from gradsift.store.backends import forks
from gradsift.store.failures import Failure, diagnose
from gradsift.store.location import Database
from gradsift.store.rows import Rows
from gradsift.store.writer.buffer import Gaps, WriteBuffer
from gradsift.store.writer.commits import Committer, Header
from gradsift.store.writer.flush import Drain

_COMMIT_EVERY_S = 1.0
_RETRY_LOCK_S = 0.05
# How long a lock is taken for another writer's commit, and the most that a start or a close waits.
_PATIENCE_S = 3.0
_POLL_S = 0.002


def _wait(done: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)
    return True


class WriterThread:
    def __init__(
        self,
        path: Database,
        committer: Committer,
        buffer: WriteBuffer,
        gaps: Gaps,
        header: Callable[[], Header],
    ) -> None:
        self._path, self._committer, self._buffer, self._header = path, committer, buffer, header
        self._drain = Drain(path, buffer, gaps, self._commit)
        # One sequence orders the requests to flush and the attempts.
        self._ticks = itertools.count(1)
        self._stored_tick = 0
        # True asks for a commit. This queue's `put` is reentrant, which an Event's `set` is not.
        self._calls: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._turn = threading.Lock()
        self._retired = self._away = self._warned = False
        self._failing_since = self._spent_ms = 0.0
        #: Of the last attempt.
        self.failure: Failure | None = None

    @property
    def stored(self) -> bool:
        return not self._buffer and self._committer.header == self._header()

    @property
    def finished(self) -> bool:
        """The run has ended, is stored, and has no connection left."""
        return self._retired and self.stored

    def begin(self) -> None:
        """Store the run from the caller's thread, so that a mistake is raised there."""
        try:
            while (failure := self._attempt()) and not self._away:
                time.sleep(_RETRY_LOCK_S)
            if failure and failure.kind not in ("lock", "outage"):
                raise StoreError(failure.message)
            self._warn_if_due()
            self._start()
        except BaseException:
            self._disconnect()
            raise

    def flush(self, timeout_s: float) -> bool:
        if self.stored:
            return True
        asked = next(self._ticks)
        self._wake()
        return _wait(lambda: self._stored_tick > asked or self.stored, timeout_s)

    def finish(self) -> None:
        """For a run that has ended. It does not wait for a database that is known to be away."""
        if not self.finished:
            self._wake()
            if not _wait(lambda: self._away or self.finished, _PATIENCE_S):
                self._away = True

    def _wake(self) -> None:
        self._calls.put(True)
        if self._retired:
            # From Python 3.12 on, no thread can start once the interpreter is exiting.
            with contextlib.suppress(RuntimeError):
                self._start()

    def _start(self) -> None:
        self._retired = False
        threading.Thread(target=self._work, name="gradsift-writer", daemon=True).start()

    def _work(self) -> None:
        # A record that is put just as one thread retires may start a second.
        with self._turn:
            earlier_ms, due = self._spent_ms, time.monotonic() + _COMMIT_EVERY_S
            while True:
                self._sleep_until(due)
                self._retired = False
                self._spent_ms = earlier_ms + 1e3 * time.thread_time()
                due = time.monotonic() + _COMMIT_EVERY_S
                failure = self._attempt()
                self._warn_if_due()
                if failure and not self._away:
                    due = time.monotonic() + _RETRY_LOCK_S
                elif not failure and self._header().status != "running":
                    if self._retire():
                        return
                    due = 0.0

    def _retire(self) -> bool:
        if self.stored:
            self._disconnect(checkpoint=True)
            self._retired = True
        return self.finished

    def _sleep_until(self, due: float) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                if self._calls.get(timeout=max(0.0, due - time.monotonic())):
                    due = 0.0
            if forks.under_way() and self._nudge in forks.holders:
                self._disconnect()
            if time.monotonic() >= due and self._calls.empty():
                return

    def _attempt(self) -> Failure | None:
        tick, began = next(self._ticks), time.monotonic()
        try:
            self._drain.run(self._header())
        except Exception as error:
            if self.failure is None:
                self._failing_since = began
            self.failure = diagnose(self._path, error)
            if self.failure.kind != "lock":
                self._disconnect()
            if self.failure.kind != "lock" or began - self._failing_since >= _PATIENCE_S:
                self._away = True
        else:
            self.failure, self._away, self._stored_tick = None, False, tick
        return self.failure

    def _commit(self, header: Header, rows: Rows) -> None:
        while isinstance(self._path, Path):
            # This claims and then looks, as a fork announces itself and then looks.
            forks.holders.add(self._nudge)
            if not forks.under_way():
                break
            self._disconnect()
            time.sleep(_RETRY_LOCK_S)
        self._committer.commit(header, rows, self._spent_ms)

    def _nudge(self) -> None:
        self._calls.put(False)

    def _disconnect(self, *, checkpoint: bool = False) -> None:
        self._committer.disconnect(checkpoint=checkpoint)
        forks.holders.discard(self._nudge)

    def _warn_if_due(self) -> None:
        if self.failure and self._away:
            message = f"its steps wait until they can be stored. {self.failure.message}"
        elif self._drain.rejection:
            message = f"a part of the run is not stored. {self._drain.rejection}"
        elif self._committer.set_back:
            message = f"is stored as run {self._committer.id}. {self._path} lost its earlier steps."
        else:
            return
        if not self._warned:
            self._warned = True
            warn(f"Training goes on, and {message}")
