"""Deletes the stored steps that a `Thinning` does not keep. Doing it twice changes nothing."""

from __future__ import annotations

import sqlalchemy as sa

from gradsift.records import Row, Thinning
from gradsift.store.arrays import pack_series, unpack_series
from gradsift.store.schema import metrics, series, steps

# A name with more values than this from as many steps before the stop on is thinned. So a loss
# that is logged in every step is, and an evaluation is not.
_LATEST = 1000


def thin(connection: sa.Connection, run: int, thinning: Thinning) -> None:
    old = steps.c.run_id == run, steps.c.step >= thinning.start, steps.c.step < thinning.stop
    stored = connection.scalars(sa.select(steps.c.step).where(*old))
    if gone := [{"gone": step} for step in stored if not thinning.keeps(step)]:
        connection.execute(
            sa.delete(steps).where(old[0], steps.c.step == sa.bindparam("gone")), gone
        )
        _thin_metrics(connection, run, thinning)
        names = connection.scalars(sa.select(series.c.name).filter_by(run_id=run).distinct())
        for name in names.all():
            _thin_series(connection, run, name, thinning)


def _thin_metrics(connection: sa.Connection, run: int, thinning: Thinning) -> None:
    ours = metrics.c.run_id == run
    frequent = (
        sa.select(metrics.c.name)
        .where(ours, metrics.c.step >= thinning.stop - _LATEST)
        .group_by(metrics.c.name)
        .having(sa.func.count() > _LATEST)
    )
    kept = sa.select(steps.c.step).where(steps.c.run_id == run)
    old = metrics.c.step >= thinning.start, metrics.c.step < thinning.stop
    unkept = metrics.c.step.not_in(kept)
    connection.execute(sa.delete(metrics).where(ours, *old, metrics.c.name.in_(frequent), unkept))


def _thin_series(connection: sa.Connection, run: int, name: str, thinning: Thinning) -> None:
    """The rows that hold the thinned steps become one."""
    ours, first_step = (series.c.run_id == run, series.c.name == name), series.c.first_step
    reaching_in = sa.select(sa.func.max(first_step)).where(*ours, first_step <= thinning.start)
    span = first_step >= (connection.scalar(reaching_in) or 0), first_step < thinning.stop
    chunks = connection.execute(sa.select(series).where(*ours, *span).order_by(first_step)).all()
    if not chunks:
        return
    whole = unpack_series(chunks)
    kept = {
        step: Row(values, measured)
        for step, values, measured in zip(
            whole.steps.tolist(), whole.values, whole.measured, strict=True
        )
        if thinning.keeps(step)
    }
    if len(kept) < len(whole.steps):
        connection.execute(sa.delete(series).where(*ours, *span))
    if 0 < len(kept) < len(whole.steps):
        row = pack_series([*kept], [*kept.values()])
        connection.execute(sa.insert(series), {"run_id": run, "name": name, **row})
