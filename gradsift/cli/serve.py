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
    """Serve the dashboard, to browse the stored runs.

    If --host makes it reachable from other machines, visitors need a token. Set $GRADSIFT_TOKEN,
    or gradsift makes one and prints it.
    """
    path = locate(db)
    catalogue(path)  # A database that cannot be read is refused here, not in the browser.
    # Imported late, as most commands need no web package.
    from gradsift.dashboard import listen, serve
    from gradsift.dashboard.server.access import checked_root

    root = checked_root(root_path)
    if is_absent(path):
        say(f"there is no database at {path} yet. Runs will appear as soon as one starts.")
    with listen(host, port) as listener:
        serve(path, listener, root=root)
