"""What `profile` returns for training that it cannot follow."""

from __future__ import annotations

from typing import Self, SupportsFloat


class IdleRun:
    """Has a run's public methods, so that the user's loop goes on, and stores nothing."""

    id = 0

    def __init__(self, name: str | None) -> None:
        self.name = name or ""

    def log(self, **metrics: SupportsFloat) -> None:
        pass

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass
