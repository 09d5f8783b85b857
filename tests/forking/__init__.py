"""`FORKED_PYTHON` stands in for `sys.executable`, and starts some seconds sooner.

    subprocess.run([FORKED_PYTHON, "-m", "gradsift", "run", "train.py"])

The program runs in a fork of a server that has imported torch and the other libraries in
`server.PRELOADED`, but none of gradsift. It has the caller's streams, folder and environment,
receives the caller's signals, and exits as a script does, `atexit` and all.

Use `sys.executable` to test what gets imported, or a variable that Python or a library reads as it
loads, such as PYTHONIOENCODING or OMP_NUM_THREADS.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

FORKED_PYTHON = str(Path(__file__).with_name("python"))


@contextlib.contextmanager
def fork_server():
    """It serves this process and all that it starts, and loads nothing until it is first used."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        os.environ.update(FORKING_SOCKET=address, FORKING_INTERPRETER=sys.executable)
        script, number = Path(__file__).with_name("server.py"), listener.fileno()
        with subprocess.Popen(
            [sys.executable, "-P", "-u", script, str(number)],
            env=os.environ | {"PYTHONPATH": ""},
            pass_fds=[number],
            stdin=subprocess.PIPE,  # It ends when this closes.
            stdout=subprocess.PIPE,  # `sys.stdout` would remember that a file can seek.
        ):
            listener.close()  # If the server fails, a client is now refused and does not hang.
            yield
