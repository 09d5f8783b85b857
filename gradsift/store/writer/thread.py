"""The thread that commits a run every second, and keeps trying while the database is unavailable.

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
from gradsift.store.writer.buffer import LostRecords, WriteBuffer
from gradsift.store.writer.commits import Committer, RunHeader
from gradsift.store.writer.flush import BufferFlusher

_COMMIT_EVERY_S = 1.0
_RETRY_LOCK_S = 0.05
# How long a lock is taken for another writer's commit, and the most that a start or a close waits.
_MAX_WAIT_S = 3.0
_POLL_S = 0.002


def _wait(done: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)
    return True


class WriterThread:
    """Decides when a run is committed, retries after a failure, and warns the user once."""

    def __init__(
        self,
        path: Database,
        committer: Committer,
        buffer: WriteBuffer,
        lost: LostRecords,
        header: Callable[[], RunHeader],
    ) -> None:
        self._path, self._committer, self._buffer, self._header = path, committer, buffer, header
        self._flusher = BufferFlusher(path, buffer, lost, self._commit)
        # One sequence orders the requests to flush and the attempts.
        self._sequence = itertools.count(1)
        self._last_stored = 0
        # True asks for a commit. This queue's `put` is reentrant, which an Event's `set` is not.
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._working = threading.Lock()
        self._stopped = self._unavailable = self._warned = False
        self._failing_since = self._spent_ms = 0.0
        #: Why the last attempt failed, if it did.
        self.failure: Failure | None = None

    @property
    def stored(self) -> bool:
        return not self._buffer and self._committer.header == self._header()

    @property
    def finished(self) -> bool:
        """The run has ended, is stored, and has no connection left."""
        return self._stopped and self.stored

    def begin(self) -> None:
        """Store the run from the caller's thread, so that a mistake is raised there."""
        try:
            while (failure := self._attempt()) and not self._unavailable:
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
        asked = next(self._sequence)
        self._wake()
        return _wait(lambda: self._last_stored > asked or self.stored, timeout_s)

    def finish(self) -> None:
        """For a run that has ended. It does not wait for a database that is known to be down."""
        if not self.finished:
            self._wake()
            if not _wait(lambda: self._unavailable or self.finished, _MAX_WAIT_S):
                self._unavailable = True

    def _wake(self) -> None:
        self._requests.put(True)
        self.restart()

    def restart(self) -> None:
        """If the thread has stopped, start it again for one more commit."""
        if self._stopped:
            # From Python 3.12 on, no thread can start once the interpreter is exiting.
            with contextlib.suppress(RuntimeError):
                self._start()

    def _start(self) -> None:
        self._stopped = False
        threading.Thread(target=self._work, name="gradsift-writer", daemon=True).start()

    def _work(self) -> None:
        # A record that is put just as one thread stops may start a second.
        with self._working:
            earlier_ms, due = self._spent_ms, time.monotonic() + _COMMIT_EVERY_S
            while True:
                self._sleep_until(due)
                self._stopped = False
                self._spent_ms = earlier_ms + 1e3 * time.thread_time()
                due = time.monotonic() + _COMMIT_EVERY_S
                failure = self._attempt()
                self._warn_if_due()
                if failure and not self._unavailable:
                    due = time.monotonic() + _RETRY_LOCK_S
                elif not failure and self._header().status != "running":
                    if self._stop_if_stored():
                        return
                    due = 0.0

    def _stop_if_stored(self) -> bool:
        if self.stored:
            self._disconnect(checkpoint=True)
            self._stopped = True
        return self.finished

    def _sleep_until(self, due: float) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                if self._requests.get(timeout=max(0.0, due - time.monotonic())):
                    due = 0.0
            if forks.in_progress() and self._wake_for_fork in forks.connection_holders:
                self._disconnect()
            if time.monotonic() >= due and self._requests.empty():
                return

    def _attempt(self) -> Failure | None:
        number, began = next(self._sequence), time.monotonic()
        try:
            self._flusher.flush(self._header())
        except Exception as error:
            if self.failure is None:
                self._failing_since = began
            self.failure = diagnose(self._path, error)
            if self.failure.kind != "lock":
                self._disconnect()
            if self.failure.kind != "lock" or began - self._failing_since >= _MAX_WAIT_S:
                self._unavailable = True
        else:
            self.failure, self._unavailable, self._last_stored = None, False, number
        return self.failure

    def _commit(self, header: RunHeader, rows: Rows) -> None:
        while isinstance(self._path, Path):
            # This claims and then looks, as a fork announces itself and then looks.
            forks.connection_holders.add(self._wake_for_fork)
            if not forks.in_progress():
                break
            self._disconnect()
            time.sleep(_RETRY_LOCK_S)
        self._committer.commit(header, rows, self._spent_ms)

    def _wake_for_fork(self) -> None:
        self._requests.put(False)

    def _disconnect(self, *, checkpoint: bool = False) -> None:
        self._committer.disconnect(checkpoint=checkpoint)
        forks.connection_holders.discard(self._wake_for_fork)

    def _warn_if_due(self) -> None:
        if self.failure and self._unavailable:
            message = f"its steps wait in memory until they can be stored. {self.failure.message}"
        elif self._flusher.rejection:
            message = f"a part of the run is not stored. {self._flusher.rejection}"
        elif self._committer.lost_commits:
            message = (
                f"earlier steps are missing from {self._path}, because the run was deleted or the "
                f"database replaced. The rest is stored as run {self._committer.id}."
            )
        else:
            return
        if not self._warned:
            self._warned = True
            warn(f"Training goes on, but {message}")
