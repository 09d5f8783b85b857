"""The Dash app: a fixed layout, and one callback that updates the page to match the address."""

from __future__ import annotations

import secrets
import threading
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any

import dash_mantine_components as dmc
from dash import (
    ALL,
    ClientsideFunction,
    Dash,
    Input,
    Output,
    State,
    _dash_renderer,
    ctx,
    dcc,
    html,
    no_update,
)
from dash.exceptions import PreventUpdate

from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import patches, router
from gradsift.dashboard.ui.links import RUN_WIDE, Links
from gradsift.dashboard.ui.page_builder import PARTS
from gradsift.policy.file.limits import MAX_SIZE

ASSETS = Path(__file__).parents[1] / "assets"
_POLL_MS, _SOON_MS = 1500, 100
# Rendered pages that browsers may be showing. For one that is forgotten, whole parts are sent.
_PAGES_REMEMBERED = 16
# A request holds the address, and so an edited policy, a few times over.
_LARGEST_REQUEST = 8 * MAX_SIZE


def _notices() -> html.Div:
    """The style sheet shows the one for the problem that `connection.js` has found."""
    stale = "This page is out of date, so nothing can be downloaded or copied from it."
    again = html.Button("Sign in again", id="sign-in", className="button")
    notices: dict[str, list[Any]] = {
        "unreachable": [f"The dashboard's server does not answer. {stale} Trying again…"],
        "signed-out": [f"You are no longer signed in. {stale} ", again],
        "refused": [f"The server could not draw this view. {stale} Undo the last change."],
    }
    shown = [html.P(text, className=problem) for problem, text in notices.items()]
    return html.Div(shown, className="notice", role="alert")


def _layout(links: Links) -> dmc.MantineProvider:
    nav_links = [html.A(name.title(), href=links.to(name)) for name in ("runs", "compare")]
    theme = dmc.ColorSchemeToggle(
        lightIcon="☀",
        darkIcon="☾",
        variant="default",
        **{"aria-label": "Switch between the light and the dark theme"},
    )
    bar = [html.A("gradsift", href=links.to() + "/", className="brand"), html.Nav(nav_links), theme]
    return dmc.MantineProvider(
        [
            # Where the browser wants to be, and what it was last sent.
            dcc.Store(id="address"),
            dcc.Store(id="shown"),
            _notices(),
            html.Header(html.Div(bar), className="bar"),
            html.Main(id="page", tabIndex=-1),
        ],
        id="shell",
        theme={"primaryColor": "indigo", "primaryShade": 7, "fontFamily": "var(--font)"},
        defaultColorScheme="auto",
    )


def create_dash(cache: RunCache, links: Links) -> Dash:
    # Mantine needs React 19. Dash ships it, but serves 18 unless told.
    _dash_renderer._set_react_version(max(_dash_renderer._available_react_versions))
    app = Dash(
        __name__,
        title="gradsift",
        update_title=None,
        assets_folder=str(ASSETS),
        requests_pathname_prefix=links.root + "/",
        routes_pathname_prefix="/",
        suppress_callback_exceptions=True,
        index_string=(ASSETS / "index.html").read_text("utf-8"),
    )
    app.server.config["MAX_CONTENT_LENGTH"] = _LARGEST_REQUEST
    app.layout = _layout(links)
    sent: OrderedDict[str, dict[tuple[str, str], Any]] = OrderedDict()
    lock = threading.Lock()

    # It goes by state, never by what triggered it: a call that another overtakes is dropped.
    @app.callback(
        Output("page", "children"),
        Output("shown", "data"),
        *(Output({kind: ALL}, prop) for kind, prop in PARTS.items()),
        Input("address", "data"),
        State("shown", "data"),
    )
    def show(address: dict[str, Any] | None, shown: dict[str, Any] | None) -> Any:
        if address is None:
            raise PreventUpdate
        shown = shown or {}
        same_visit = shown.get("address", {}).get("visit") == address["visit"]
        started = time.thread_time()
        rendered = router.draw(cache, links, address["href"], again=same_visit)
        parts, key = rendered.builder.parts, secrets.token_hex(8)
        with lock:
            old = sent.pop(shown.get("key", ""), {})
            sent[key] = parts
            if len(sent) > _PAGES_REMEMBERED:
                sent.popitem(last=False)
        same_layout = same_visit and shown["outline"] == rendered.outline
        updates = [
            [
                patches.update(kind, old.get(part), parts[part]) if same_layout else no_update
                for part in ((kind, output["id"][kind]) for output in outputs)
            ]
            for kind, outputs in zip(PARTS, ctx.outputs_list[2:], strict=True)
        ]
        # Watching a large run must leave most of a core to the training.
        wait = max(_POLL_MS, 3e3 * (time.thread_time() - started) * same_visit)
        wait = _SOON_MS if rendered.builder.refresh_soon else wait
        now = {
            "address": address,
            "href": rendered.href,
            "title": rendered.title,
            "run_wide": RUN_WIDE,
            "is_problem": rendered.is_problem,
            "poll_ms": wait if rendered.builder.live else None,
            "key": key,
            "outline": rendered.outline,
            "controls": shown["controls"] if same_layout else rendered.builder.controls,
        }
        # A key of its own, or React would keep the last page's controls with their values.
        content = (
            no_update if same_layout else html.Div(rendered.content, key=key, className="sheet")
        )
        return content, now, *updates

    def in_browser(name: str, *wiring: Any) -> None:
        app.clientside_callback(ClientsideFunction("gradsift", name), *wiring)

    in_browser("arrive", Output("address", "data"), Input("shell", "id"))
    in_browser("settle", Input("shown", "data"))
    in_browser(
        "adjust",
        Input({"control": ALL}, "value"),
        Input({"choices": ALL}, "value"),
        Input({"switch": ALL}, "checked"),
    )
    in_browser("pick", Input({"grid": ALL}, "selectedRows"))
    return app
