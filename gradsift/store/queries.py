"""Queries. Each sees one snapshot, so a run that is being written reads as a whole."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
import sqlalchemy as sa

from gradsift import statistics
from gradsift.errors import EmptyStoreError, StoreError, UnknownRunError
from gradsift.records import (
    ACTIVATIONS,
    DEAD_AFTER,
    FORWARD_PASS,
    FP16_RANGE,
    HEADS,
    LOSS,
    MAGNITUDE_BINS,
    MEMORY,
    SATURATED_AFTER,
    SAVED_ABOVE,
    TIMINGS,
    UPDATE_TIMES,
    ZERO_ROWS,
    Kernel,
    Memory,
    Metric,
    RunData,
    RunInfo,
    RunKind,
    Series,
    Skip,
    Status,
    Step,
    Trial,
)
from gradsift.store import schema
from gradsift.store.arrays import unpack_flags, unpack_probe, unpack_series
from gradsift.store.database import FIRST_RUN, is_absent, reading
from gradsift.store.documents import EVENTS, GRAPH, MODEL, THINNING, TRIAL, UNFINISHED_START
from gradsift.store.liveness import is_lost
from gradsift.store.location import Database

IS_FINISHED_TRIAL = ~schema.trials.c.body.startswith(UNFINISHED_START)


def list_runs(path: Database) -> list[RunInfo]:
    """Every run, oldest first."""
    with reading(path) as connection:
        return _runs(connection)


def run_versions(path: Database) -> dict[RunInfo, Hashable]:
    """Every run, oldest first, each with a value that changes whenever its stored data does.

    A database that does not exist yet has no runs.
    """
    if is_absent(path):
        return {}
    try:
        with reading(path) as connection:
            trials = connection.scalar(sa.select(sa.func.count()).where(IS_FINISHED_TRIAL))
            heartbeats = connection.scalars(
                sa.select(schema.runs.c.heartbeat).order_by(schema.runs.c.id)
            )
            pairs = zip(_runs(connection), heartbeats.all(), strict=True)
            return {info: (info, heartbeat, trials) for info, heartbeat in pairs}
    except EmptyStoreError:
        return {}


def read_run(
    path: Database,
    run: int | str | None = None,
    *,
    prefer: RunKind | None = None,
    known: RunData | None = None,
) -> RunData:
    """A run by id or name. With neither: the latest, of the preferred kind if there is one.

    Given an earlier reading of the same run as `known`, it reads only the steps since.
    """
    with reading(path) as connection:
        info = find_run(_runs(connection), run, prefer, path)
        # The file may have been replaced by one that has another run under this id.
        same = known and (known.info.id, known.info.started) == (info.id, info.started)
        try:
            if known and same and 0 < known.info.steps <= info.steps:
                new = _read(connection, info, known)
                if _widths(new) == _widths(known) and new.thinning == known.thinning:
                    return _extended(known, new)
            return _read(connection, info, None)
        except (KeyError, TypeError, ValueError):
            raise StoreError(
                f"Run {info.id} in {path} is damaged. Remove it with `gradsift delete {info.id}`."
            ) from None


def _runs(connection: sa.Connection) -> list[RunInfo]:
    return [
        RunInfo(
            id=row.id,
            name=row.name,
            kind=row.kind,
            status=_status(row),
            steps=row.steps,
            planned_steps=row.planned_steps,
            model=row.model,
            device=row.device,
            detail=row.detail,
            started=datetime.fromtimestamp(row.started, UTC).isoformat(timespec="seconds"),
            notes=tuple(row.notes),
            writer_ms=row.writer_ms,
        )
        for row in connection.execute(sa.select(schema.runs).order_by(schema.runs.c.id))
    ]


def _status(row: Any) -> Status:
    lost = row.status == "running" and is_lost(row.host, row.pid, row.heartbeat)
    return "lost" if lost else row.status


def find_run(
    runs: list[RunInfo], run: int | str | None, prefer: RunKind | None, path: Database
) -> RunInfo:
    """The run with that id, or the latest with that name. `path` is only for the error."""
    if not runs:
        raise UnknownRunError(f"{path} holds no runs yet. {FIRST_RUN}")
    if run is None:
        return ([info for info in runs if info.kind == prefer] or runs)[-1]
    for info in reversed(runs):
        if str(run) in (str(info.id), info.name):
            return info
    latest = ", ".join(f"{info.id} ({info.name})" for info in runs[:-4:-1])
    raise UnknownRunError(
        f"{path} has no run {run!r}. The latest are {latest}; `gradsift runs` lists them all."
    )


def _read(connection: sa.Connection, info: RunInfo, known: RunData | None) -> RunData:
    def rows(table: sa.Table, *fields: str) -> Sequence[Any]:
        columns = [table.c[field] for field in fields] or table.c
        query = sa.select(*columns).where(table.c.run_id == info.id).order_by(*table.primary_key)
        step = table.c.get("step", table.c.get("first_step"))
        if known is not None and step is not None:
            # A step's logged values may be stored after it.
            query = query.where(step > known.steps[-1].step - (table is schema.metrics))
        return connection.execute(query).all()

    documents = {row.name: row.body for row in rows(schema.documents)}
    model = MODEL.validate_json(documents["model"])
    series = {one.name: Series.empty(len(model.parameters)) for one in statistics.stored()}
    by_module = (*TIMINGS, *HEADS, *ACTIVATIONS, DEAD_AFTER, SATURATED_AFTER, FP16_RANGE)
    series |= dict.fromkeys((*by_module, ZERO_ROWS), Series.empty(len(model.modules)))
    series[SAVED_ABOVE] = Series.empty(len(model.parameters))
    series[MEMORY] = Series.empty(len(dataclasses.fields(Memory)))
    series[UPDATE_TIMES] = Series.empty(len(model.optimizer_names))
    series["histogram"] = Series.empty(len(model.parameters) * MAGNITUDE_BINS)
    series |= dict.fromkeys((LOSS, FORWARD_PASS), Series.empty(1))
    for name, chunks in itertools.groupby(rows(schema.series), lambda row: row.name):
        width = series[name].values.shape[1] if name in series else None
        series[name] = unpack_series(list(chunks), width)
    logged: dict[tuple[int, str], list[float]] = {}
    for step, name, value in rows(schema.metrics, *Metric._fields):
        logged.setdefault((step, name), []).append(math.nan if value is None else value)
    # A policy skips the same few sets of modules again and again.
    flags = functools.cache(lambda packed: unpack_flags(packed, len(model.modules)))
    return RunData(
        info=info,
        model=model,
        steps=list(map(Step._make, rows(schema.steps, *Step._fields))),
        series=series,
        graph=GRAPH.validate_json(documents["graph"]) if "graph" in documents else None,
        kernels=list(map(Kernel._make, rows(schema.kernels, *Kernel._fields))),
        metrics=[Metric(*key, sum(values) / len(values)) for key, values in logged.items()],
        skips=[
            Skip(step, rule, flags(modules))
            for step, rule, modules in rows(schema.skips, *Skip._fields)
        ],
        policy=documents.get("policy"),
        trials=_trials_of(connection, info.id),
        probes=[unpack_probe(row) for row in rows(schema.probes)],
        last_logged={key: values[-1] for key, values in logged.items() if len(values) > 1},
        events=EVENTS.validate_json(documents.get("events", "{}")).events,
        thinning=THINNING.validate_json(documents.get("thinning", "null")),
    )


def _trials_of(connection: sa.Connection, run: int) -> list[Trial]:
    # The text is searched, because a trial may hold NaN, which PostgreSQL's JSON functions refuse.
    # A score is stored as [run,value]. A summary could match too, hence the check afterwards.
    body = schema.trials.c.body
    mentions_run = body.contains(f"[{run},") | body.contains(f'"source":{run},')
    query = sa.select(body).where(mentions_run, IS_FINISHED_TRIAL)
    stored = connection.scalars(query.order_by(schema.trials.c.id))
    return [trial for trial in map(TRIAL.validate_json, stored) if trial.involves(run)]


def _widths(data: RunData) -> tuple[int, int]:
    """They grow when modules or parameters join the model in mid-run."""
    return len(data.model.parameters), len(data.model.modules)


def _extended(known: RunData, new: RunData) -> RunData:
    def joined(one: Series, other: Series) -> Series:
        parts = ((getattr(one, f.name), getattr(other, f.name)) for f in dataclasses.fields(Series))
        return Series(*map(np.concatenate, parts)) if len(other.steps) else one

    complete = [metric for metric in known.metrics if metric.step < known.steps[-1].step]
    return dataclasses.replace(
        new,
        steps=[*known.steps, *new.steps],
        series={
            name: joined(known.series.get(name, Series.empty(one.values.shape[1])), one)
            for name, one in new.series.items()
        },
        kernels=[*known.kernels, *new.kernels],
        metrics=[*complete, *new.metrics],
        skips=[*known.skips, *new.skips],
        probes=[*known.probes, *new.probes],
        last_logged={**known.last_logged, **new.last_logged},
    )
