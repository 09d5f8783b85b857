"""Stands between our hooks and the user's loop."""

from __future__ import annotations

import inspect
import itertools
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class HookErrorHandler:
    """Keeps the first error of any hook that it wraps, for the run to act on when that is safe.

    A run cannot take its hooks off from just anywhere, such as the middle of a backward pass.
    """

    def __init__(self) -> None:
        self.error: Exception | None = None
        #: Whether an error also goes on into the user's loop.
        self.strict = True
        #: What takes off each passing hook that is on now. An error may lose its owner.
        self.removers: set[Callable[[], None]] = set()

    def remove_all(self) -> None:
        while self.removers:
            self.removers.pop()()

    def wrap(self, hook: Callable[_P, _T]) -> Callable[_P, _T | None]:
        def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
            try:
                return hook(*args, **kwargs)
            except Exception as error:
                reraise_if_users(error)
                self.error = self.error or error
                if self.strict:
                    raise
                return None

        return wrapped


def from_signal_handler(error: BaseException) -> bool:
    """A handler is known by its argument: it is passed the frame that it interrupted."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, called in itertools.pairwise(frames):
        names, rest, _, values = inspect.getargvalues(called)
        more = values.get(rest or "")
        given = [*map(values.get, names), *(more if isinstance(more, tuple) else ())]
        if any(value is caller for value in given):
            return True
    return False


def reraise_if_users(error: Exception) -> None:
    """What the user's signal handler raises, such as a timeout, may surface inside our code."""
    if from_signal_handler(error):
        raise error
