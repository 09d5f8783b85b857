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
    "type": lambda model, layer: model.type_of(layer),
}


def groups(model: Model, layers: Iterable[str], by: str) -> dict[str, list[str]]:
    """In the order of their first layers."""
    found: dict[str, list[str]] = {}
    for layer in layers:
        found.setdefault(GROUPINGS[by](model, layer), []).append(layer)
    return found
