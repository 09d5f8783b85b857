"""Terminal output. Names from users are printed as text, never as markup or control codes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradsift.tables import jsonable

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
# Output that goes to a file or a pipe is not wrapped.
_UNLIMITED = 10_000


def _text(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub("?", text), style)


def _console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED
    return console


def line(text: str = "", style: str = "") -> None:
    _console().print(_text(text, style))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, text: int = 1) -> None:
    """The first `text` columns are aligned left, and the others right."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for position, heading in enumerate(headings):
        grid.add_column(
            _text(heading), justify="left" if position < text else "right", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(_text(str(cell)) for cell in row))
    _console().print(grid)


def number(value: float | None, spec: str) -> str:
    return "–" if value is None else format(value, spec)


def as_json(value: object) -> None:
    print(json.dumps(jsonable(value), indent=2, allow_nan=False))
