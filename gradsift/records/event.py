"""Something that the profiler saw the loop or the model do, and that no series can hold."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Event:
    """The evidence for the finding of the same kind."""

    kind: str
    step: int
    layers: tuple[str, ...] = ()
    #: The file, number and text of the line of the user's code that it concerns.
    line: str | None = None
    #: What the finding quotes.
    numbers: dict[str, float] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Events:
    """A run's events, one of each kind at most."""

    events: tuple[Event, ...] = ()
