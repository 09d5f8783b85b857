"""`gradsift.load` and `gradsift.recommend`: the store joined to the advisor."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradsift import advisor, tables
from gradsift.errors import GradsiftError, whole_number
from gradsift.policy import Policy
from gradsift.records import RunData
from gradsift.store import Location, locate, read_run

if TYPE_CHECKING:
    import pandas as pd


class StoredRun:
    """A run as it stood when it was loaded."""

    def __init__(self, data: RunData) -> None:
        self._data = data
        self.id: int = data.info.id
        self.name: str = data.info.name
        self.status: str = data.info.status
        #: How many steps are stored.
        self.steps: int = data.info.steps

    def frame(self, table: str) -> pd.DataFrame:
        """A table, such as "gradients" or "steps". `docs/reference.md` lists them."""
        return tables.frame(self._data, table)

    def __repr__(self) -> str:
        return f"<gradsift run {self.id} {self.name!r}: {self.status}, {self.steps} steps>"


def load(db: Location = None, *, run: int | str | None = None) -> StoredRun:
    """Read a run, by id or name. The default is the latest."""
    return StoredRun(read_run(locate(db), run))


def recommend(
    db: Location = None, *, run: int | str | None = None, total_steps: int | None = None
) -> Policy:
    """The policy that a profile supports, with its predicted saving.

    It has no rules when skipping does not pay. A profile that is too short, or has no timings,
    raises `GradsiftError`.

    Args:
        db: A path or an SQLite URL. The default is `GRADSIFT_DB`, or else `gradsift.db`.
        run: An id or a name. The default is the latest profile.
        total_steps: The length of the run that the prediction is for.
    """
    return advise(db, run, total_steps)[0]


def advise(db: Location, run: int | str | None, total_steps: int | None) -> tuple[Policy, str]:
    """The recommended policy, and the verdict that goes with it."""
    if total_steps is not None:
        total_steps = whole_number("total_steps", total_steps, 1)
    advice = advisor.recommend(read_run(locate(db), run, prefer="profile"), total_steps)
    if advice.policy is None:
        raise GradsiftError(advice.verdict)
    return advice.policy, advice.verdict
