"""Dash and the JSON API in one FastAPI app, served by uvicorn."""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import secrets
import socket
import sys
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from a2wsgi import WSGIMiddleware
from fastapi import FastAPI
from fastapi.middleware.gzip import GZipMiddleware

from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import router
from gradsift.dashboard.server.access import AccessMiddleware, is_loopback
from gradsift.dashboard.server.dash_app import create_dash
from gradsift.dashboard.server.routes import create_api
from gradsift.dashboard.ui.links import Links
from gradsift.errors import GradsiftError, say
from gradsift.store import Database


def create_app(
    db: Database, *, local_only: bool = True, token: str | None = None, root: str = ""
) -> FastAPI:
    cache, links = RunCache(db), Links(root)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # The home page's run is read while the user opens a browser, and that loads its scripts.
        threading.Thread(target=router.draw, args=(cache, links, "/"), daemon=True).start()
        yield

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    # An app of its own, or an unknown /api path would fall through to Dash and answer 200.
    app.mount("/api", create_api(cache, links))
    # On the main thread, making a Dash app replaces the process's SIGINT and SIGTERM handlers.
    with ThreadPoolExecutor(1) as other_thread:
        dash_app = other_thread.submit(create_dash, cache, links).result()
    # Under a2wsgi callbacks run in threads, so a slow one does not block the API.
    app.mount("/", WSGIMiddleware(dash_app.server))  # type: ignore[arg-type]
    # For tunnels. The lightest level, as most readers are on this machine.
    app.add_middleware(GZipMiddleware, minimum_size=20_000, compresslevel=1)
    app.add_middleware(AccessMiddleware, local_only=local_only, token=token, root=root)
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


def serve(db: Database, listener: socket.socket, page: str = "/", root: str = "") -> None:
    """Serve until Ctrl-C or SIGTERM."""
    host, port = listener.getsockname()[:2]
    given = os.environ.get("GRADSIFT_TOKEN", "").strip()
    generated = None if given or is_loopback(host) else secrets.token_urlsafe(24)
    app = create_app(db, local_only=is_loopback(host), token=given or generated, root=root)
    shown = socket.gethostname() if host in ("0.0.0.0", "::") else host
    address = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}{root}{page}"
    # A token that the user chose is theirs to keep out of logs.
    key = f"?token={generated}" if generated else " with the token in GRADSIFT_TOKEN" * bool(given)
    say(f"the dashboard is at {address}{key} (Ctrl-C stops it)")
    # A large run is a few hundred thousand small records, which would set off many collections.
    gc.freeze()
    gc.set_threshold(100_000)
    # Or each script would wait many times for a thread that works on a run.
    sys.setswitchinterval(0.001)
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
