"""What is special to SQLite: paths, side files, and files that are not ours."""

import os
import shutil
import urllib.parse
from pathlib import Path

import pytest

from gradsift import GradsiftError, GradsiftWarning
from gradsift.store import delete_run, list_runs, locate, read_run, run_versions, schema
from tests.store.runs import (
    LONG_S,
    contents,
    finish,
    other_program,
    put,
    sql,
    steps_of,
    stored,
    writer,
)

# With so small a cache, a transaction reaches the file long before its commit.
SPILL = (
    "PRAGMA journal_mode = DELETE; PRAGMA cache_size = 1; BEGIN; UPDATE runs SET id = id + 7; "
    "CREATE TABLE filler AS SELECT zeroblob(500000);"
)


def killed_after(script):
    def make(path):
        with other_program(path, script):
            pass

    return make


def foreign_with_log(path):
    sql(path, "PRAGMA journal_mode = WAL")
    sql(path, "CREATE TABLE runs (id)")


def ours_but(change):
    def make(path):
        stored(path)
        change(path)

    return make


def cut(size):
    return ours_but(lambda path: path.write_bytes(path.read_bytes()[:size]))


def versioned(change):
    return ours_but(lambda path: sql(path, change.format(schema.VERSION_TABLE)))


TABLE = "CREATE TABLE runs (id); INSERT INTO runs VALUES (1);"
REFUSED = {
    "tables": (killed_after(TABLE), "another program's database"),
    "a view": (killed_after("CREATE VIEW one AS SELECT 1"), "another program's database"),
    "an id": (killed_after("PRAGMA application_id = 7"), "another program's database"),
    "wal mode": (foreign_with_log, "another program's database"),
    "a log": (killed_after(f"PRAGMA journal_mode = WAL; {TABLE}"), "another program's database"),
    "a hot journal": (killed_after(TABLE + SPILL), "another program's database"),
    "text": (lambda path: path.write_text("step,loss\n" * 99), "not a gradsift database"),
    "one byte": (lambda path: path.write_text("x"), "not a gradsift database"),
    "newer": (versioned("UPDATE {} SET version_num = '9999'"), "newer gradsift"),
    "no version": (versioned("DELETE FROM {}"), "damaged"),
    **{f"cut to {n}": (cut(n), "cut short") for n in (50, 4096, 5000, -4096, -2000, -1)},
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_is_not_ours_or_not_whole_is_refused_and_left_as_it_was(file, case):
    def data():
        # Any reader rebuilds a log's index, which holds no data.
        return {name: name.endswith("-shm") or body for name, body in contents(file.parent).items()}

    make, message = REFUSED[case]
    make(file)
    before = data()
    for use in (writer, list_runs, run_versions, read_run, lambda path: delete_run(path, 1)):
        with pytest.raises(GradsiftError, match=message) as caught:
            use(file)
        assert str(file) in str(caught.value)
        assert data() == before


def test_a_write_that_was_killed_without_a_log_is_undone_by_the_next_reader(file):
    stored(file)
    killed_after(SPILL)(file)
    assert Path(f"{file}-journal").stat().st_size
    assert steps_of(file, 1) == [0, 1, 2]
    assert sql(file, "PRAGMA integrity_check") == [("ok",)]


def test_reading_changes_nothing_and_leaves_nothing(file):
    with pytest.raises(GradsiftError, match=r"no database at .*gradsift demo"):
        list_runs(file)
    assert contents(file.parent) == {}
    stored(file)
    before = contents(file.parent)
    read_run(file)
    assert contents(file.parent) == before and list(before) == [file.name]


def test_a_copy_of_the_main_file_alone_is_whole_after_close(file, tmp_path):
    stored(file)
    # An open connection keeps SQLite from tidying the log up by itself.
    with other_program(file, "SELECT * FROM runs"):
        run = stored(file)
        shutil.copy(file, tmp_path / "copy.db")
    assert steps_of(tmp_path / "copy.db", run) == [0, 1, 2]


def test_closing_waits_for_a_reader_to_make_the_main_file_whole(file, tmp_path, monkeypatch):
    monkeypatch.setattr("gradsift.store.backends.sqlite._READERS_WAIT_S", LONG_S)
    monkeypatch.setattr("gradsift.store.writer.thread._MAX_WAIT_S", 0.6)
    opened = writer(file)
    with other_program(file, "SELECT * FROM runs"):
        with other_program(file, "BEGIN; SELECT * FROM runs"):
            put(opened, range(3))
            opened.close("finished")
        finish(opened)
        shutil.copy(file, tmp_path / "copy.db")
    assert steps_of(tmp_path / "copy.db") == [0, 1, 2]


def test_a_file_that_is_replaced_keeps_its_own_runs(file, tmp_path, monkeypatch):
    monkeypatch.setattr("gradsift.store.writer.thread._COMMIT_EVERY_S", LONG_S)
    stored(tmp_path / "other.db", "theirs", steps=2)
    opened = writer(file, "ours")
    put(opened, range(4))
    assert opened.flush(LONG_S)
    file.rename(tmp_path / "moved.db")
    (tmp_path / "other.db").rename(file)
    with pytest.warns(GradsiftWarning, match="stored as run 2"):
        put(opened, [4, 5])
        finish(opened)
    assert [(run.id, run.name) for run in list_runs(file)] == [(1, "theirs"), (2, "ours")]
    assert (steps_of(file, 1), steps_of(file, 2)) == ([0, 1], [4, 5])
    assert "Missing steps: 0 to 3." in read_run(file).info.notes[0]
    assert steps_of(tmp_path / "moved.db") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("kind", "journal"), [("ext4", "wal"), ("nfs4", "delete"), ("lustre", "delete")]
)
def test_a_network_file_system_gets_no_write_ahead_log(tmp_path, monkeypatch, kind, journal):
    file = tmp_path / "shared disk/runs.db"
    stored(file)
    mounts = (
        f"a / nfs rw 0 0\nb {tmp_path} ext4 rw 0 0\nc {tmp_path}/shared\\040disk {kind} rw 0 0\n"
    )
    Path("mounts").write_text(mounts)
    monkeypatch.setattr("gradsift.store.backends.mounts._TABLE", Path("mounts"))
    stored(file)
    assert sql(file, "PRAGMA journal_mode") == [(journal,)]
    assert [run.steps for run in list_runs(file)] == [3, 3]


def test_where_the_database_is(tmp_path, monkeypatch):
    assert locate(None) == tmp_path / "gradsift.db"
    monkeypatch.setenv("GRADSIFT_DB", "sqlite:///from/env.db")
    assert locate(None) == tmp_path / "from/env.db"
    assert locate("~/a.db") == locate("sqlite:///~/a.db") == Path.home() / "a.db"
    assert locate("./~/a.db") == tmp_path / "~/a.db"


@pytest.mark.parametrize(
    "name", ["my runs/a b.db", "~draft.db", "a~/b.db", "why?.db", "#1.db", "100%.db", "é/数据.db"]
)
def test_an_odd_name_is_one_file_however_it_is_given(name, tmp_path):
    quoted = urllib.parse.quote(str(tmp_path / name))
    for way in (name, Path(name), f"sqlite:///{name}", f"sqlite+pysqlite:///{quoted}"):
        stored(locate(way))
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / name]
    assert len(list_runs(locate(name))) == 4


def test_only_a_url_is_decoded(tmp_path):
    assert locate("sqlite:///a%41%3Fb=c.db") == tmp_path / "aA?b=c.db"
    stored(locate("a%41?mode=ro"))
    assert [path.name for path in tmp_path.iterdir()] == ["a%41?mode=ro"]


def test_a_link_is_read_with_the_log_beside_its_file(file, tmp_path):
    (tmp_path / "link.db").symlink_to(file)
    opened = writer(tmp_path / "link.db")
    put(opened, range(3))
    assert opened.flush(LONG_S)
    assert steps_of(tmp_path / "link.db") == steps_of(file) == [0, 1, 2]
    finish(opened)


@pytest.mark.parametrize(
    ("db", "message"),
    [
        ("~nosuchuser/runs.db", "no home folder for ~nosuchuser"),
        ("sqlite://runs.db", "Write sqlite:///PATH"),
        (Path("sqlite:///runs.db"), "Write sqlite:///PATH"),
        ("sqlite:///runs.db?mode=ro", "takes no options"),
        ("sqlite://", "must be a file"),
        ("a\0b", "must be a file"),
        ("x" * 5000, "too long"),
        (".", "is a folder"),
        ("plain/runs.db", "Name another"),
        ("pipe", "not a gradsift database"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_path_that_cannot_be_used_is_refused_with_its_fix(db, message, tmp_path):
    Path("plain").touch()
    os.mkfifo("pipe")
    with pytest.raises(GradsiftError, match=message):
        writer(locate(db))
    assert {path.name for path in tmp_path.iterdir()} == {"plain", "pipe"}
