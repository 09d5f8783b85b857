import csv
import io
import json
import math
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import gradsift
from gradsift.tables import TABLE_NAMES
from tests.command import cli


@pytest.fixture
def db(runs_db):
    return Path(shutil.copy(runs_db, "gradsift.db"))


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_runs_and_delete(db):
    assert "watched" in cli("runs")
    assert "Deleted run 2" in cli("delete", "baseline")
    listed = [
        (r["id"], r["name"], r["status"], r["steps"]) for r in strict_json(cli("runs", "--json"))
    ]
    assert listed == [(1, "watched", "finished", 40), (3, "faster", "finished", 40)]


def test_report(db):
    report = strict_json(cli("report", "--run", "watched", "--json"))
    assert report["verdict"] in cli("report", "--run", "1")
    assert "should save" in report["verdict"]
    assert [layer["layer"] for layer in report["layers"][:2]] == ["tokens", "positions"]
    assert "Guards held a rule back: warmup in 4" in cli("report")


def test_what_would_not_pay_gets_one_printed_line_and_the_json_keeps_the_rest(db):
    for text in (cli("report", "--run", "1"), cli("recommend", "-o", "policy.yaml")):
        assert [text.count(word) for word in ("Highway-BP", "(the magnitude rule)")] == [1, 1]
        assert "k =" not in text and "threshold" not in text
    assert "k =" not in Path("policy.yaml").read_text()
    report = strict_json(cli("report", "--run", "1", "--json"))
    assert "k =" in report["highway"]["sentence"] and len(report["thresholds"]) == 4


def test_recommend_writes_what_python_recommends_and_check_accepts_it(db):
    expected = gradsift.recommend(total_steps=500)
    for name in ("policy.yaml", "policy.json"):
        assert "should save" in cli("recommend", "-o", name, "--total-steps", "500")
        assert gradsift.Policy.load(name) == expected
        assert cli("check", name, "--run", "1") == Path("policy.yaml").read_text()


def test_recommend_takes_a_goal(db):
    for goal in ("careful", "fast"):
        assert "should save" in cli("recommend", "--goal", goal, "-o", f"{goal}.yaml")
        assert gradsift.Policy.load(f"{goal}.yaml") == gradsift.recommend(goal=goal)


def test_compare(db):
    found = strict_json(cli("compare", "baseline", "faster", "--json"))
    warm = gradsift.load(run=3).frame("steps")["wall_ms"][1:]
    assert found["b"]["seconds"] == pytest.approx(40 * warm.mean() / 1e3)
    assert (found["metric"], found["control"]) == ("loss", None)
    judged = strict_json(cli("compare", "2", "3", "--control", "1", "--json"))
    assert judged["control"]["id"] == 1 and judged["verdict"] is None
    assert "only a training loss" in judged["summary"]
    assert f"predicted {found['predicted_saving']:.1%}" in cli("compare", "2", "3")


@pytest.mark.parametrize("table", TABLE_NAMES)
def test_export_gives_the_same_tables_as_frame(db, table):
    run = "3" if table == "skips" else "1"
    frame = gradsift.load(run=run).frame(table)
    assert len(frame)
    cli("export", "--run", run, "--table", table, "-o", "out.json")
    from_json = pd.DataFrame(strict_json(Path("out.json").read_text()))
    pd.testing.assert_frame_equal(from_json.astype(frame.dtypes), frame, check_dtype=False)
    from_csv = pd.read_csv(io.StringIO(cli("export", "--run", run, "--table", table)))
    numbers = frame.select_dtypes("number")
    pd.testing.assert_frame_equal(from_csv[numbers.columns], numbers, check_dtype=False)


def test_names_stay_text_and_nan_stays_apart_from_empty():
    layer = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters())
    with gradsift.profile({"=1+1": layer}, optimizer, name="[bold]x[/]\x1b[2J"):
        layer(torch.tensor([math.nan])).sum().backward()
        optimizer.step()
    assert "[bold]x[/]?[2J" in cli("runs")
    [row] = csv.DictReader(io.StringIO(cli("export")))
    assert (row["layer"], row["grad_norm"], row["cosine"]) == ("'=1+1", "nan", "")
    [row] = strict_json(cli("export", "--format", "json"))
    assert (row["layer"], row["grad_norm"], row["cosine"]) == ("=1+1", "NaN", None)
    [finding] = strict_json(cli("report", "--json"))["findings"]
    assert (finding["kind"], finding["severity"], finding["layers"]) == (
        "nonfinite",
        "error",
        ["=1+1"],
    )


@pytest.mark.parametrize(
    "command", ["runs", "report", "recommend", "export", "compare 1 2", "delete 1", "dashboard"]
)
def test_a_missing_or_foreign_database(command, tmp_path):
    if command != "dashboard":  # It waits for the first run.
        assert "no database at" in cli(*command.split(), fails=True)
    assert list(tmp_path.iterdir()) == []
    with sqlite3.connect("theirs.db") as connection:
        connection.execute("CREATE TABLE notes (text)")
    connection.close()
    before = Path("theirs.db").read_bytes()
    assert "another program's" in cli(*command.split(), "--db", "theirs.db", fails=True)
    assert Path("theirs.db").read_bytes() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("report --run 9", "no run '9'"),
        ("compare 1 nope", "no run 'nope'"),
        ("compare 2 3 --metric accuracy", "They share loss"),
        ("recommend --goal quick", "careful"),
        ("delete 9", "no run '9'"),
        ("recommend --run faster", "needs a profile"),
        ("recommend -o mine.yaml", "--force"),
        ("recommend -o gradsift.db --force", "ends in .yaml"),
        ("recommend --total-steps 0", "--total-steps"),
        (f"recommend --total-steps {'9' * 400}", "--total-steps"),
        ("compare 2 3 --target nan", "must be a value of the metric"),
        (f"report --run {'9' * 30}", "no run '999"),
        (f"export -o {'x' * 300}.csv", "too long"),
        ("export -o loop --force", "not a regular file"),
        ("export -o ~nosuchuser/out.csv", "Cannot write ~nosuchuser/out.csv"),
        ("check ~nosuchuser/p.yaml", "no policy file at ~nosuchuser/p.yaml"),
        ("check gradsift.db", "ends in .yaml"),
        ("export -o mine.yaml", "--force"),
        ("export -o gradsift.db --force", "the database itself"),
        ("export -o . --force", "not a regular file"),
        ("export --table grads", "Choose from gradients"),
        ("check absent.yaml", "no policy file"),
        ("check broken.yaml", "broken.yaml, line 2"),
        ("check mine.yaml --run 1", "no layer is named 'stem'"),
    ],
)
def test_a_mistake_is_one_message_and_harms_no_file(db, command, message):
    Path("mine.yaml").write_text("format: 1\nrules: [{kind: freeze, layers: [stem]}]")
    Path("broken.yaml").write_text("format: 1\nrules: [}")
    Path("loop").symlink_to("loop")
    before = {path: path.read_bytes() for path in (db, Path("mine.yaml"))}
    assert message in cli(*command.split(), fails=True)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("~/my runs (2)/a?b#c%20 é荚", "home/my runs (2)/a?b#c%20 é荚"),
        ("~nosuchuser", "~nosuchuser"),
        ("[bold]100%s{0}", "[bold]100%s{0}"),
    ],
)
def test_a_path_is_taken_as_typed(db, monkeypatch, tmp_path, typed, meant):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path(meant).parent.mkdir(parents=True, exist_ok=True)
    assert f"Wrote {typed}.yaml." in cli("recommend", "-o", f"{typed}.yaml")
    assert cli("check", f"{typed}.yaml") == Path(f"{meant}.yaml").read_text()
    gradsift.Policy.load(f"{typed}.yaml").save(f"{typed}.json")
    assert strict_json(Path(f"{meant}.json").read_text())["rules"]
    cli("export", "-o", f"{typed}.csv")
    assert Path(f"{meant}.csv").read_text().startswith("step,")
    cli("report", "--html", f"{typed}.html")
    assert "faster" in Path(f"{meant}.html").read_text("utf-8")


def test_force_replaces_a_file(db):
    Path("policy.yaml").write_text("old")
    cli("recommend", "-o", "policy.yaml", "--force")
    assert gradsift.Policy.load("policy.yaml").rules


@pytest.mark.parametrize("command", ["dashboard", "demo"])
def test_a_port_in_use(db, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"Port {port} is in use" in cli(command, "--port", port, fails=True)
    assert gradsift.load().id == 3


def test_a_policy_prints_in_an_ascii_locale():
    Path("p.yaml").write_bytes("format: 1\nrules: [{kind: freeze, layers: tête}]".encode())
    command = [sys.executable, "-m", "gradsift", "check", "p.yaml"]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "tête".encode() in subprocess.check_output(command, env=env, timeout=120)


def test_browsing_does_not_load_torch(db):
    script = (
        "import sys, gradsift, gradsift.cli, gradsift.dashboard\n"
        "gradsift.load().frame('steps'); gradsift.recommend()\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
