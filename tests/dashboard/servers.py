"""Servers for browser tests, on loopback."""

import contextlib
import http.client
import http.server
import re
import signal
import socket
import subprocess
import threading
from urllib.parse import urlsplit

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


class _Forwarder(http.server.BaseHTTPRequestHandler):
    """Passes on what is under the server's `prefix`, without that prefix."""

    def do_GET(self):
        if not self.path.startswith(f"{self.server.prefix}/"):
            self.send_error(404)
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = dict(self.headers) | {"Host": "localhost"}
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(
                self.command, self.path.removeprefix(self.server.prefix), body, headers
            )
            answer = upstream.getresponse()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.read())

    def do_POST(self):
        self.do_GET()


@contextlib.contextmanager
def reverse_proxy(address):
    """Gives the same path on a port of its own."""
    upstream = urlsplit(address)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Forwarder) as proxy:
        proxy.upstream, proxy.prefix = upstream.netloc, upstream.path
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{upstream.path}"
        finally:
            proxy.shutdown()
