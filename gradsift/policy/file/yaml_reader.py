"""Reads YAML as lists, dicts, text and None, with the line of each key and item.

PyYAML builds the tree of nodes. We convert it ourselves, because its constructors keep no lines,
allow repeated keys, and put no limit on what aliases expand to. ruamel.yaml lacks that limit too,
and refuses a tab at the end of a line.
"""

from __future__ import annotations

import re
from itertools import chain
from typing import Any

import yaml
from yaml.composer import Composer

from gradsift.policy.file.limits import MAX_DEPTH, MAX_SIZE, TOO_DEEP, TOO_LARGE
from gradsift.policy.file.problems import Place, repeated_key, shown

_STANDARD = "tag:yaml.org,2002:"
_NULL = f"{_STANDARD}null"
_NULLS = re.compile(r"(~|null|Null|NULL|)\Z")
_TAGS = {_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}


class UnsupportedYamlError(Exception):
    """Reports well-formed YAML that cannot be a policy, with its line."""

    def __init__(self, text: str, node_or_event: Any) -> None:
        super().__init__(text)
        self.line = node_or_event.start_mark.line + 1


class YamlReader(Composer, yaml.CBaseLoader):
    """Reads the YAML of one policy. Numbers stay text, and no tag can build an object."""

    def __init__(self, text: str) -> None:
        yaml.CBaseLoader.__init__(self, text)
        Composer.__init__(self)  # The composer in C cannot be extended.
        self.lines: dict[Place, int] = {}
        self._expanded_size: dict[yaml.Node, int] = {}

    def read(self) -> object:
        data = None
        while self.check_node():
            root: Any = self.get_node()
            found = self._convert(root, ())
            if data is not None and found is not None:
                text = "a second document starts here; remove it, or the ---"
                raise UnsupportedYamlError(text, root)
            data = data if found is None else found
        return data

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            return super().compose_node(parent, index)
        if event.tag is not None and event.tag not in _TAGS:
            tag = shown(event.tag.replace(_STANDARD, "!!"))
            text = f"the tag {tag} is not allowed; remove it, or put text in quotes"
            raise UnsupportedYamlError(text, event)
        # Set afterwards, an anchor can be defined again, and nothing can contain itself.
        anchor, event.anchor = event.anchor, None
        try:
            node = self.anchors[anchor] = super().compose_node(parent, index)
        except RecursionError:
            raise UnsupportedYamlError(TOO_DEEP, event) from None
        self._check_size(node)
        return node

    def _check_size(self, node: Any) -> None:
        parts = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        size = len(parts) if isinstance(parts, str) else sum(self._expanded_size[p] for p in parts)
        self._expanded_size[node] = size + 1
        if size >= MAX_SIZE:
            text = f"with its aliases written out it is {TOO_LARGE}; use fewer aliases"
            raise UnsupportedYamlError(text, node)

    def _convert(self, node: yaml.Node, place: Place) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _NULL and _NULLS.match(node.value) else node.value
        if len(place) >= MAX_DEPTH:
            raise UnsupportedYamlError(TOO_DEEP, node)
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, place)
        for index, item in enumerate(node.value):
            self.lines[*place, index] = item.start_mark.line + 1
        return [self._convert(item, (*place, index)) for index, item in enumerate(node.value)]

    def _convert_mapping(self, node: yaml.Node, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        number_key = None
        for key_node, value_node in node.value:
            key = self._convert(key_node, (*place, ""))
            if not isinstance(key, str):
                text = "a key must be a word, such as rate; check the braces"
                raise UnsupportedYamlError(text, key_node)
            self.lines[*place, key] = key_node.start_mark.line + 1
            value = self._convert(value_node, (*place, key))
            if number_key is not None and value is None and re.fullmatch(r"\d[\d.e+-]* ?%?", key):
                # In braces, `rate: 0,3` parses as two keys. Rejoined, it gets the right advice.
                own[number_key] += f",{key}"
                continue
            if key in own:
                raise UnsupportedYamlError(repeated_key(key), key_node)
            own[key] = value
            number_key = key if isinstance(value, str) and re.fullmatch(r"[\d,]+", value) else None
            if key == "<<":
                merged = _merged(value, key_node)
        own.pop("<<", None)
        return merged | own


YamlReader.add_implicit_resolver(_NULL, _NULLS, None)


def _merged(value: Any, key_node: yaml.Node) -> dict[str, Any]:
    """The first mapping of a list wins. In PyYAML 6.0.5, it loses to one that merges it."""
    sources = value if isinstance(value, list) else [value]
    if not all(isinstance(source, dict) for source in sources):
        raise UnsupportedYamlError("<< takes the alias of a mapping, as in <<: *shared", key_node)
    return {key: item for source in reversed(sources) for key, item in source.items()}
