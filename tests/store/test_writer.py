"""The writer's contract, on both kinds of store."""

import itertools
import math
import sys
import threading

import pytest
import sqlalchemy as sa

from gradsift import GradsiftError, GradsiftWarning
from gradsift.records import Metric
from gradsift.store import list_runs, read_run
from gradsift.store.writer import buffer, commits, thread
from tests.faults.outages import quick_writers
from tests.store.runs import LONG_S, finish, put, record, sql, steps_of, stored, until, writer


@pytest.fixture
def only_when_asked(monkeypatch):
    monkeypatch.setattr(thread, "_COMMIT_EVERY_S", 10 * LONG_S)
    monkeypatch.setattr(thread, "_MAX_WAIT_S", LONG_S)


def test_steps_are_stored_without_a_flush(db):
    opened = writer(db)
    put(opened, range(3))
    until(lambda: opened.stored)
    assert steps_of(db) == [0, 1, 2]
    finish(opened)


def test_flush_and_close_store_all_that_came_before(db, only_when_asked):
    threads = set(threading.enumerate())
    opened = writer(db)
    assert opened.stored
    opened.note("first")
    assert not opened.stored
    put(opened, range(2))
    assert opened.flush(LONG_S) and opened.stored
    assert (steps_of(db), list_runs(db)[0].notes) == ([0, 1], ("first",))
    opened.put(record(2))
    opened.close("interrupted")
    opened.close("finished")
    assert (steps_of(db), list_runs(db)[0].status) == ([0, 1, 2], "interrupted")
    opened.put(Metric(2, "score", 0.5))
    opened.note("late")
    assert read_run(db).metrics == [Metric(2, "score", 0.5)]
    assert list_runs(db)[0].notes == ("first", "late")
    until(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize("closing", [False, True])
def test_a_signal_handler_may_flush_or_close_at_any_line_of_a_put(file, only_when_asked, closing):
    """A trace function stands in for the handler: it too runs between any two lines."""
    for line in itertools.count():
        opened, lines, done = writer(file), itertools.count(), []

        def interrupt(frame, event, _, line=line, opened=opened, lines=lines, done=done):
            if event == "line" and next(lines) == line:
                if closing:
                    opened.close("interrupted")
                done.append(opened.stored if closing else opened.flush(LONG_S))
            return interrupt

        first, second, earlier = record(0), record(1), sys.gettrace()
        opened.put(first)
        sys.settrace(interrupt)
        try:
            opened.put(second)
            opened.note("noted")
        finally:
            sys.settrace(earlier)
        finish(opened)
        assert (steps_of(file), list_runs(file)[-1].notes) == ([0, 1], ("noted",))
        if not done:
            break
        assert done == [True]
    assert line > 10


def test_buffered_records_go_in_chunks_and_the_run_ends_with_the_last(
    db, only_when_asked, monkeypatch
):
    seen, commit = [], commits.Committer.commit

    def watched(*arguments):
        commit(*arguments)
        seen.extend(sql(db, "SELECT steps, status FROM runs"))

    opened = writer(db)
    monkeypatch.setattr(commits.Committer, "commit", watched)
    put(opened, range(1100))
    finish(opened)
    assert seen[:3] == [(500, "running"), (1000, "running"), (1100, "finished")]
    assert steps_of(db) == list(range(1100))


@pytest.mark.parametrize("lost", ["the first", "a later one"])
def test_a_commit_whose_answer_is_lost_is_not_stored_twice(db, monkeypatch, lost):
    stored(db)
    dialect = type(sa.create_engine(getattr(db, "url", "sqlite://")).dialect)
    commit, armed = dialect.do_commit, []

    def unanswered(self, connection):
        commit(self, connection)
        if armed and armed.pop():
            error = self.loaded_dbapi.OperationalError("the answer was lost")
            error.sqlite_errorname = "SQLITE_IOERR"
            raise error

    monkeypatch.setattr(dialect, "do_commit", unanswered)
    with quick_writers() as caught:
        thread._COMMIT_EVERY_S = 10 * LONG_S
        if lost == "the first":
            armed += [True, False]  # Looking the database over commits too.
        opened = writer(db)
        put(opened, range(3))
        opened.put(Metric(2, "loss", 1.0))
        if lost == "a later one":
            armed.append(True)
            opened.flush(0)
            until(lambda: caught)
        opened.put(record(3))
        finish(opened)
    assert ["answer was lost" in str(warning.message) for warning in caught] == [True]
    assert [(run.id, run.notes) for run in list_runs(db)] == [(1, ()), (2, ())]
    assert steps_of(db) == [0, 1, 2, 3]
    assert sql(db, "SELECT count(*) FROM metrics") == [(1,)]


def test_a_run_that_is_deleted_goes_on_as_a_new_one(db, only_when_asked):
    opened = writer(db)
    put(opened, range(3))
    assert opened.flush(LONG_S)
    sql(db, "DELETE FROM runs")
    with pytest.warns(GradsiftWarning, match="stored as run 2"):
        opened.put(record(3))
        finish(opened)
    assert (opened.id, steps_of(db)) == (2, [3])
    assert "Missing steps: 0 to 2." in read_run(db).info.notes[0]


def test_a_record_that_cannot_be_stored_costs_only_itself(db, only_when_asked):
    opened = writer(db)
    put(opened, [0, 1, 2, 1, 3])
    opened.put(Metric(3, "\ud800", 1.0))
    opened.put(Metric(3, object(), 1.0))
    opened.put(Metric(3, "loss", math.pi))
    opened.put(record(4))
    with pytest.warns(GradsiftWarning, match="a part of the run is not stored") as caught:
        finish(opened)
    data = read_run(db)
    assert (steps_of(db), data.metrics) == ([0, 1, 2, 3, 4], [Metric(3, "loss", math.pi)])
    assert (len(caught), len(data.info.notes), data.info.status) == (1, 2, "finished")


def test_many_lost_steps_make_one_short_note():
    lost = buffer.LostRecords()
    for step in range(1000):
        if step % 3:
            lost.add(record(step), "of this")
    (note,) = lost.notes()
    assert note.startswith("Missing steps: 1 to 2, 4 to 5,")
    assert note.endswith("22 to 23, some of 25 to 998. They were lost because of this.")


@pytest.mark.parametrize("name", ["", " ", "12", 12, "a\0b", "\udc80"], ids=ascii)
def test_a_name_that_cannot_be_used_makes_no_file(file, name):
    with pytest.raises(GradsiftError, match="cannot name a run"):
        writer(file, name)
    assert not file.exists()
