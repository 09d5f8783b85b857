"""`gradsift dashboard`."""

from __future__ import annotations

from typing import Annotated

import typer

from gradsift.cli.options import Db, Host, Port
from gradsift.errors import say
from gradsift.store import catalogue, locate
from gradsift.store.database import is_absent


def dashboard(
    db: Db = None,
    host: Host = "127.0.0.1",
    port: Port = 8050,
    root_path: Annotated[
        str, typer.Option("--root-path", help="The path prefix that a proxy serves it under.")
    ] = "",
) -> None:
    """Serve the dashboard. Away from loopback it needs a token: $GRADSIFT_TOKEN, or its own."""
    path = locate(db)
    catalogue(path)  # A database that cannot be read is refused here, not in the browser.
    # Imported late, as most commands need no web package.
    from gradsift.dashboard import listen, serve
    from gradsift.dashboard.server.access import checked_root

    root = checked_root(root_path)
    if is_absent(path):
        say(f"there is no database at {path} yet. Its runs will show once one starts.")
    with listen(host, port) as listener:
        serve(path, listener, root=root)
