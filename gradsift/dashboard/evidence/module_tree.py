"""A model's modules as a tree, in which the copies of a block or an expert share one node."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradsift.records import Model, ancestors

# `fc1` and `fc2` are two layers with their own jobs, rather than copies.
_FEWEST_NAMED_COPIES = 3


class Node(NamedTuple):
    """The modules that have one place in a repeated structure, or a single module."""

    #: Its name in its parent, such as `attn` or `0–23`.
    title: str
    depth: int
    members: Sequence[str]


class ModuleTree:
    """Finds the siblings that are copies: numbered, and with the same classes and names inside."""

    def __init__(self, model: Model) -> None:
        self.types = dict(zip(model.modules, model.types, strict=False))
        self._children: dict[str, list[str]] = defaultdict(list)
        known = {"", *model.modules}
        for name in filter(None, model.modules):
            parent = next(one for one in ancestors(name.rpartition(".")[0]) if one in known)
            self._children[parent].append(name)
        self._shapes: dict[str, int] = {}
        self._distinct: dict[object, int] = {}

    def nodes(self, top: str) -> Iterator[Node]:
        """`top` and all that is inside it, each before its children."""
        return self._below(Node(top, 0, [top]))

    def inside(self, name: str) -> Iterator[str]:
        """The module itself, and every module in it."""
        yield name
        for child in self._children[name]:
            yield from self.inside(child)

    def has_children(self, name: str) -> bool:
        return bool(self._children[name])

    def _below(self, node: Node) -> Iterator[Node]:
        yield node
        for copies in self._copies(node.members[0]):
            members = [f"{one}.{name}" if one else name for one in node.members for name in copies]
            yield from self._below(Node(_title(copies), node.depth + 1, members))

    def _copies(self, parent: str) -> list[list[str]]:
        """Its children's names in it, with the copies together."""
        found: dict[tuple[str, int], list[str]] = defaultdict(list)
        for child in self._children[parent]:
            name = _name_in(parent, child)
            found[re.sub(r"\d+$", "*", name), self._shape(child)].append(name)
        together = []
        for (pattern, _), names in found.items():
            merged = pattern == "*" or len(names) >= _FEWEST_NAMED_COPIES
            together += [names] if merged else [[name] for name in names]
        order = {_name_in(parent, child): n for n, child in enumerate(self._children[parent])}
        return sorted(together, key=lambda names: order[names[0]])

    def _shape(self, name: str) -> int:
        if name not in self._shapes:
            inner = tuple((_name_in(name, one), self._shape(one)) for one in self._children[name])
            shape = (self.types.get(name), inner)
            self._shapes[name] = self._distinct.setdefault(shape, len(self._distinct))
        return self._shapes[name]


def _name_in(parent: str, child: str) -> str:
    return child[len(parent) + 1 :] if parent else child


def _title(copies: Sequence[str]) -> str:
    """As in `0–23`, `expert_0–63` or `1, 3, … 11`."""
    if len(copies) == 1:
        return copies[0]
    stem = re.sub(r"\d+$", "", copies[0])
    numbers = [int(name.removeprefix(stem)) for name in copies]
    if numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return f"{stem}{numbers[0]}–{numbers[-1]}"
    listed = numbers if len(numbers) <= 3 else [*numbers[:2], f"… {numbers[-1]}"]
    return stem + ", ".join(map(str, listed))
