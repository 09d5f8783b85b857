"""The tables. A change here needs a migration, and a new `REVISION`."""

from __future__ import annotations

import math
from collections.abc import Callable

import sqlalchemy as sa

REVISION = "0001"
#: Alembic's table, under a name that also marks a database as ours.
VERSION_TABLE = "gradsift_version"

metadata = sa.MetaData()


class _FloatWithNaN(sa.TypeDecorator[float]):
    """A column type for floats that may be NaN.

    SQLite turns NaN into NULL, which means not measured, so there we store the text "NaN".
    """

    impl = sa.Double
    cache_ok = True

    def bind_processor(self, dialect: sa.Dialect) -> Callable[[float | None], float | str | None]:
        nan = "NaN" if dialect.name == "sqlite" else math.nan
        return lambda value: None if value is None else nan if math.isnan(value) else float(value)

    def process_result_value(self, value: float | str | None, dialect: sa.Dialect) -> float | None:
        return None if value is None else float(value)


def _run_id() -> sa.Column[int]:
    return sa.Column("run_id", sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True)


runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("steps", sa.Integer, nullable=False),
    sa.Column("planned_steps", sa.BigInteger),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("device", sa.Text, nullable=False),
    sa.Column("detail", sa.Text),
    sa.Column("notes", sa.JSON, nullable=False),
    sa.Column("writer_ms", sa.Double, nullable=False),
    # Tells a writer whether a commit that got no answer went through.
    sa.Column("commits", sa.Integer, nullable=False),
    # Seconds since the epoch. With the host and the process, the heartbeat tells a lost run.
    sa.Column("started", sa.Double, nullable=False),
    sa.Column("heartbeat", sa.Double, nullable=False),
    sa.Column("host", sa.Text, nullable=False),
    sa.Column("pid", sa.Integer, nullable=False),
    # Policies name their source by id, so a deleted run's id is never used again.
    sqlite_autoincrement=True,
)

# A run's "model", "graph", "events", "thinning" and "policy", as JSON.
documents = sa.Table(
    "documents",
    metadata,
    _run_id(),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("body", sa.Text, nullable=False),
)

steps = sa.Table(
    "steps",
    metadata,
    _run_id(),
    sa.Column("step", sa.BigInteger, primary_key=True),
    sa.Column("wall_ms", sa.Double, nullable=False),
    sa.Column("overhead_ms", sa.Double, nullable=False),
    sa.Column("optimizer_ms", sa.Double, nullable=False),
    sa.Column("data_ms", sa.Double),
    sa.Column("lr", _FloatWithNaN),
    sa.Column("traced", sa.Boolean, nullable=False),
    sa.Column("eval_ms", sa.Double),
    sa.Column("backward_ms", sa.Double),
    sa.Column("unplaced_ms", sa.Double),
    sa.Column("clipped", sa.Boolean),
    sa.Column("norm_before_clip", _FloatWithNaN),
    sa.Column("page_faults", sa.BigInteger),
    sa.Column("system_share", sa.Double),
    sa.Column("held_by", sa.Text),
    sa.Column("communication_ms", sa.Double),
    sa.Column("slowest_rank", sa.Integer),
    sa.Column("lag_ms", sa.Double),
)

# One row holds one statistic for the steps of one commit; `arrays.py` has the encoding.
series = sa.Table(
    "series",
    metadata,
    _run_id(),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("first_step", sa.BigInteger, primary_key=True),
    sa.Column("width", sa.Integer, nullable=False),
    sa.Column("steps", sa.LargeBinary, nullable=False),
    sa.Column("measured", sa.LargeBinary, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

kernels = sa.Table(
    "kernels",
    metadata,
    _run_id(),
    sa.Column("step", sa.BigInteger, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("layer", sa.Text),
    sa.Column("kernel", sa.Text, nullable=False),
    sa.Column("calls", sa.Integer, nullable=False),
    sa.Column("total_ms", sa.Double, nullable=False),
    sa.Column("flops", sa.Double),
    sa.Column("bytes", sa.Double),
)

metrics = sa.Table(
    "metrics",
    metadata,
    _run_id(),
    # The order of logging: a name may be logged several times in one step.
    sa.Column("position", sa.BigInteger, primary_key=True),
    sa.Column("step", sa.BigInteger, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    # SQLite turns NaN into NULL. A metric always has a value, so NULL reads back as NaN.
    sa.Column("value", sa.Double),
)

skips = sa.Table(
    "skips",
    metadata,
    _run_id(),
    sa.Column("step", sa.BigInteger, primary_key=True),
    sa.Column("rule", sa.Text, primary_key=True),
    # A bit for each of the model's modules.
    sa.Column("modules", sa.LargeBinary, nullable=False),
)

probes = sa.Table(
    "probes",
    metadata,
    _run_id(),
    sa.Column("step", sa.BigInteger, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    # JSON, with all but the two arrays.
    sa.Column("body", sa.Text, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# As JSON. A trial outlives its runs, so it has no key into them.
trials = sa.Table(
    "trials",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("body", sa.Text, nullable=False),
)
