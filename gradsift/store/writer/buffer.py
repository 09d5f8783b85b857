"""The records that wait to be stored, in bounded memory, and an account of those that were lost.

Nothing here takes a lock: a signal handler may wait for the writer while `add` is half done.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from gradsift.records import Metric, StepRecord

Record = StepRecord | Metric

_MAX_BYTES = 256 << 20
_CHUNK_STEPS = 500
_CHUNK_BYTES = 16 << 20
# Python's own share of a tuple or an array, with its numbers.
_OBJECT_BYTES = 400
_RANGES_SHOWN = 8
_BUFFER_FULL = "the database could not be written for so long that they did not fit in memory"


def _size(record: Record) -> int:
    if isinstance(record, Metric):
        return _OBJECT_BYTES
    arrays = [array for row in record.series.values() for array in row]
    arrays += [skip.modules for skip in record.skips]
    arrays += [array for probe in record.probes for array in (probe.cosine, probe.relative_error)]
    objects = 3 + len(arrays) + len(record.kernels)
    return objects * _OBJECT_BYTES + sum(array.nbytes for array in arrays)


def step_range(first: int, last: int) -> str:
    return str(first) if first == last else f"{first} to {last}"


class LostRecords:
    """Keeps track of the steps and logged values that could not be stored, for the run's notes."""

    def __init__(self) -> None:
        self._steps: dict[str, list[tuple[int, int]]] = {}
        self._values: dict[str, tuple[int, int]] = {}

    def add(self, record: Record, reason: str) -> None:
        if isinstance(record, StepRecord):
            self.add_steps(record.step.step, record.step.step, reason)
        else:
            first, last = self._values.get(reason, (record.step, record.step))
            self._values[reason] = min(first, record.step), max(last, record.step)

    def add_steps(self, first: int, last: int, reason: str) -> None:
        ranges = self._steps.get(reason, [])
        if (first, last) in ranges:
            return
        # The range after those that are shown covers all the rest.
        if ranges and (ranges[-1][1] + 1 == first or len(ranges) > _RANGES_SHOWN):
            first, ranges = ranges[-1][0], ranges[:-1]
        self._steps[reason] = [*ranges, (first, last)]

    def notes(self) -> list[str]:
        notes = []
        for reason, ranges in self._steps.copy().items():
            named = [step_range(*ends) for ends in ranges]
            named[_RANGES_SHOWN:] = [f"some of {others}" for others in named[_RANGES_SHOWN:]]
            notes.append(f"Missing steps: {', '.join(named)}. They were lost because {reason}.")
        for reason, ends in self._values.copy().items():
            notes.append(
                f"Some logged values are missing (steps: {step_range(*ends)}), as {reason}."
            )
        return notes


class _Entry(NamedTuple):
    """A record that waits in the buffer."""

    record: Record
    #: The bytes of all records up to this one. Unlike a running balance, it needs no lock.
    total: int


class WriteBuffer:
    """Holds a run's records in memory until they are committed.

    Any thread may add records, but only one may remove them.
    """

    def __init__(self, lost: LostRecords) -> None:
        self._lost = lost
        self._entries: deque[_Entry] = deque()
        self._added = self._removed = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, record: Record) -> None:
        if self._entries and self._added - self._removed >= _MAX_BYTES:
            self._lost.add(record, _BUFFER_FULL)
        else:
            self._added += _size(record)
            self._entries.append(_Entry(record, self._added))

    def oldest(self, most: int) -> list[Record]:
        """Up to one transaction's worth. They stay until `remove`."""
        records: list[Record] = []
        steps = 0
        # By index, as a deque cannot be iterated over while it grows.
        for index in range(most):
            record, total = self._entries[index]
            steps += isinstance(record, StepRecord)
            if records and (steps > _CHUNK_STEPS or total - self._removed > _CHUNK_BYTES):
                break
            records.append(record)
        return records

    def remove(self, count: int) -> None:
        for _ in range(count):
            self._removed = self._entries.popleft().total

    def steps(self) -> list[int]:
        records = (entry.record for entry in self._entries.copy())
        return [record.step.step for record in records if isinstance(record, StepRecord)]
