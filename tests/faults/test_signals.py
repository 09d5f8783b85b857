"""Signals end a watched process as they would have, and its steps are kept."""

import json
import re
import signal
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

import pytest

import gradsift
from tests import zoo
from tests.forking import FORKED_PYTHON

KILLED = -signal.SIGTERM


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    command = [FORKED_PYTHON, Path(__file__).with_name("signalled.py")]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400)
    assert "Traceback" not in done.stderr and "Warning" not in done.stderr, done.stderr
    return folder, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("scenario", "code", "status", "steps"),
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
        ("dashboard_created", KILLED, "interrupted", 7),
    ],
)
def test_how_it_ends(outcomes, scenario, code, status, steps):
    folder, codes = outcomes
    run = gradsift.load(folder / f"{scenario}.db")
    assert (codes[scenario], run.status, run.steps) == (code, status, steps)


def test_a_run_outside_the_main_thread_needs_no_handler():
    def work():
        case, model, optimizer = zoo.start("mlp")
        with gradsift.profile(model, optimizer):
            zoo.train(case, model, optimizer, 3)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert gradsift.load().steps == 3


LOADS_THE_DASHBOARD = """
import ctypes, importlib, pathlib, pkgutil, signal

def handlers():
    in_c = ctypes.pythonapi.PyOS_getsig
    in_c.restype = ctypes.c_void_p
    return [(signal.getsignal(one), in_c(int(one))) for one in signal.valid_signals()]

# Python does not know of a handler that is set in C, so it could not put this one back.
libc = ctypes.CDLL(None)
libc.signal(int(signal.SIGTERM), libc.getpid)
before = handlers()
import gradsift
for package in map(importlib.import_module, ("gradsift.cli", "gradsift.dashboard")):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        importlib.import_module(module.name)
        assert handlers() == before, module.name
gradsift.dashboard.server.create_app(pathlib.Path("runs.db"))
assert handlers() == before, "create_app"
"""


def test_importing_and_creating_the_dashboard_changes_no_signal_handler():
    command = [sys.executable, "-c", LOADS_THE_DASHBOARD]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, KILLED), (signal.SIGINT, 0)])
def test_a_signal_stops_the_dashboard(number, code):
    command = [FORKED_PYTHON, "-m", "gradsift", "dashboard", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = next(line for line in server.stderr if "the dashboard is at" in line)
            address = re.search(r"http://127\.0\.0\.1:\d+", said).group()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"{address}/api/health", timeout=120).close()
            server.send_signal(number)
            assert (server.communicate(timeout=120)[1], server.returncode) == ("", code)
        finally:
            server.kill()
