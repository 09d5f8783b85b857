"""Who may read the dashboard, and under which path."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
from html import escape

from starlette.datastructures import MutableHeaders, QueryParams
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gradsift.errors import GradsiftError

_HEADERS = {
    # The browser itself then refuses any request to another host.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_NEEDS_TOKEN = (
    "This dashboard needs a token. Use the value of GRADSIFT_TOKEN, or the token that was printed "
    "when the dashboard started."
)
_WRONG_TOKEN = '<p role="alert"><b>That token is wrong.</b></p>'
_FORM = """<!DOCTYPE html><html lang="en" style="color-scheme: light dark"><title>gradsift</title>
<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">
<body style="font: 15px system-ui; margin: 15vh auto; max-width: 36em; padding: 0 1em">
<h1>gradsift</h1>{wrong}<p>{why}</p><form>{query}
<label>Token <input name="token" type="password" autocomplete="off" autofocus required></label>
<button>Open</button></form></body></html>"""


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def checked_root(path: str) -> str:
    """A path prefix with a slash before it and none after, or nothing."""
    parts = [part for part in path.split("/") if part]
    if not all(
        re.fullmatch(r"[\w.~@:+-]+", part, re.ASCII) and part.strip(".") for part in parts
    ) or ("://" in path):
        raise GradsiftError(
            f"--root-path must be a plain path such as /gradsift, not {path!r}. "
            "Leave out the host, and use only letters, digits and the characters ._~@:+-"
        )
    return "".join(f"/{part}" for part in parts)


class AccessMiddleware:
    """Checks the host and the token, and takes off the prefix if a proxy has not."""

    def __init__(self, app: ASGIApp, *, local_only: bool, token: str | None, root: str) -> None:
        self._app = app
        self._local_only = local_only
        self._root = root
        self._token_digest = token and _digest(token)
        # Cookies ignore ports, so two dashboards on one host need different names.
        self._cookie = f"gradsift-{_digest(self._token_digest or '')[:8]}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        if self._root and f"{scope['path']}/".startswith(f"{self._root}/"):
            scope = {**scope, "path": scope["path"].removeprefix(self._root) or "/"}
        request = HTTPConnection(scope)
        in_address = self._is_token(request.query_params.get("token"))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if in_address:
                    cookie = f"{self._cookie}={self._token_digest}; Path={self._root or '/'}"
                    headers.append("Set-Cookie", f"{cookie}; HttpOnly; SameSite=Lax")
            await send(message)

        handler = self._rejection(request, scope["path"], in_address) or self._app
        await handler(scope, receive, send_with_headers)

    def _rejection(self, request: HTTPConnection, path: str, in_address: bool) -> Response | None:
        # A web page could otherwise point its own name at loopback, and read the runs.
        host = re.fullmatch(r"\[(.*)\](:\d+)?|([^:]*)(:\d+)?", request.headers.get("host", ""))
        if self._local_only and not (host and is_loopback((host[1] or host[3] or "").lower())):
            return PlainTextResponse("Open the dashboard as localhost or 127.0.0.1.", 400)
        if not self._token_digest or in_address or path == "/api/health":
            return None
        header = request.headers.get("authorization", "").encode("latin-1").decode(errors="replace")
        scheme, _, given = header.partition(" ")
        if scheme.lower() in ("bearer", "token") and self._is_token(given.strip()):
            return None
        if hmac.compare_digest(
            request.cookies.get(self._cookie, "").encode(), self._token_digest.encode()
        ):
            return None
        challenge = {"WWW-Authenticate": "Bearer"}
        if "text/html" in request.headers.get("accept", "") and not path.startswith("/api/"):
            return HTMLResponse(_sign_in_form(request.query_params), 401, challenge)
        return JSONResponse({"detail": _NEEDS_TOKEN}, 401, challenge)

    def _is_token(self, given: str | None) -> bool:
        return bool(
            given and self._token_digest and hmac.compare_digest(_digest(given), self._token_digest)
        )


def _sign_in_form(query: QueryParams) -> str:
    """Submitting a form replaces the address's query, so the form carries that along."""
    fields = (
        f'<input type="hidden" name="{escape(name)}" value="{escape(value)}">'
        for name, value in query.items()
        if name != "token"
    )
    wrong = _WRONG_TOKEN if "token" in query else ""
    return _FORM.format(wrong=wrong, why=_NEEDS_TOKEN, query="".join(fields))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
