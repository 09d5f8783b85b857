"""One HTML file with a run's main pages. It needs no server and no network."""

from __future__ import annotations

import json
from html import escape
from pathlib import Path
from typing import Any

import dash_ag_grid as dag
from dash import dcc, html
from plotly.offline import get_plotlyjs

from gradsift.dashboard.figures.base import CONFIG
from gradsift.dashboard.pages import RUN_PAGES
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.links import Links
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.records import RunData

_ASSETS = Path(__file__).parent / "assets"
_METAS = """<meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'unsafe-inline' data: blob:">"""
_DRAW = """for (const place of document.querySelectorAll("[data-figure]")) {
  Plotly.newPlot(place, JSON.parse(place.dataset.figure));
}"""


def report(data: RunData) -> str:
    run, builder = CachedRun(data), PageBuilder({}, Links())
    content: list[Any] = [html.Div(widgets.run_title(data.info), className="run-title")]
    for page in RUN_PAGES.values():
        if page.offline and data.info.kind in page.kinds:
            content += [html.H2(page.title, className="headline"), *page.draw(builder, run)]
    style = "".join(path.read_text("utf-8") for path in sorted(_ASSETS.glob("*.css")))
    slots = {
        "metas": _METAS,
        "title": escape(f"{data.info.name} · gradsift"),
        "css": f"<style>{style}</style>",
        "app_entry": f'<main><div class="sheet">{_markup(content)}</div></main>',
        "scripts": f"<script>{get_plotlyjs()}</script><script>{_DRAW}</script>",
    }
    # In one pass: a run's name may itself look like a slot.
    first, *rest = (_ASSETS / "index.html").read_text("utf-8").split("{%")
    filled = (part.partition("%}") for part in rest)
    return first + "".join(slots.get(name, "") + after for name, _, after in filled)


def _markup(node: Any) -> str:
    if node is None or isinstance(node, str):
        return escape(node or "")
    if isinstance(node, list):
        return "".join(map(_markup, node))
    props = node.to_plotly_json()["props"]
    kind = f' class="{escape(props["className"])}"' if props.get("className") else ""
    if isinstance(node, dcc.Graph):
        figure = json.dumps(props["figure"] | {"config": CONFIG | {"responsive": True}})
        return f'<div{kind} data-figure="{escape(figure)}"></div>'
    if isinstance(node, dag.AgGrid):
        return _markup(_table(props["columnDefs"], props["rowData"]))
    tag = type(node).__name__.lower()
    return f"<{tag}{kind}>{_markup(props.get('children'))}</{tag}>"


def _table(columns: list[dict[str, Any]], rows: list[dict[str, Any]]) -> html.Div:
    def line(cell: Any, texts: list[str]) -> html.Tr:
        kinds = ("number" if "context" in column else "" for column in columns)
        return html.Tr(
            [cell(text, className=kind) for text, kind in zip(texts, kinds, strict=True)]
        )

    def text(value: Any, column: dict[str, Any]) -> str:
        spec = "" if isinstance(value, str) else column.get("context", "")
        return "–" if value is None else format(value, spec)

    lines = [line(html.Td, [text(row[one["field"]], one) for one in columns]) for row in rows]
    heading = line(html.Th, [column["headerName"] for column in columns])
    return html.Div(html.Table([heading, *lines]), className="scrolled")
