"""Errors and warnings. Each message names the cause and the fix."""

from __future__ import annotations

import contextlib
import numbers
import sys
import warnings


class GradsiftError(Exception):
    """The base of every error that gradsift raises on purpose."""


class PolicyError(GradsiftError):
    """Raised when a policy is malformed, or does not fit the model."""


class UnsupportedError(GradsiftError):
    """Raised when training is set up in a way that gradsift cannot follow. A profile only warns."""


class StoreError(GradsiftError):
    """Raised when a database cannot be used."""


class EmptyStoreError(StoreError):
    """Raised when a database has no tables yet."""


class UnknownRunError(StoreError):
    """Raised when no stored run has the given id or name."""


class GradsiftWarning(UserWarning):
    """Reports something that gradsift could not do, or did differently than asked."""


def warn(message: str) -> None:
    """Warn without ever raising: under `-W error` that would end the user's training."""
    try:
        warnings.warn(message, GradsiftWarning, stacklevel=2)
    except Exception:
        say(message)


def say(message: str) -> None:
    """Print on stderr, which may be closed or unable to encode the message."""
    with contextlib.suppress(Exception):
        print(f"gradsift: {message}", file=sys.stderr, flush=True)


def whole_number(name: str, value: object, minimum: int) -> int:
    """Check an argument that counts steps."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise GradsiftError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)
