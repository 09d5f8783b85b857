"""`--pattern`: reads a metric from the lines that a script prints."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gradsift.errors import GradsiftError, say

# A progress bar ends its line with a carriage return.
_LINE_END = re.compile(r"[\r\n]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# A script may print dots for hours, and never end the line.
_LONGEST_LINE = 10_000


class Pattern(NamedTuple):
    """A metric's name, and the regular expression whose first group is its value."""

    metric: str
    regex: re.Pattern[str]

    @classmethod
    def checked(cls, metric: str | None, text: str) -> Pattern:
        if not metric:
            raise GradsiftError("--pattern needs a name for its values, such as --metric val_loss.")
        try:
            regex = re.compile(text)
        except re.error as error:
            raise GradsiftError(
                f"--pattern is not a regular expression: {error}. Put a backslash before a bracket "
                "that the script prints."
            ) from None
        if not regex.groups:
            raise GradsiftError(
                r"--pattern has no group. Put parentheses around the number, as in 'loss (\S+)'."
            )
        return cls(metric, regex)


class PrintedValues:
    """Calls `found` with each value that the pattern finds in `sys.stdout` or `sys.stderr`.

    The streams stay the same objects, so a script that inspects them sees no difference.
    """

    def __init__(self, pattern: Pattern, found: Callable[[str, float], None]) -> None:
        self._pattern = pattern
        self._found = found
        self._matched = False
        self._not_a_number: str | None = None
        streams = [one for one in (sys.stdout, sys.stderr) if one is not None]
        self._unfinished: dict[Any, str] = dict.fromkeys(streams, "")
        for stream in self._unfinished:
            self._watch(stream)

    def stop(self) -> None:
        unfinished, self._unfinished = self._unfinished, {}
        for stream, line in unfinished.items():
            vars(stream).pop("write", None)
            self._read(line)

    def say_if_none_matched(self) -> None:
        if self._matched:
            return
        why = "No line that the script printed matches --pattern"
        if self._not_a_number is not None:
            why = f"The first group of --pattern matched {self._not_a_number!r}, which is no number"
        say(f"{why}, so {self._pattern.metric} has no values.")

    def _watch(self, stream: Any) -> None:
        write = stream.write

        def write_and_read(text: str) -> Any:
            written = write(text)
            if stream in self._unfinished:
                *lines, rest = _LINE_END.split(self._unfinished[stream] + text)
                self._unfinished[stream] = rest[-_LONGEST_LINE:]
                for line in lines:
                    self._read(line)
            return written

        stream.write = write_and_read

    def _read(self, line: str) -> None:
        match = self._pattern.regex.search(_COLOUR.sub("", line))
        if match is None or match[1] is None or line.startswith("gradsift: "):
            return
        try:
            value = float(match[1].rstrip(".,;%"))
        except ValueError:
            self._not_a_number = match[1]
            return
        self._matched = True
        self._found(self._pattern.metric, value)
