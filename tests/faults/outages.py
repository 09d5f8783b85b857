"""Ways for a store to be unavailable, and a real profile that must survive each."""

import contextlib
import resource
import stat
import warnings
from unittest import mock

import gradsift
from gradsift.store import read_run
from gradsift.store.writer import thread
from tests import zoo
from tests.reference import everything, seed_everything
from tests.store.runs import LONG_S, other_program, steps_of, until

STEPS = 20


@contextlib.contextmanager
def disk_full(file):
    """No file may grow. The limit is the whole process's, so use it in a subprocess."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def read_only(path):
    mode = stat.S_IMODE(path.stat().st_mode)
    path.chmod(mode & ~0o222)
    try:
        yield
    finally:
        path.chmod(mode)


def folder_read_only(file):
    return read_only(file.parent)


def locked(file):
    return other_program(file, "BEGIN IMMEDIATE")


@contextlib.contextmanager
def moved_away(file):
    aside = file.rename(file.with_name("aside.db"))
    yield
    assert not file.exists()
    aside.rename(file)


@contextlib.contextmanager
def quick_writers():
    """It yields gradsift's warnings, as they come."""
    with (
        mock.patch.multiple(thread, _COMMIT_EVERY_S=0.05, _MAX_WAIT_S=0.5),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", gradsift.GradsiftWarning)
        yield caught


def train_through(outage, db, from_the_start=False):
    """The store is unavailable until after the profile's last step. Returns the one warning."""
    seed_everything()
    case, model, optimizer = zoo.start("mlp")
    zoo.train(case, model, optimizer, STEPS + 2)
    expected = everything(model, optimizer)
    seed_everything()
    case, model, optimizer = zoo.start("mlp")
    with quick_writers() as caught:
        with contextlib.ExitStack() as away:
            if from_the_start:
                away.enter_context(outage(db))
            run = gradsift.profile(model, optimizer, db=db, steps=STEPS)
            zoo.train(case, model, optimizer, 5, run)
            if from_the_start:
                assert run.id == 0
            else:
                assert run._writer.flush(LONG_S)
                away.enter_context(outage(db))
            zoo.train(case, model, optimizer, 5, run)
            until(lambda: caught)
            # A loop that waited for the store at all would now never end.
            thread._MAX_WAIT_S = float("inf")
            zoo.train(case, model, optimizer, STEPS - 8, run)
            assert not run._writer.flush(0.3)
        until(lambda: run._writer._thread.finished)
    assert everything(model, optimizer) == expected
    data = read_run(db, run.id)
    assert steps_of(db, run.id) == [metric.step for metric in data.metrics] == list(range(STEPS))
    assert data.info.status == "finished"
    assert not any("missing" in note.lower() for note in data.info.notes)
    (warning,) = caught
    return str(warning.message)
