"""Stores what the watches have seen, and finds the line of the user's code that it concerns."""

from __future__ import annotations

import inspect
import linecache
import sysconfig
from pathlib import Path

from gradsift.advisor.findings import finding_of, in_words
from gradsift.attach.lifecycle.opening import AnyWriter
from gradsift.errors import say
from gradsift.profiler.trackers import TrackerLog
from gradsift.records import Event, Events

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[2]) + "/",
    "<frozen ",
)
_LONGEST_LINE = 100


class EventLog:
    """Keeps the latest event of each kind. One that makes an error finding is printed, once."""

    def __init__(self, writer: AnyWriter, tracker: TrackerLog) -> None:
        self._writer, self._tracker = writer, tracker
        self._events: dict[str, Event] = {}

    def __contains__(self, kind: str) -> bool:
        return kind in self._events

    def put(self, event: Event) -> None:
        new = event.kind not in self._events
        self._events[event.kind] = event
        self._writer.put(Events(tuple(self._events.values())))
        if new:
            self._tracker.add_findings([finding := finding_of(event)])
            if finding.severity == "error":
                say(in_words(finding))


def users_line() -> str | None:
    """The innermost line on the stack that is not a library's."""
    frame = inspect.currentframe()
    while frame is not None and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else _line(frame.f_code.co_filename, frame.f_lineno)


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages" in file


def _line(file: str, number: int) -> str:
    text = linecache.getline(file, number).strip()[:_LONGEST_LINE]
    return f"{Path(file).name}:{number}" + (f" (`{text}`)" if text else "")
