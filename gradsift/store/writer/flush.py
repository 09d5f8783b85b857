"""Moves the buffered records into the database."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from gradsift.store.failures import diagnose
from gradsift.store.location import Database
from gradsift.store.rows import Rows, to_rows
from gradsift.store.writer.buffer import LostRecords, WriteBuffer
from gradsift.store.writer.commits import RunHeader


class BufferFlusher:
    """Commits a write buffer's records in chunks.

    A chunk with bad data is halved until the record at fault is found, and only that is dropped.
    """

    def __init__(
        self,
        path: Database,
        buffer: WriteBuffer,
        lost: LostRecords,
        commit: Callable[[RunHeader, Rows], None],
    ) -> None:
        self._path, self._buffer, self._lost, self._commit = path, buffer, lost, commit
        self._positions = itertools.count()
        # The chunk under way, which a retry must repeat exactly, and how many records it holds.
        self._chunk: tuple[RunHeader, Rows] | None = None
        self._count = 0
        #: Why a record was last rejected.
        self.rejection: str | None = None

    def flush(self, header: RunHeader) -> None:
        """Commit the header and all that is waiting now, or raise the driver's error."""
        if self._chunk is not None:
            self._send(self._count, header)
        # A run has ended only once all its steps are there.
        unfinished = header._replace(status="running")
        most = left = len(self._buffer)
        while True:
            count = len(self._buffer.oldest(min(most, left)))
            if not self._send(count, header if count == left else unfinished):
                if count > 1:
                    most = count // 2
                    continue
                self._send(0, unfinished)  # This raises if the record is not to blame.
                self._lost.add(self._buffer.oldest(1)[0], "the database rejected them")
                self._buffer.remove(1)
                most = left
            left -= count
            if not left:
                return

    def _send(self, count: int, header: RunHeader) -> bool:
        """False if something in the oldest `count` records cannot be stored."""
        try:
            if self._chunk is None:
                rows = to_rows(self._buffer.oldest(count), self._positions)
                self._chunk, self._count = (header, rows), count
            self._commit(*self._chunk)
        except Exception as error:
            failure = diagnose(self._path, error)
            if failure.kind != "bad data":
                raise
            self._chunk = None
            if not count:
                raise
            self.rejection = failure.message
            return False
        self._chunk = None
        self._buffer.remove(count)
        return True
