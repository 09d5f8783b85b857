"""How a statistic is named, explained and scaled in a chart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Threshold(NamedTuple):
    """A value that charts mark, because a layer on one side of it deserves a look."""

    side: Literal["under", "over"]
    value: float
    #: What the gradient or the weight is on that side, such as "sparse".
    meaning: str

    def __str__(self) -> str:
        return f"{self.side} {self.value:g}"


@dataclass(frozen=True, kw_only=True)
class Labels:
    """The words and the scale with which the dashboard shows a statistic."""

    title: str
    #: What it is and how to read it, in whole sentences.
    description: str = ""
    unit: str
    #: The ends of a linear scale. None for a logarithmic one.
    span: tuple[float, float] | None = None
    threshold: Threshold | None = None
