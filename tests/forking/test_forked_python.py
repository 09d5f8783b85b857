"""Other tests trust it to behave as the interpreter does, so it is compared with that."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.forking import FORKED_PYTHON

PROGRAM = """
import atexit, os, sys
atexit.register(print, "at exit", file=sys.stderr)
print(__name__, sys.argv, sys.path[:2], os.getcwd(), os.environ["GIVEN"], input())
print("gradsift" in sys.modules, flush=True)
"""


@pytest.mark.parametrize(
    ("start", "ending"),
    [
        (["program.py"], "sys.exit(7)"),
        (["-u", "-m", "program"], "1 / 0"),
        (["-c", PROGRAM], ""),
        (["program.py"], "raise KeyboardInterrupt"),
        (["program.py"], "os.kill(os.getpid(), 9)"),
    ],
    ids=["exit code", "exception", "success", "Ctrl-C", "kill -9"],
)
def test_it_starts_and_ends_as_the_interpreter_does(start, ending):
    def outcome(python):
        env = os.environ | {"GIVEN": "é", "PYTHONPATH": "elsewhere"}
        command = [python, *start, "a b", "-c"]
        done = subprocess.run(command, input=b"typed", env=env, capture_output=True, timeout=120)
        return done.returncode, done.stdout, done.stderr.splitlines()[-2:]

    Path("program.py").write_text(PROGRAM + ending)
    expected = outcome(sys.executable)
    assert b"typed" in expected[1]
    assert outcome(FORKED_PYTHON) == expected


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_program(number):
    command = [FORKED_PYTHON, "-c", "import time; print(); time.sleep(300)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        # The pipe stays open for as long as the program lives.
        assert (process.communicate(timeout=60)[0], process.returncode) == (b"", -number)
