"""Saves a trial or deletes a run, each in a transaction of its own."""

from __future__ import annotations

import sqlalchemy as sa

from gradsift.errors import StoreError
from gradsift.records import RunInfo, Trial
from gradsift.store import documents, schema
from gradsift.store.database import writing
from gradsift.store.location import Database
from gradsift.store.queries import find_run, list_runs


def save_trial(path: Database, trial: Trial) -> None:
    with writing(path) as connection:
        connection.execute(sa.insert(schema.trials), {"body": documents.dump(trial)})


def delete_run(path: Database, run: int | str) -> RunInfo:
    info = find_run(list_runs(path), run, None, path)
    if info.status == "running":
        raise StoreError(
            f"Run {info.id} is still running. Stop it, or wait for it, then delete it."
        )
    with writing(path) as connection:
        connection.execute(sa.delete(schema.runs).where(schema.runs.c.id == info.id))
    return info
