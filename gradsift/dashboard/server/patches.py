"""Turns the difference between what a browser shows and what it should show into a Dash patch."""

from __future__ import annotations

from typing import Any

from dash import Patch, no_update
from dash.development.base_component import Component


def plain(value: Any) -> Any:
    """Components as the data that is sent for them, which can be compared."""
    if isinstance(value, Component):
        sent = value.to_plotly_json()
        return sent | {"props": {name: plain(prop) for name, prop in sent["props"].items()}}
    return [plain(item) for item in value] if isinstance(value, list) else value


def update(kind: str, old: Any, new: Any) -> Any:
    """`old` is None if it is not known."""
    if kind == "text":
        return no_update if plain(old) == plain(new) else new
    if old == new:
        return no_update
    if kind == "chart" and old and old["layout"]["uirevision"] != new["layout"]["uirevision"]:
        return new
    if not _grew(old, new):
        return new
    patch = Patch()
    _describe(patch, old, new)
    return patch


def _grew(old: Any, new: Any) -> bool:
    """Whether `new` is best told as changes to `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys()
    if not (isinstance(old, list) and isinstance(new, list) and 0 < len(old) <= len(new)):
        return False
    pairs = list(zip(old, new, strict=False))
    if isinstance(old[0], dict | list):
        return all(one == other or _grew(one, other) for one, other in pairs)
    # An operation weighs as much as ten numbers.
    return sum(one != other for one, other in pairs) <= max(1, len(old) // 10)


def _describe(patch: Any, old: Any, new: Any) -> None:
    for key in old if isinstance(old, dict) else range(len(old)):
        if old[key] != new[key]:
            if _grew(old[key], new[key]):
                _describe(patch[key], old[key], new[key])
            else:
                patch[key] = new[key]
    if isinstance(old, list) and len(new) > len(old):
        patch.extend(new[len(old) :])
