"""Gives a model's modules and parameters numbers that last while the model changes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Numbering(Generic[_T]):
    """Numbers named objects. No number is ever dropped, so stored columns keep their meaning.

    An object keeps its number under any name. A new object takes the number of the departed one
    whose name it has, or else the next free number.
    """

    def __init__(self) -> None:
        self.items: list[_T] = []
        #: For each number, every name of its object.
        self.names: list[list[str]] = []
        #: By id, the number of each object that is in the model now.
        self.present: dict[int, int] = {}
        #: For each number, how many times another object has taken it.
        self.replacements: tuple[int, ...] = ()

    def update(self, named: Iterable[tuple[str, _T]]) -> None:
        found: dict[int, tuple[_T, list[str]]] = {}
        for name, item in named:
            found.setdefault(id(item), (item, []))[1].append(name)
        known = {id(item): number for number, item in enumerate(self.items)}
        vacant = {self.names[n][0]: n for key, n in known.items() if key not in found}
        replacements, present = list(self.replacements), {}
        for key, (item, names) in found.items():
            if key in known:
                number = known[key]
            elif names[0] in vacant:
                number = vacant[names[0]]
                replacements[number] += 1
            else:
                number = len(self.items)
                self.items.append(item)
                self.names.append(names)
                replacements.append(0)
            self.items[number], self.names[number], present[key] = item, names, number
        self.present, self.replacements = present, tuple(replacements)

    def departed(self) -> list[int]:
        return [number for number, item in enumerate(self.items) if id(item) not in self.present]
