"""YAML as lists, dicts, text and None.

It works from the parser's events and never calls a constructor, so no file can build an object,
and the limits hold before anything is expanded.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from gradsift.policy.file.limits import MAX_DEPTH, MAX_SIZE, TOO_DEEP, TOO_LARGE
from gradsift.policy.file.problems import Place, shown, twice

QUOTE_STARS = 'put a name that starts with * in quotes: "*.norm"'

# libyaml, which PyYAML's wheels include, is faster and takes a tab between tokens.
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_NULLS = {"", "~", "null", "Null", "NULL"}
_MERGE = "<<"
_DIGITS = re.compile(r"[\d,]+")
_AFTER_COMMA = re.compile(r"\d[\d.e+-]* ?%?")


class Refused(Exception):
    """Well-formed YAML that cannot be a policy."""

    def __init__(self, text: str, event: yaml.Event) -> None:
        super().__init__(text)
        self.line = _line(event)


class _Node(NamedTuple):
    value: Any
    #: Its characters and its levels, with aliases written out.
    size: int
    height: int


def read_yaml(text: str) -> tuple[object, dict[Place, int]]:
    """The data, and the line of each key and each item."""
    reader = _Reader(yaml.parse(text, _PARSER))
    return reader.document(), reader.lines


def _line(event: Any) -> int:
    return event.start_mark.line + 1


class _Reader:
    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self.lines: dict[Place, int] = {}
        self._events = events
        self._anchors: dict[str, _Node] = {}
        self._size = 0

    def document(self) -> object:
        data = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                found = self._node(event, ()).value
                if data is not None and found is not None:
                    raise Refused("a second document starts here; remove it, or the ---", event)
                data = data if found is None else found
        return data

    def _node(self, event: Any, place: Place) -> _Node:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                alias = shown(f"*{event.anchor}")
                raise Refused(f"the alias {alias} has no anchor before it; {QUOTE_STARS}", event)
            return self._counted(self._anchors[event.anchor or ""], event, place)
        if event.tag is not None and event.tag not in _TAGS:
            tag = shown(event.tag.replace(_STANDARD, "!!"))
            raise Refused(f"the tag {tag} is not allowed; remove it, or put text in quotes", event)
        if isinstance(event, yaml.ScalarEvent):
            plain = event.implicit[0] or event.tag == f"{_STANDARD}null"
            value = None if plain and event.value in _NULLS else event.value
            node = self._counted(_Node(value, len(event.value) + 1, 0), event, place)
        else:
            before = self._size
            self._counted(_Node(None, 1, 1), event, place)
            read = self._mapping if isinstance(event, yaml.MappingStartEvent) else self._list
            inside, height = read(place)
            node = _Node(inside, self._size - before, height + 1)
        if event.anchor is not None:  # Only now, so that nothing can contain itself.
            self._anchors[event.anchor] = node
        return node

    def _counted(self, node: _Node, event: yaml.Event, place: Place) -> _Node:
        self._size += node.size
        if self._size > MAX_SIZE:
            raise Refused(f"with its aliases written out it is {TOO_LARGE}; use fewer", event)
        if len(place) + node.height > MAX_DEPTH:
            raise Refused(TOO_DEEP, event)
        return node

    def _items(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _list(self, place: Place) -> tuple[Any, int]:
        items, height = [], 0
        for index, event in enumerate(self._items()):
            self.lines[*place, index] = _line(event)
            node = self._node(event, (*place, index))
            items.append(node.value)
            height = max(height, node.height)
        return items, height

    def _mapping(self, place: Place) -> tuple[Any, int]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        height, number = 0, None
        for event in self._items():
            key = self._node(event, (*place, "")).value
            if not isinstance(key, str):
                raise Refused("a key must be a word, such as rate; check the braces", event)
            self.lines[*place, key] = _line(event)
            value, _, below = self._node(next(self._events), (*place, key))
            height = max(height, below)
            if number is not None and value is None and _AFTER_COMMA.fullmatch(key):
                # In braces, `rate: 0,3` parses as two keys. Rejoined, it gets the right advice.
                own[number] += f",{key}"
                continue
            if key in own:
                raise Refused(twice(key), event)
            own[key] = value
            number = key if isinstance(value, str) and _DIGITS.fullmatch(value) else None
            if key == _MERGE:
                merged = _merged(value, event)
        own.pop(_MERGE, None)
        return merged | own, height


def _merged(value: Any, event: yaml.Event) -> dict[str, Any]:
    """Of a list of mappings, the first wins."""
    sources = value if isinstance(value, list) else [value]
    if not all(isinstance(source, dict) for source in sources):
        raise Refused("<< takes the alias of a mapping, as in <<: *shared", event)
    return {key: item for source in reversed(sources) for key, item in source.items()}
