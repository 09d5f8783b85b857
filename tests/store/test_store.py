import dataclasses
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

import gradsift
from gradsift import GradsiftError
from gradsift.records import Graph, Metric, Score, Step, StepRecord, Trial
from gradsift.store import delete_run, list_runs, queries, read_run, save_trial
from tests import zoo
from tests.store.runs import LONG_S, finish, record, sql, stored, writer


def test_metrics_keep_nan_and_infinity(db):
    opened = writer(db)
    for step, value in enumerate([math.nan, math.inf, -math.inf]):
        opened.put(Metric(step, "loss", value))
    finish(opened)
    np.testing.assert_array_equal(
        [m.value for m in read_run(db).metrics], [np.nan, np.inf, -np.inf]
    )


def test_a_diverged_run_keeps_its_nan(db):
    opened, step = writer(db), Step(0, 1.0, 0.1, 0.2, lr=math.inf, norm_before_clip=math.nan)
    opened.put(StepRecord(step))
    opened.put(Graph((), 1.0, 1.0, 1, effects={"a": math.nan}))
    finish(opened)
    data = read_run(db)
    assert math.isnan(data.steps[0].norm_before_clip) and math.isnan(data.graph.effects["a"])
    assert (data.steps[0].lr, data.steps[0].data_ms) == (math.inf, None)


def test_a_run_is_picked_by_id_or_by_its_latest_name(db):
    hostile = "x'); DROP TABLE runs; --"
    for name in ("a", hostile, "a", "b"):
        stored(db, name)
    assert [read_run(db, run).info.id for run in (None, 1, "1", "a", hostile)] == [4, 1, 1, 3, 2]
    with pytest.raises(GradsiftError, match=r"no run 'c'.*4 \(b\).*gradsift runs"):
        read_run(db, "c")


def test_delete_removes_one_finished_run_and_its_id_is_not_used_again(db):
    stored(db)
    running = writer(db)
    with pytest.raises(GradsiftError, match="still running"):
        delete_run(db, running.id)
    running.put(record(0))
    finish(running)
    delete_run(db, running.id)
    for table in ("steps", "series", "documents"):
        assert sql(db, f"SELECT DISTINCT run_id FROM {table}") == [(1,)]
    assert stored(db) == 3


def test_reading_a_run_parses_only_its_own_trials(db, monkeypatch):
    def trial(source=None, summary="", **groups):
        scores = {
            name: tuple(Score(run, 1.0) for run in groups.get(name, [31]))
            for name in ("baselines", "runs", "controls")
        }
        return Trial('{"source":1,"run":1}', source, 1, "loss", "min", 1, **scores, summary=summary)

    def read():
        with monkeypatch.context() as patch:
            patch.setattr(queries, "TRIAL", parser := Mock(wraps=queries.TRIAL))
            return read_run(db, 1).trials, parser.validate_json.call_count

    stored(db)
    own = [trial(source=1), trial(baselines=[1]), trial(runs=[7, 1]), trial(controls=[1, 7])]
    for one in (trial(), *own, trial(source=11), trial(runs=[10, 11, 21])):
        save_trial(db, one)
    assert read() == (own, len(own))
    save_trial(db, trial(summary="[[1,1.0]]"))
    assert read()[0] == own


def test_a_run_with_no_heartbeat_is_lost(db):
    stored(db)
    sql(db, "UPDATE runs SET status = 'running', host = 'elsewhere'")
    assert list_runs(db)[0].status == "running"
    sql(db, "UPDATE runs SET heartbeat = heartbeat - 1000")
    assert list_runs(db)[0].status == "lost"


def test_writers_can_start_on_a_new_database_at_once(db, monkeypatch):
    monkeypatch.setattr("gradsift.store.writer.thread._MAX_WAIT_S", LONG_S)
    together = threading.Barrier(6)

    def start(_):
        together.wait()
        return stored(db)

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(start, range(6))) == [1, 2, 3, 4, 5, 6]
    assert [run.steps for run in list_runs(db)] == [3] * 6


def test_a_live_run_that_is_read_in_parts_equals_one_read_whole(db, monkeypatch):
    monkeypatch.setattr("gradsift.store.writer.thread._COMMIT_EVERY_S", 1000)
    case, model, optimizer = zoo.start("resnet")
    path, known = db, None
    with gradsift.profile(model, optimizer, db=db) as run:
        for steps in (0, 1, 3, 0, 9):
            zoo.train(case, model, optimizer, steps, run)
            run.log(loss=1.0)  # Late, for a step that may have been read already.
            assert run._writer.flush(LONG_S)
            earlier, known, whole = known, read_run(path, known=known), read_run(path)
            np.testing.assert_equal(dataclasses.asdict(known), dataclasses.asdict(whole))
    assert known.steps[0] is earlier.steps[0]
    assert len(known.probes) == 1
