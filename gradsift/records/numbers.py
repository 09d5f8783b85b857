"""Numbers for sentences."""

from __future__ import annotations

_LONGEST_IN_DIGITS = 1e9


def in_digits(value: float, spec: str = ".3g") -> str:
    """As `format` has it, but with no exponent for a number such as 1200."""
    text = format(value, spec)
    if "e+" in text and abs(value) < _LONGEST_IN_DIGITS:
        return format(value, "+,.0f" if spec.startswith("+") else ",.0f")
    return text
