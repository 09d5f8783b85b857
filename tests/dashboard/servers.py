"""Servers for browser tests, on loopback."""

import contextlib
import re
import signal
import socket
import subprocess
import threading

import uvicorn

from tests.forking import FORKED_PYTHON


class Server:
    """Serves one ASGI app at a time from a thread, always at the same address.

    So a browser keeps its cached scripts, and even its open page, from one app to the next.
    """

    def __init__(self):
        # Bound but not listening, which keeps the port while the server is stopped.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.address = "http://{}:{}".format(*self._reserved.getsockname())
        self._thread = None

    def start(self, app=None):
        self._app = app or self._app
        if self._thread is None:
            config = uvicorn.Config(
                self._answer, interface="asgi3", lifespan="off", log_config=None
            )
            self._server = uvicorn.Server(config)
            listener = socket.create_server(self._reserved.getsockname())
            self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
            self._thread.start()
        return self.address

    def stop(self):
        if self._thread is not None:
            self._server.should_exit = True
            self._thread.join()
            self._thread = None

    def close(self):
        self.stop()
        self._reserved.close()

    async def _answer(self, scope, receive, send):
        await self._app(scope, receive, send)


@contextlib.contextmanager
def dashboard_command(db, *options):
    """Runs `gradsift dashboard`, and gives its address. It must print nothing more."""
    command = [FORKED_PYTHON, "-m", "gradsift", "dashboard", "--port", "0", "--db", db, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = next(line for line in process.stderr if "the dashboard is at" in line)
            yield re.search(r"http://127\.0\.0\.1:\d+\S*", said).group().rstrip("/")
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30)[1], process.returncode) == ("", 0)
