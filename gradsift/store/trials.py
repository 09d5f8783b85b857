"""The trials in a database, and how far the unfinished ones have got."""

from __future__ import annotations

import time
from typing import Literal, NamedTuple

import sqlalchemy as sa

from gradsift.errors import StoreError
from gradsift.records import Trial, UnfinishedTrial
from gradsift.store import documents, schema
from gradsift.store.database import reading, writing
from gradsift.store.documents import TRIAL, UNFINISHED, UNFINISHED_START
from gradsift.store.liveness import is_lost
from gradsift.store.location import Database
from gradsift.store.queries import IS_FINISHED_TRIAL

#: A "silent" trial may have been killed on another machine, or be loading data or evaluating.
TrialState = Literal["running", "silent", "stopped", "lost"]


class Trials(NamedTuple):
    """All the stored trials, oldest first."""

    finished: list[Trial]
    unfinished: list[tuple[UnfinishedTrial, TrialState]]


def list_trials(path: Database) -> Trials:
    query = sa.select(schema.trials.c.body).order_by(schema.trials.c.id)
    with reading(path) as connection:
        try:
            finished = map(TRIAL.validate_json, connection.scalars(query.where(IS_FINISHED_TRIAL)))
            others = map(
                UNFINISHED.validate_json, connection.scalars(query.where(~IS_FINISHED_TRIAL))
            )
            return Trials(list(finished), [(one, _state(connection, one)) for one in others])
        except ValueError:
            raise StoreError(f"A trial's record in {path} is damaged. Use another --db.") from None


def save_unfinished(path: Database, key: str, trial: UnfinishedTrial | None) -> None:
    """Replace what is stored under this key, which is made of letters and digits."""
    stored = schema.trials.c.body.startswith(f'{UNFINISHED_START}"{key}"')
    with writing(path) as connection:
        connection.execute(sa.delete(schema.trials).where(stored))
        if trial is not None:
            connection.execute(sa.insert(schema.trials), {"body": documents.dump(trial)})


def _state(connection: sa.Connection, trial: UnfinishedTrial) -> TrialState:
    if trial.stopped is not None:
        return "stopped"
    if is_lost(trial.host, trial.pid, time.time()):
        return "lost"
    # The trial itself writes only between runs. In a run, that run's heartbeat stands for it.
    runs = schema.runs.c
    query = sa.select(sa.func.max(runs.heartbeat)).where(runs.id.in_(trial.run_ids()))
    heard = max(trial.updated, connection.scalar(query) or 0.0)
    return "silent" if is_lost(trial.host, trial.pid, heard) else "running"
