"""Layers in groups: by the numbered block that holds them, or by their class."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from gradsift.records import Model, ancestors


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


def in_execution_order(model: Model) -> list[str]:
    """Every module, each after those inside it.

    A run stores only its layers' order, so a module without weights follows the one that the model
    defines before it.
    """
    ends = {above: n for n, name in enumerate(model.modules) for above in ancestors(name)}
    places = {above: n for n, name in enumerate(model.layers) for above in ancestors(name)}
    defined = sorted(model.modules, key=lambda name: (ends[name], -len(name)))
    for before, name in zip([None, *defined], defined, strict=False):
        places.setdefault(name, -1 if before is None else places[before])
    return sorted(defined, key=places.__getitem__)


def numbered(layer: str) -> list[str]:
    """Its name once for each number in it, with a star for that number."""
    parts = layer.split(".")
    places = (place for place, part in enumerate(parts) if part.isdecimal())
    return [".".join([*parts[:place], "*", *parts[place + 1 :]]) for place in places]


def without_numbers(layer: str) -> str:
    """The name that a layer shares with its copies in repeated blocks and experts."""
    return re.sub(r"(?<![^._])\d+(?=\.)", "*", layer)
