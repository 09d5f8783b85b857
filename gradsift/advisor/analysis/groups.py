"""Layers in groups: by the numbered block that holds them, or by their class."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from gradsift.records import Model


def _block(model: Model, layer: str) -> str:
    """Its name up to the first number, as in `encoder.layer.3`."""
    found = re.match(r"(?:[^.]*\.)*?\d+(?=\.)", layer)
    return found[0] if found else layer


GROUPINGS: dict[str, Callable[[Model, str], str]] = {
    "layer": lambda model, layer: layer,
    "block": _block,
    "role": lambda model, layer: without_numbers(layer),
    "type": lambda model, layer: model.type_of(layer),
}


def groups(model: Model, layers: Iterable[str], by: str) -> dict[str, list[str]]:
    """In the order of their first layers."""
    found: dict[str, list[str]] = {}
    for layer in layers:
        found.setdefault(GROUPINGS[by](model, layer), []).append(layer)
    return found


def numbered(layer: str) -> list[str]:
    """Its name once for each number in it, with a star for that number."""
    parts = layer.split(".")
    places = (place for place, part in enumerate(parts) if part.isdecimal())
    return [".".join([*parts[:place], "*", *parts[place + 1 :]]) for place in places]


def without_numbers(layer: str) -> str:
    """The name that a layer shares with its copies in repeated blocks and experts."""
    return re.sub(r"(?<![^._])\d+(?=\.)", "*", layer)
