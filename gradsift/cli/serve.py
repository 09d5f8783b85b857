"""`gradsift dashboard`."""

from __future__ import annotations

from gradsift.cli.options import Db, Host, Port
from gradsift.store import list_runs, locate


def dashboard(db: Db = None, host: Host = "127.0.0.1", port: Port = 8050) -> None:
    """Serve the dashboard."""
    path = locate(db)
    list_runs(path)  # A database that cannot be read is refused here, not in the browser.
    # Imported late, as no other command needs the web packages.
    from gradsift.dashboard import listen, serve

    with listen(host, port) as listener:
        serve(path, listener)
