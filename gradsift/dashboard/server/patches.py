"""Turns the difference between what a browser shows and what it should show into a Dash patch.

Dash has no differ. Those of jsonpatch and dictdiffer describe an array whose values all changed
one value at a time, which for a heat map is four times the size of the array itself.
"""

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
    """What to send for one part: nothing, a patch or `new`. `old` is None if it is not known."""
    if kind == "text":
        return no_update if plain(old) == plain(new) else new
    if old == new:
        return no_update
    if kind == "chart" and old and old["layout"]["uirevision"] != new["layout"]["uirevision"]:
        return new
    if not _is_worth_patching(old, new):
        return new
    patch = Patch()
    _add_changes(patch, old, new)
    return patch


def _is_worth_patching(old: Any, new: Any) -> bool:
    """Whether sending the changes to `old` takes less than sending `new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys()
    if not (isinstance(old, list) and isinstance(new, list) and 0 < len(old) <= len(new)):
        return False
    pairs = list(zip(old, new, strict=False))
    if isinstance(old[0], dict | list):
        return all(one == other or _is_worth_patching(one, other) for one, other in pairs)
    # One operation of a patch takes as many bytes as ten numbers.
    return sum(one != other for one, other in pairs) <= max(1, len(old) // 10)


def _add_changes(patch: Any, old: Any, new: Any) -> None:
    for key in old if isinstance(old, dict) else range(len(old)):
        if old[key] != new[key]:
            if _is_worth_patching(old[key], new[key]):
                _add_changes(patch[key], old[key], new[key])
            else:
                patch[key] = new[key]
    if isinstance(old, list) and len(new) > len(old):
        patch.extend(new[len(old) :])
