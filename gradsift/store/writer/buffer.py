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
_SPANS_SHOWN = 8
_FULL = "the database could not be written for so long that they did not fit in memory"


def _size(record: Record) -> int:
    if isinstance(record, Metric):
        return _OBJECT_BYTES
    arrays = [array for row in record.series.values() for array in row]
    arrays += [skip.modules for skip in record.skips]
    arrays += [array for probe in record.probes for array in (probe.cosine, probe.relative_error)]
    objects = 3 + len(arrays) + len(record.kernels)
    return objects * _OBJECT_BYTES + sum(array.nbytes for array in arrays)


def span(first: int, last: int) -> str:
    return str(first) if first == last else f"{first} to {last}"


class Gaps:
    """What is missing from a run, by reason."""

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
        spans = self._steps.get(reason, [])
        if (first, last) in spans:
            return
        # The span after those that are shown covers all the rest.
        if spans and (spans[-1][1] + 1 == first or len(spans) > _SPANS_SHOWN):
            first, spans = spans[-1][0], spans[:-1]
        self._steps[reason] = [*spans, (first, last)]

    def notes(self) -> list[str]:
        notes = []
        for reason, spans in self._steps.copy().items():
            named = [span(*ends) for ends in spans]
            named[_SPANS_SHOWN:] = [f"some of {rest}" for rest in named[_SPANS_SHOWN:]]
            notes.append(f"Missing steps: {', '.join(named)}. They were lost because {reason}.")
        for reason, ends in self._values.copy().items():
            notes.append(f"Some logged values are missing (steps: {span(*ends)}), as {reason}.")
        return notes


class _Entry(NamedTuple):
    record: Record
    #: The bytes of all records up to this one. A race cannot make such a count drift.
    total: int


class WriteBuffer:
    """Any thread may add. One thread takes."""

    def __init__(self, gaps: Gaps) -> None:
        self._gaps = gaps
        self._entries: deque[_Entry] = deque()
        self._added = self._removed = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, record: Record) -> None:
        if self._entries and self._added - self._removed >= _MAX_BYTES:
            self._gaps.add(record, _FULL)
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
