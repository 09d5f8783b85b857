"""Signals end a watched process as they would have, and its steps are kept."""

import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import gradsift
from tests import zoo

KILLED = -signal.SIGTERM


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    command = [sys.executable, Path(__file__).with_name("signalled.py")]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400)
    assert "Traceback" not in done.stderr and "Warning" not in done.stderr, done.stderr
    return folder, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("scene", "code", "status", "steps"),
    [
        ("default", KILLED, "interrupted", 7),
        ("applied", KILLED, "interrupted", 7),
        ("stuck_in_c", KILLED, "interrupted", 7),
        ("ctrl_c", 130, "interrupted", 7),
        ("handler_exits", 3, "interrupted", 7),
        ("handler_trains_on", 0, "finished", 9),
        ("handler_passes_it_back", KILLED, "interrupted", 7),
        ("ignored", 0, "finished", 7),
        ("set_in_c", 0, "finished", 7),
        ("event_loop", 0, "finished", 7),
        ("after_the_run", KILLED, "finished", 7),
        ("child_terminated", 0, "finished", 7),
    ],
)
def test_how_it_ends(played, scene, code, status, steps):
    folder, codes = played
    run = gradsift.load(folder / f"{scene}.db")
    assert (codes[scene], run.status, run.steps) == (code, status, steps)


def test_a_run_outside_the_main_thread_needs_no_handler():
    def work():
        case, model, optimizer = zoo.start("mlp")
        with gradsift.profile(model, optimizer):
            zoo.train(case, model, optimizer, 3)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert gradsift.load().steps == 3
