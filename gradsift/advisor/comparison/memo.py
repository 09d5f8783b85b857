"""Remembers what was worked out from a run, as the dashboard compares the same runs repeatedly."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

from gradsift.records import RunData

_T = TypeVar("_T")


def once_per_run(function: Callable[[RunData], _T]) -> Callable[[RunData], _T]:
    """Keeps each result for as long as its `RunData` lives, so a caller must not change it."""
    # By identity, as a `RunData` has no hash, and `functools.cache` would keep it alive.
    results: dict[int, _T] = {}

    @functools.wraps(function)
    def remembered(data: RunData) -> _T:
        if id(data) not in results:
            results[id(data)] = function(data)
            weakref.finalize(data, results.pop, id(data), None)
        return results[id(data)]

    return remembered
