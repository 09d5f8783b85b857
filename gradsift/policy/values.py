"""The scalar types of a policy file, read from text as people type it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Annotated, Literal

from pydantic import BeforeValidator, PlainSerializer, PlainValidator

from gradsift.policy.file.limits import MAX_NAME_LENGTH
from gradsift.policy.file.problems import shown

_LARGEST = 10**15
_LONGEST = 400  # The smallest float, written out as a percentage, fits.


def _number(value: object, example: str) -> tuple[Decimal, bool]:
    """The number, and whether it was written as a percentage."""
    if not isinstance(value, str | int | float) or isinstance(value, bool):
        raise ValueError(f"must be a number, such as {example}")
    text = str(value).strip()
    try:
        number = Decimal(text.removesuffix("%"))
    except InvalidOperation:
        raise ValueError(f"{shown(text)} is not a number; {_respelt(text, example)}") from None
    if not number.is_finite() or number.copy_abs() > _LARGEST or len(text) > _LONGEST:
        raise ValueError(f"{shown(text)} is not a usable number; write it like {example}")
    return (number / 100, True) if text.endswith("%") else (number, False)


def _respelt(text: str, example: str) -> str:
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3}){1,5}", text):
        return f"leave out the commas, as in {text.replace(',', '')}"
    if re.fullmatch(r"\d{1,20}, ?\d{1,20}(e-?\d{1,3})? ?%?", text):
        return f"a point, not a comma, marks decimals, so write {re.sub(', ?', '.', text)}"
    return f"write it like {example}"


def _share(value: object) -> float:
    number, percent = _number(value, "0.3 or 30%")
    if not 0 <= number <= 1:
        hint = f"; for {value} percent write {value}%" if not percent and 1 < number <= 100 else ""
        raise ValueError(f"{value} is not between 0 and 1 (0% and 100%){hint}")
    return float(number)


def _factor(value: object) -> float:
    number, _ = _number(value, "0.5")
    if float(number) <= 0:
        raise ValueError(f"{value} is not above 0; write it like 0.5")
    return float(number)


def _count(least: int, unit: str = " of steps") -> Callable[[object], int]:
    def read(value: object) -> int:
        number, percent = _number(value, "3")
        if percent or number != number.to_integral_value() or number < least:
            raise ValueError(f"must be a whole number{unit}, {least} or more, not {value}")
        return int(number)

    return read


def _iterations(value: object) -> int | str:
    if str(value).strip().lower() == "exact":
        return "exact"
    try:
        return _count(0)(value)
    except ValueError:
        raise ValueError(
            f"must be a whole number, 0 or more, or exact, not {shown(value)}"
        ) from None


def _fill(value: object) -> object:
    word = "none" if value is None else str(value).strip().lower()
    if word not in ("none", "stale"):
        raise ValueError(f"must be none or stale, not {shown(value)}")
    return word


def _point(value: object) -> int | float:
    number, percent = _number(value, "500 (a step) or 40% (of the run)")
    whole = str(value).strip().lstrip("+").isdigit()
    if number < 0:
        raise ValueError(f"{value} is negative; write a step such as 500, or a share such as 40%")
    if whole and number == 1:
        raise ValueError("1 could be step 1 or the whole run; write 100%, or the step 0 or 2")
    if percent or (not whole and number <= 1):
        return _share(value)
    if number != number.to_integral_value():
        raise ValueError(f"{value} is neither a whole step nor a share up to 1.0; is it {value}%?")
    return int(number)


def earlier(first: int | float, second: int | float) -> bool:
    """Whether one point is earlier than another, as far as can be told with no `total_steps`."""
    return type(first) is type(second) and first < second


def show_point(point: int | float) -> int | str:
    """A point as the file writes it: `500`, or `40%`."""
    if isinstance(point, int):
        return point
    return f"{(Decimal(repr(point)) * 100).normalize():f}%"


def _same(value: object) -> object:
    return value


def _is_name(value: object) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool)


def _names(value: object) -> object:
    if isinstance(value, str) and "," in value:
        raise ValueError(f"{shown(value)} has a comma; put several names in brackets: [a, b]")
    names = [value] if isinstance(value, str | int) else value
    if not isinstance(names, list | tuple) or not all(map(_is_name, names)):
        raise ValueError("must be a list of layer names, such as [stem, blocks.0]")
    stripped = [str(name).strip() for name in names]
    if "" in stripped:
        raise ValueError('has an empty name; remove it, or write "*" for the whole model')
    if max(map(len, stripped), default=0) > MAX_NAME_LENGTH:
        raise ValueError(f"has a name of over {MAX_NAME_LENGTH} characters; is a comma missing?")
    return stripped


@dataclass(frozen=True)
class Slider:
    """Marks a key that the dashboard edits with a slider from 0 to 100%."""


@dataclass(frozen=True)
class Number:
    """Marks a key that the dashboard edits in a number field."""

    minimum: float
    #: None for a whole number.
    step: float | None = None


@dataclass(frozen=True)
class Choice:
    """Marks a key that the dashboard edits by picking from a list."""

    values: tuple[int | str, ...]


#: A share of something, from 0 to 1.
Share = Annotated[float, PlainValidator(_share), Slider()]
#: A point in training: an int is a step, and a float is a share of `total_steps`.
Point = Annotated[int | float, PlainValidator(_point), PlainSerializer(show_point)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
#: A multiple of something, above 0.
Factor = Annotated[float, PlainValidator(_factor), Number(0, step=0.05)]
#: A number of steps, from 1 and from 2.
Interval = Annotated[int, PlainValidator(_count(1)), Number(1)]
Period = Annotated[int, PlainValidator(_count(2)), Number(2)]
Count = Annotated[int, PlainValidator(_count(0, "")), Number(0)]
Iterations = Annotated[int | Literal["exact"], PlainValidator(_iterations), PlainSerializer(_same)]
Fill = Annotated[Literal["none", "stale"], BeforeValidator(_fill)]
