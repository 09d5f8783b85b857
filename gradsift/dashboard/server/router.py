"""From an address to a drawn page."""

from __future__ import annotations

import traceback
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from dash import html

from gradsift.dashboard.pages import RUN_PAGES, compare, runs
from gradsift.dashboard.run_cache import CachedRun, RunCache
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.canvas import Canvas
from gradsift.dashboard.ui.links import Links
from gradsift.errors import GradsiftError, UnknownRunError, say


@dataclass(frozen=True)
class Drawn:
    title: str
    #: The address to show for it.
    href: str
    content: list[Any]
    canvas: Canvas

    @property
    def outline(self) -> list[Any]:
        """Two drawings with one outline differ in their parts alone."""
        return [self.title, *map(list, self.canvas.parts), *self.canvas.controls]


def draw(library: RunCache, links: Links, href: str, *, again: bool = False) -> Drawn:
    address = urlsplit(href)
    path = [unquote(part) for part in address.path.removeprefix(links.root).split("/") if part]
    query = dict(parse_qsl(address.query, keep_blank_values=True))
    query.pop("token", None)
    canvas = Canvas(query, links)
    canvas.again = again
    try:
        title, where, content = _page(library, canvas, path)
        return Drawn(title, _with_query(where, query | canvas.pins), content, canvas)
    except GradsiftError as error:
        problem = error
    except Exception as error:
        say(f"the page {address.path!r} failed:\n{traceback.format_exc()}")
        problem = GradsiftError(
            f"This page could not be drawn ({type(error).__name__}: {error}). The run may be "
            "damaged. The terminal that serves the dashboard has the details."
        )
    title = "Not found" if isinstance(problem, UnknownRunError) else "Nothing to show"
    canvas = Canvas(query, links)
    back = canvas.link("See all runs", links.to("runs"), "button")
    content = [widgets.message(title, str(problem), back, kind="problem")]
    return Drawn(title, _with_query(address.path, query), content, canvas)


def _with_query(path: str, query: dict[str, str]) -> str:
    return f"{path}?{urlencode(query)}" if query else path


def _page(library: RunCache, canvas: Canvas, path: list[str]) -> tuple[str, str, list[Any]]:
    links, stored = canvas.links, library.runs()
    if not stored and path in ([], ["runs"], ["compare"]):
        return (
            "No runs yet",
            links.to(*path) if path else f"{links.root}/",
            runs.first_run(canvas, library),
        )
    if not path:  # The answer first: a live run, or else the latest profile.
        best = max(
            stored, key=lambda info: (info.status == "running", info.kind == "profile", info.id)
        )
        path = ["runs", str(best.id)]
    match path:
        case ["runs"]:
            return "Runs", links.to("runs"), runs.draw(canvas, library)
        case ["compare"]:
            return "Compare", links.to("compare"), compare.draw(canvas, library)
        case ["runs", run, *rest] if (slug := "/".join(rest)) in RUN_PAGES:
            view, page = library.view(run), RUN_PAGES[slug]
            canvas.live = view.info.status == "running"
            heading = _heading(canvas, view, slug)
            if view.info.kind in page.kinds:
                content = page.draw(canvas, view)
            else:
                why = "This run applied a policy. Only a profile measures what this page shows."
                content = [widgets.message(f"No {page.title} page for this run", why)]
            title = f"{page.title} · {view.info.name}"
            return title, links.run(view.info.id, slug), [heading, *content]
    raise UnknownRunError(f"There is no page /{'/'.join(path)}.")


def _heading(canvas: Canvas, view: CachedRun, current: str) -> html.Div:
    info = view.info
    tabs = [
        html.A(
            page.title,
            href=canvas.links.run(info.id, slug),
            **{"aria-current": "page" if slug == current else "false"},  # type: ignore[arg-type]
        )
        for slug, page in RUN_PAGES.items()
        if info.kind in page.kinds
    ]
    return html.Div(
        [
            canvas.text("run-title", *widgets.run_title(info)),
            html.Nav(tabs, className="tabs", **{"aria-label": "Pages of this run"}),  # type: ignore[arg-type]
        ],
        className="run-heading",
    )
