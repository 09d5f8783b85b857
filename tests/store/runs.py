"""Small runs written straight to a store, and plain SQL to look at them."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import sqlalchemy as sa

from gradsift.records import Model, Parameter, Row, Step, StepRecord
from gradsift.store import Writer, read_run

MODEL = Model("Net", tuple(Parameter(name, 1, True) for name in "abc"), ("",), ("",))
#: For what must happen. Only a failing test waits this long.
LONG_S = 120


def writer(path, name=None):
    return Writer(path, kind="profile", name=name, model=MODEL, device="cpu", planned_steps=9)


def record(step, cells=(1.0, 2.0, 3.0)):
    row = Row(np.array(cells, dtype=float), np.array([cell is not None for cell in cells]))
    return StepRecord(Step(step, 1.0, 0.1, 0.2), {"grad_norm": row})


def put(opened, steps):
    for step in steps:
        opened.put(record(step))


def finish(opened):
    opened.close("finished")
    assert opened.flush(LONG_S)
    until(lambda: opened._thread.finished)


def stored(path, name=None, steps=3):
    opened = writer(path, name)
    put(opened, range(steps))
    finish(opened)
    return opened.id


def steps_of(db, run=None):
    data = read_run(db, run)
    steps = [step.step for step in data.steps]
    assert data.series["grad_norm"].steps.tolist() == steps
    assert data.info.steps == len(steps)
    return steps


def connected(db):
    url = f"sqlite:///{db}" if isinstance(db, Path) else db.url
    return sa.create_engine(url, poolclass=sa.NullPool).begin()


def sql(db, statement):
    with connected(db) as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def until(done):
    deadline = time.monotonic() + LONG_S
    while not done():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@contextlib.contextmanager
def other_program(file, script):
    """Another process runs some SQL, stays connected, and is killed at the end."""
    code = (
        "import sqlite3, sys; c = sqlite3.connect(sys.argv[1], 60, isolation_level=None); "
        "c.executescript(sys.argv[2]); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-I", "-c", code, file, script], **pipes) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()
