"""An SQLite store under real faults. `tests/store/test_postgres.py` has a server's."""

import contextlib
import gc
import os
import re
import sqlite3
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa
from fastapi.testclient import TestClient

import gradsift
from gradsift import advisor
from gradsift.dashboard.pages import RUN_PAGES
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import router
from gradsift.dashboard.server.asgi import create_app
from gradsift.dashboard.server.patches import plain
from gradsift.dashboard.ui.links import Links
from gradsift.store import list_runs, read_run
from gradsift.store.backends import forks
from gradsift.store.writer import buffer
from gradsift.tables import TABLE_NAMES
from tests import zoo
from tests.faults import outages, processes
from tests.faults.outages import quick_writers
from tests.forking import FORKED_PYTHON
from tests.store.runs import LONG_S, finish, put, record, sql, steps_of, stored, until, writer

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The faults are made on Linux.")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store/runs.db"


def test_kill_9_at_12_moments_breaks_no_promise():
    command = [FORKED_PYTHON, ROOT / "benchmarks/kills.py", "--moments", "12", "--at-once", "4"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    kills, kept = np.array(re.findall(r"(\d+) kills.* (\d+) steps kept", done.stdout), int).sum(0)
    assert kills == 12 and kept > 0


@pytest.mark.parametrize(
    ("outage", "from_the_start", "cause"),
    [
        (outages.disk_full, False, "free disk space"),
        (outages.disk_full, True, "free disk space"),
        (outages.read_only, False, "read-only"),
        (outages.folder_read_only, False, "read-only"),
        (outages.locked, False, "locked by another program"),
        (outages.locked, True, "locked by another program"),
        (outages.moved_away, False, "removed"),
    ],
)
def test_training_goes_on_as_it_was_and_is_stored_later(file, outage, from_the_start, cause):
    warning = processes.in_subprocess(outages.train_through, outage, file, from_the_start)
    assert "Training goes on" in warning and cause in warning and str(file) in warning
    assert sql(file, "PRAGMA integrity_check") == [("ok",)]
    assert [run.id for run in list_runs(file)] == [1]


def test_a_short_lock_is_no_outage(file, monkeypatch):
    monkeypatch.setattr("gradsift.store.writer.thread._MAX_WAIT_S", LONG_S)
    opened = writer(file)
    with outages.locked(file):
        put(opened, range(3))
        assert not opened.flush(0.5)
        until(lambda: opened._thread.failure)
    finish(opened)
    assert steps_of(file) == [0, 1, 2]


def test_memory_is_bounded_while_the_store_is_unavailable(file, monkeypatch):
    monkeypatch.setattr(buffer, "_MAX_BYTES", 2_000_000)
    with quick_writers() as caught:
        opened = writer(file)
        with outages.locked(file):
            until(lambda: caught)
            tracemalloc.start()
            try:
                put(opened, range(10_000))
                held, _ = tracemalloc.get_traced_memory()
            finally:
                tracemalloc.stop()
        assert opened.flush(LONG_S)
        opened.put(record(10_000))
        finish(opened)
    *kept, last = steps_of(file)
    assert 500_000 < held < 2_000_000
    assert (kept, last, len(caught)) == (list(range(len(kept))), 10_000, 1)
    assert f"Missing steps: {len(kept)} to 9999." in read_run(file).info.notes[0]


@pytest.mark.parametrize("applied", [False, True])
def test_missing_steps_are_shown_and_the_run_still_reads(file, monkeypatch, policy, applied):
    case, model, optimizer = zoo.start("pre_ln")
    with quick_writers() as caught:
        if applied:
            chosen = policy({"kind": "freeze", "layers": "tokens"})
            run = gradsift.apply(model, optimizer, chosen, db=file, total_steps=50)
        else:
            run = gradsift.profile(model, optimizer, db=file)
        with run:
            zoo.train(case, model, optimizer, 14, run)
            assert run._writer.flush(LONG_S)
            with outages.locked(file), monkeypatch.context() as tight:
                tight.setattr(buffer, "_MAX_BYTES", 1)
                zoo.train(case, model, optimizer, 16, run)
                until(lambda: caught)
            assert run._writer.flush(LONG_S)
            zoo.train(case, model, optimizer, 20, run)
        finish(run._writer)
    assert len(caught) == 1
    loaded = gradsift.load(file)
    tables = {name: loaded.frame(name) for name in TABLE_NAMES}
    assert tables["steps"]["step"].tolist() == [*range(15), *range(30, 50)]
    note = "Missing steps: 15 to 29."
    assert note in " ".join(advisor.report(read_run(file)).notes)
    pages = {slug: router.draw(RunCache(file), Links(), f"/runs/1/{slug}") for slug in RUN_PAGES}
    assert note in str(plain(pages[""].content))
    assert [slug for slug, page in pages.items() if page.title == "Nothing to show"] == []


AT_EXIT = """
import pathlib, sys, gradsift.store.writer.run_writer
from tests.store.runs import put, writer
file = pathlib.Path(sys.argv[1])
opened = writer(file, "mine")
aside = file.rename(file.with_name("aside.db"))
put(opened, range(4))
opened.close("finished")
assert not opened.stored
"""


@pytest.mark.parametrize("back", [True, False])
def test_at_exit_the_rest_is_stored_or_named(file, back):
    ending = "aside.rename(file)" if back else "gradsift.store.writer.run_writer._EXIT_WAIT_S = 0.2"
    command = [FORKED_PYTHON, "-c", AT_EXIT + ending, file]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=LONG_S)
    assert done.returncode == 0, done.stderr
    assert ("could not store steps 0 to 3 of the run mine" in done.stderr) == (not back)
    if back:
        assert (steps_of(file), list_runs(file)[0].status) == ([0, 1, 2, 3], "finished")


def _profile_together(db, together, number):
    case, model, optimizer = zoo.start("mlp", seed=number)
    together.wait(LONG_S)
    with gradsift.profile(model, optimizer, db=db, name=f"job-{number}", detail="light") as run:
        for _ in range(30):
            zoo.train(case, model, optimizer, 1, run)
            run.log(number=number)
            time.sleep(0.05)
    assert run._writer.flush(LONG_S)


def test_eight_processes_start_on_one_new_database_while_the_dashboard_reads(file):
    client = TestClient(create_app(file), base_url="http://localhost")
    with processes.pool(8) as pool, processes.CONTEXT.Manager() as manager:
        together = manager.Barrier(8)
        jobs = [pool.submit(_profile_together, file, together, number) for number in range(8)]
        seen = set()
        while not all(job.done() for job in jobs):
            for run in client.get("/api/runs").raise_for_status().json():
                client.get(f"/api/runs/{run['id']}/tables/gradients?limit=1").raise_for_status()
                seen.add(run["status"])
            time.sleep(0.005)
        for job in jobs:
            job.result()
    assert "running" in seen
    assert [(run.id, run.status) for run in list_runs(file)] == [
        (number + 1, "finished") for number in range(8)
    ]
    for number in range(8):
        assert steps_of(file, f"job-{number}") == list(range(30))
        metrics = read_run(file, f"job-{number}").metrics
        assert [m.value for m in metrics if m.name == "number"] == [number] * 30
    assert sql(file, "PRAGMA integrity_check") == [("ok",)]


def _forked(action):
    if (pid := os.fork()) == 0:
        code = 1
        with contextlib.suppress(BaseException):
            action()
            code = 0
        os._exit(code)
    return pid


def _is_open(file):
    return any(str(file) in os.path.realpath(one) for one in Path("/proc/self/fd").iterdir())


def _fork_while_writing(file):
    forks._WAIT_S = LONG_S

    def child():
        assert not _is_open(file)
        opened.put(record(-1))
        opened.close("failed")
        assert not opened.flush(LONG_S)
        with contextlib.closing(sqlite3.connect(":memory:")) as own:
            own.execute("CREATE TABLE samples (text)")

    with quick_writers() as caught:
        opened = writer(file)
        for first in range(0, 2000, 200):
            put(opened, range(first, first + 200))
            opened.flush(0.004 * (first % 3))
            assert os.waitpid(_forked(child), 0)[1] == 0
        finish(opened)
    assert not caught


def test_a_forked_child_inherits_no_connection_and_writes_nothing(file):
    processes.in_subprocess(_fork_while_writing, file)
    assert (steps_of(file), list_runs(file)[0].status) == (list(range(2000)), "finished")


def _fork_in_a_stuck_transaction(file):
    inside, go_on = threading.Event(), threading.Event()

    def stall(connection):
        inside.set()
        go_on.wait(LONG_S)

    opened = writer(file)
    sa.event.listen(sa.Engine, "commit", stall)
    put(opened, range(3))
    assert inside.wait(LONG_S)
    assert os.waitpid(_forked(lambda: opened.close("failed")), 0)[1] == 0
    go_on.set()
    finish(opened)


def test_a_fork_does_not_wait_for_a_stuck_writer(file):
    processes.in_subprocess(_fork_in_a_stuck_transaction, file)
    assert steps_of(file) == [0, 1, 2]


def _drop_a_connection(file):
    held = [sqlite3.connect(file, factory=forks.Connection)]

    def still_open():
        held.clear()
        gc.collect()
        return _is_open(file)

    def child():
        assert still_open()

    return os.waitpid(_forked(child), 0)[1] == 0, still_open()


def test_a_child_never_closes_a_connection_that_it_did_inherit(file):
    assert processes.in_subprocess(_drop_a_connection, file) == (True, False)


def _read_without_writing(file):
    with outages.read_only(file), outages.folder_read_only(file):
        with pytest.raises(PermissionError):
            file.with_name("probe").touch()
        with pytest.raises(gradsift.GradsiftError, match="read-only"):
            writer(file)
        return steps_of(file)


@pytest.mark.parametrize("copied", [(), ("-wal",), ("-wal", "-shm")])
def test_a_read_only_folder_is_read(file, tmp_path, copied):
    """Also a killed run's files, whose last steps are in the log alone."""
    source = tmp_path / "source.db"
    stored(source)
    opened = writer(source)
    put(opened, range(5))
    assert opened.flush(LONG_S)
    for ending in ("", *copied):
        subprocess.run(["cp", f"{source}{ending}", f"{file}{ending}"], check=True)
        Path(f"{file}{ending}").chmod(0o444)
    finish(opened)
    assert processes.in_subprocess(_read_without_writing, file) == list(range(5 if copied else 3))


def _read_then_write(file):
    with outages.read_only(file):
        assert steps_of(file) == [0, 1, 2]
    return stored(file)


def test_reading_a_read_only_file_does_not_lock_later_runs_out(file):
    stored(file)
    assert processes.in_subprocess(_read_then_write, file) == 2
