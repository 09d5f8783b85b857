"""Describes what is wrong with a policy: the line, the key and the fix."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from pydantic import ValidationError

from gradsift.errors import PolicyError

#: Keys and list indices, from the top of the file down.
Place = tuple[str | int, ...]

_MOST_LISTED = 10
_LONGEST_SHOWN = 60
_MESSAGES = {
    "missing": "is missing; add it",
    "tuple_type": "must be a list; write [] for none",
    "model_type": "must be a mapping of keys to values",
    **dict.fromkeys(("int_parsing", "int_type", "int_from_float"), "must be a whole number"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "must be true or false"),
    "string_type": "must be text; put it in quotes",
}


class Problem(NamedTuple):
    """One thing that is wrong with a policy, and where it is."""

    text: str
    #: What it is about, and the key within that which has the line to show.
    place: Place = ()
    at: Place = ()


class Problems(ValueError):
    """Lets one validator report several problems, placed relative to what it validates."""

    def __init__(self, found: Iterable[Problem]) -> None:
        self.found = list(islice(found, _MOST_LISTED + 1))
        super().__init__("; ".join(problem.text for problem in self.found))


@dataclass(frozen=True)
class Origin:
    """Names the source of a policy in error messages. Only a YAML file has `lines`."""

    name: str = "This"
    lines: Mapping[Place, int] = field(default_factory=dict)

    def refusal(self, problems: Iterable[Problem]) -> PolicyError:
        return PolicyError(
            f"{self.name} is not a valid policy:{listed(map(self._describe, problems))}"
        )

    def _describe(self, problem: Problem) -> str:
        parts, deepest = list(map(str, problem.place)), (*problem.place, *problem.at)
        match problem.place:
            case ("rules", int(index), *_):
                parts[:2] = [f"rule {index + 1}"]
        while deepest and deepest not in self.lines:
            deepest = deepest[:-1]
        if deepest:
            parts.insert(0, f"line {self.lines[deepest]}")
        return f"{', '.join(parts)}: {problem.text}" if parts else problem.text


def explained(error: ValidationError) -> Iterator[Problem]:
    for details in error.errors(include_url=False):
        place = details["loc"]
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, Problems):
            yield from (one._replace(place=place + one.place) for one in cause.found)
        else:
            yield Problem(_MESSAGES.get(details["type"]) or str(cause or details["msg"]), place)


def listed(problems: Iterable[str]) -> str:
    """The first few, one to a line. The rest are never worked out, as that can be slow."""
    first = list(islice(problems, _MOST_LISTED + 1))
    if len(first) > _MOST_LISTED:
        first[-1] = "and more; fix these first"
    return "".join(f"\n  - {problem}" for problem in first)


def shown(value: object) -> str:
    """A value from the file, short and free of control codes."""
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def closest(word: str, known: Sequence[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:_LONGEST_SHOWN].lower(), known, n=1)), None)


def suggestion(word: str, known: Sequence[str]) -> str:
    if word.partition(":")[0] in known:
        return "put a space after the colon"
    close = closest(word, known)
    return f"did you mean {close!r}?" if close else f"this version knows {', '.join(known)}"


def repeated_key(key: str) -> str:
    return f"the key {shown(key)} is given twice; keep one"
