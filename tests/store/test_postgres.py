"""What is special to a server. `test_store.py` has the contract that it shares with SQLite."""

import contextlib
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import gradsift
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import router
from gradsift.dashboard.server.asgi import create_app
from gradsift.dashboard.server.patches import plain
from gradsift.dashboard.ui.links import Links
from gradsift.store import list_runs, locate
from tests import zoo
from tests.faults.outages import quick_writers, train_through
from tests.store.runs import connected, finish, put, steps_of, stored, writer


@pytest.mark.postgres
def test_the_whole_loop_on_a_server_never_shows_its_password(postgres, policy, capsys):
    url = postgres.new_database()
    empty = router.draw(RunCache(locate(url)), Links(), "/")
    assert empty.title == "No runs yet"

    def train(steps, seed, attach):
        case, model, optimizer = zoo.start("pre_ln", seed)
        with attach(model, optimizer) as run:
            zoo.train(case, model, optimizer, steps, run)
        return {"score": seed}

    train(22, 0, lambda *pair: gradsift.profile(*pair, db=url))
    chosen = policy({"kind": "freeze", "layers": "tokens"})
    gradsift.trial(train, chosen, total_steps=6, metric="score", seeds=1, db=url)
    client = TestClient(create_app(locate(url)), base_url="http://localhost")
    # The baseline is its own control if the policy was no faster.
    assert client.get("/api/compare?a=2&b=3").json()["control"]["id"] in (2, 4)
    command = [sys.executable, "-m", "gradsift", "recommend", "-o", "policy.yaml", "--db", url]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    missing = client.get("/api/runs/99").text
    assert "postgresql://tester@127.0.0.1" in missing
    texts = [plain(empty.content), capsys.readouterr(), printed.stdout, printed.stderr, missing]
    assert "s3cr" not in f"{texts} {Path('policy.yaml').read_text()}"


@pytest.mark.postgres
def test_a_failed_login_names_the_cause_and_not_the_password(postgres):
    url = postgres.new_database()
    for wrong in (
        url.replace("s3cr", "s3crX"),
        url.replace(":s3cr%40t%2Fpw", "") + "?password=s3cr",
    ):
        with pytest.raises(gradsift.GradsiftError, match="authentication failed") as caught:
            gradsift.load(wrong)
        assert "s3cr" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:s3cr@t@127.0.0.1/runs",
        "postgresql://me:a@b/s3cr@127.0.0.1/runs",
        "postgresql://me:s3cr/runs",
        Path("postgresql://me:s3cr@127.0.0.1/runs"),
        "mysql://me:s3cr@127.0.0.1/runs",
    ],
)
def test_a_url_that_cannot_be_used_is_not_repeated(url):
    with pytest.raises(gradsift.GradsiftError, match="postgresql://USER@HOST/NAME") as caught:
        locate(url)
    assert "s3cr" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.postgres
@pytest.mark.parametrize("from_the_start", [False, True])
def test_training_goes_on_while_the_server_restarts(postgres, from_the_start):
    db = locate(postgres.new_database())
    stored(db)
    warning = train_through(lambda _: postgres.stopped(), db, from_the_start)
    assert "Training goes on" in warning and "s3cr" not in warning
    assert [run.id for run in list_runs(db)] == [1, 2]


@pytest.mark.postgres
def test_training_goes_on_while_another_session_holds_the_lock(postgres):
    @contextlib.contextmanager
    def locked(db):
        with connected(db) as connection:
            connection.exec_driver_sql("LOCK TABLE runs IN EXCLUSIVE MODE")
            yield

    assert "locked by another session" in train_through(locked, locate(postgres.new_database()))


@pytest.mark.postgres
def test_a_first_run_waits_for_a_server_that_says_it_is_restarting(postgres):
    db = locate(postgres.new_database())
    with quick_writers() as caught:
        with postgres.shutting_down():
            opened = writer(db)
            put(opened, range(3))
        finish(opened)
    assert ["shutting down" in str(warning.message) for warning in caught] == [True]
    assert steps_of(db) == [0, 1, 2]


@pytest.mark.postgres
def test_an_address_that_never_worked_is_refused_at_the_start(postgres):
    url = postgres.new_database()
    for wrong, cause in ((url.replace("s3cr", "s3crX"), "authentication"), (f"{url}x", "exist")):
        with pytest.raises(gradsift.GradsiftError, match=cause):
            writer(locate(wrong))
    with postgres.stopped(), pytest.raises(gradsift.GradsiftError, match="server is running"):
        writer(locate(url))
