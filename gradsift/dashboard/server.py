"""Dash and the JSON API in one FastAPI app, served by uvicorn."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvicorn
from a2wsgi import WSGIMiddleware
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from gradsift.dashboard.callbacks import create_dash
from gradsift.dashboard.routes import create_api
from gradsift.errors import GradsiftError, say


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def create_app(db: Path, *, local_only: bool = True) -> FastAPI:
    app = FastAPI(openapi_url=None)
    # An app of its own, or an unknown /api path would fall through to Dash and answer 200.
    app.mount("/api", create_api(db))
    # Under a2wsgi callbacks run in threads, so a slow one does not block the API.
    app.mount("/", WSGIMiddleware(create_dash(db).server))  # type: ignore[arg-type]

    if local_only:

        @app.middleware("http")
        async def refuse_other_hosts(
            request: Request, onward: Callable[[Request], Awaitable[Response]]
        ) -> Response:
            # A web page could otherwise point its own name at loopback, and read the runs.
            if not _is_loopback(request.url.hostname):
                return PlainTextResponse("Open the dashboard as localhost or 127.0.0.1.", 400)
            return await onward(request)

    return app


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise GradsiftError(
                f"Port {port} is in use. Choose another with --port, or --port 0 for any free one."
            ) from None
        raise GradsiftError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Check --host and --port."
        ) from None


def serve(db: Path, listener: socket.socket, page: str = "/") -> None:
    """Serve until Ctrl-C."""
    host, port = listener.getsockname()[:2]
    app = create_app(db, local_only=_is_loopback(host))
    if not _is_loopback(host):
        say(f"anyone who can reach {host} can read these runs. An SSH tunnel is safer.")
    shown = f"[{host}]" if ":" in host else host
    say(f"the dashboard is at http://{shown}:{port}{page} (Ctrl-C stops it)")
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
