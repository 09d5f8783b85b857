"""All runs, and what to do when there are none."""

from __future__ import annotations

import shlex
import time
from typing import Any

from dash import html

from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import column
from gradsift.store.location import Server

# A verdict means reading a whole run. Those that do not fit in this time follow with the next poll.
_VERDICT_BUDGET_S = 0.15
_PROFILE = """import gradsift

with gradsift.profile(model, optimizer, db={!r}):
    ...  # your training loop, unchanged"""
_COLUMNS = [
    column("id", "Id", "d", maxWidth=56, minWidth=52),
    widgets.link_column("name", "Name", 1.7),
    column("status", "Status", cellRenderer="Badge", maxWidth=108),
    column("kind", "Kind", maxWidth=68, minWidth=66),
    column("model", "Model", flex=1.3),
    column("device", "Device", flex=0.6, minWidth=70),
    column("steps", "Steps", ",", maxWidth=76, minWidth=72),
    column("started", "Started (UTC)", minWidth=146, maxWidth=150),
    column("verdict", "Verdict", flex=4, cellClass="wrapped"),
]


def first_run(builder: PageBuilder, cache: RunCache) -> list[Any]:
    builder.live = True
    db, reads = str(cache.db), f"This dashboard reads {cache.db}. To read another, pass --db."
    if isinstance(cache.db, Server) and (cache.db.url.password or cache.db.url.query):
        reads += " The address is shown without its password and options, so add those to it."
    return [
        widgets.message(
            "No runs yet",
            "Wrap your training loop like this, and its run appears here as soon as it starts:",
            widgets.code(_PROFILE.format(db)),
            "Or try gradsift on a small language model:",
            widgets.code(f"gradsift demo --no-serve --db {shlex.quote(db)}"),
            widgets.hint(reads),
        )
    ]


def draw(builder: PageBuilder, cache: RunCache) -> list[Any]:
    builder.live = True  # A new run may start at any time.
    wanted, search = builder.search("search", "Search", "name, model, status, verdict")
    rows, deadline = [], time.monotonic() + _VERDICT_BUDGET_S
    for info in reversed(cache.runs()):
        verdict, is_current = cache.cached_verdict(info)
        if not is_current and builder.is_refresh and time.monotonic() < deadline:
            verdict = cache.compute_verdict(info)
        row = {
            name: getattr(info, name)
            for name in ("id", "name", "status", "kind", "model", "device")
        }
        row |= {"verdict": verdict or "…", "started": info.started[:16].replace("T", " ")}
        text = " ".join(map(str, row.values())).casefold()
        if all(word in text for word in wanted.casefold().split()):
            rows.append(
                row | {"key": str(info.id), "steps": info.steps, "href": builder.links.run(info.id)}
            )
        builder.refresh_soon |= verdict is None
    compare = html.A(
        "Compare the selected runs",
        className="button primary",
        **{"data-compare": builder.links.to("compare"), "aria-disabled": "true"},  # type: ignore[arg-type]
    )
    selection = {"mode": "multiRow", "headerCheckbox": False}
    return [
        html.H1("Runs"),
        widgets.card(
            "Newest first",
            builder.grid("runs", _COLUMNS, rows, 11, rowHeight=52, rowSelection=selection),
            widgets.hint(
                "Click a heading to sort. Select two runs to compare them. A third is used as the "
                "control, which is a shorter run without a policy. On the keyboard, the arrows "
                "move, Enter opens a run, and Space selects it."
            ),
            controls=[search, compare],
        ),
    ]
