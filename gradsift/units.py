"""Times, sizes and other numbers for people, the same on every page and in the terminal."""

from __future__ import annotations

import math

from rich import filesize

_MOST_DECIMALS = 4
_LONGEST_IN_DIGITS = 1e9


def milliseconds(ms: float) -> str:
    return f"{_plain(ms, 3)} ms"


def seconds(s: float) -> str:
    return f"{_plain(s, 2)} s"


def size(count: float) -> str:
    """Of so many bytes."""
    return filesize.decimal(round(count))


def in_digits(value: float, spec: str = ".3g") -> str:
    """As `format` has it, but with no exponent for a number such as 1200."""
    text = format(value, spec)
    if "e+" in text and abs(value) < _LONGEST_IN_DIGITS:
        return format(value, "+,.0f" if spec.startswith("+") else ",.0f")
    return text


def _plain(value: float, digits: int) -> str:
    """With that many significant digits or all of its whole part, and never an exponent."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    decimals = min(_MOST_DECIMALS, max(0, digits - 1 - math.floor(math.log10(abs(value)))))
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text
