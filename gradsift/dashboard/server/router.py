"""Finds the page for an address and renders it."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from dash import html

from gradsift.dashboard.pages import RUN_PAGES, compare, runs
from gradsift.dashboard.run_cache import CachedRun, RunCache
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.links import Links
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.errors import GradsiftError, StoreError, UnknownRunError, say


@dataclass(frozen=True)
class RenderedPage:
    """A page that is ready to be sent to a browser."""

    title: str
    #: The address to show for it.
    href: str
    content: list[Any]
    builder: PageBuilder
    #: Whether it only says why the page that was asked for cannot be shown.
    is_problem: bool = False

    @property
    def outline(self) -> list[Any]:
        """Two renderings with the same outline differ only in parts that can be patched."""
        builder = self.builder
        return [self.title, *map(list, builder.parts), *builder.controls, repr(builder.redraw_on)]


def draw(cache: RunCache, links: Links, href: str, *, again: bool = False) -> RenderedPage:
    address = urlsplit(href)
    path = [unquote(part) for part in address.path.removeprefix(links.root).split("/") if part]
    query = dict(parse_qsl(address.query, keep_blank_values=True))
    query.pop("token", None)
    builder = PageBuilder(query, links, cache.db)
    builder.is_refresh = again
    try:
        title, where, content = _page(cache, builder, path)
        return RenderedPage(
            title, _with_query(where, query | builder.added_query), content, builder
        )
    except GradsiftError as error:
        problem = error
    except Exception as error:
        say(f"the page {address.path!r} failed:\n{traceback.format_exc()}")
        problem = GradsiftError(
            f"This page could not be drawn ({type(error).__name__}: {error}). The run may be "
            "damaged. The terminal that serves the dashboard has the details."
        )
    is_unknown = isinstance(problem, UnknownRunError)
    title = "Not found" if is_unknown else "Nothing to show"
    builder = PageBuilder(query, links, cache.db)
    builder.live = isinstance(problem, StoreError) and not is_unknown  # It may come back.
    back = builder.link("See all runs", links.to("runs"), "button")
    content = [widgets.message(title, str(problem), back, kind="problem")]
    return RenderedPage(title, _with_query(address.path, query), content, builder, is_problem=True)


def _with_query(path: str, query: Mapping[str, str | None]) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path


def _page(cache: RunCache, builder: PageBuilder, path: list[str]) -> tuple[str, str, list[Any]]:
    links, stored = builder.links, cache.runs()
    if not stored and path in ([], ["runs"], ["compare"]):
        return (
            "No runs yet",
            links.to(*path) if path else f"{links.root}/",
            runs.first_run(builder, cache),
        )
    if not path:  # The home page shows a live run, or else the latest profile.
        best = max(
            stored, key=lambda info: (info.status == "running", info.kind == "profile", info.id)
        )
        path = ["runs", str(best.id)]
    match path:
        case ["runs"]:
            return "Runs", links.to("runs"), runs.draw(builder, cache)
        case ["compare"]:
            return "Compare", links.to("compare"), compare.draw(builder, cache)
        case ["runs", run, *rest] if (slug := "/".join(rest)) in RUN_PAGES:
            cached, page = cache.get(run), RUN_PAGES[slug]
            builder.live = cached.info.status == "running"
            heading = _heading(builder, cached, slug)
            if cached.info.kind in page.kinds:
                content = page.draw(builder, cached)
            else:
                why = "This run applied a policy. Only a profile measures what this page shows."
                content = [widgets.message(f"No {page.title} page for this run", why)]
            title = f"{page.title} · {cached.info.name}"
            return title, links.run(cached.info.id, slug), [heading, *content]
    raise UnknownRunError(f"There is no page /{'/'.join(path)}.")


def _heading(builder: PageBuilder, cached: CachedRun, current: str) -> html.Div:
    info = cached.info
    tabs = [
        html.A(
            page.title,
            href=builder.links.run(info.id, slug),
            **{"aria-current": "page" if slug == current else "false"},  # type: ignore[arg-type]
        )
        for slug, page in RUN_PAGES.items()
        if info.kind in page.kinds
    ]
    return html.Div(
        [
            builder.text("run-title", *widgets.run_title(info)),
            html.Nav(tabs, className="tabs", **{"aria-label": "Pages of this run"}),  # type: ignore[arg-type]
        ],
        className="run-heading",
    )
