"""The charts, tables and controls that pages are made of.

A page is a function of the run and the address: each control reads its value from the query, and
the browser writes a changed one back there.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import dash_ag_grid as dag
import dash_mantine_components as dmc
from dash import dcc, html

from gradsift.dashboard.figures.base import CONFIG, Figure
from gradsift.dashboard.figures.thinning import Span
from gradsift.dashboard.ui import zoom
from gradsift.dashboard.ui.links import Links
from gradsift.store import Database

#: For each kind of part, the property that holds its content.
PARTS = {"chart": "figure", "text": "children", "grid": "rowData", "choices": "data"}
_ROW_PX, _HEADER_PX = 34, 42


class PageBuilder:
    """Makes a page's charts, tables and controls, from the query in its address.

    It records the parts that can change, so that a refresh sends only those.
    """

    def __init__(self, query: Mapping[str, str], links: Links, db: Database | None = None) -> None:
        self.query = dict(query)
        self.links = links
        self.db = db
        #: For a file with no server behind it, which has no controls and no links.
        self.offline = db is None
        #: Whether the browser should keep refreshing the page.
        self.live = False
        #: Whether the browser already shows this page.
        self.is_refresh = False
        #: Whether some content was left for a refresh, which should then come at once.
        self.refresh_soon = False
        self.parts: dict[tuple[str, str], Any] = {}
        #: Each control's value.
        self.controls: dict[str, Any] = {}
        #: Query parameters to add to the address, so that a reload shows the same. None
        #: removes one.
        self.added_query: dict[str, str | None] = {}
        #: When one of these changes, the page is laid out afresh, so controls show new defaults.
        self.redraw_on: list[Any] = []
        self._fetched_by_zoom: set[str] = set()

    def zoom(self, chart: str) -> Span | None:
        """The range of its x axis that a chart is zoomed in on, for drawing that in detail.

        A chart that asks for this keeps the range when a control changes what it shows.
        """
        self._fetched_by_zoom.add(chart)
        span = zoom.ranges(self.query, chart).get("x")
        return span and (min(span), max(span))

    def chart(self, name: str, figure: Figure) -> dcc.Graph:
        spans, content = zoom.ranges(self.query, name), zoom.content_key(figure)
        if self.query.get(f"zoom.{name}.of", content) != content:
            stale = spans.keys() - ({"x"} if name in self._fetched_by_zoom else set())
            self.added_query |= {f"zoom.{name}.{axis}": None for axis in (*stale, "of")}
            spans = {axis: span for axis, span in spans.items() if axis not in stale}
        figure = self.parts["chart", name] = zoom.zoomed(figure, spans)
        return dcc.Graph(
            id={"chart": name}, figure=figure, config=CONFIG, className=f"chart {name}"
        )

    def text(self, name: str, *children: Any, kind: str = "") -> html.Div:
        content = self.parts["text", name] = [child for child in children if child is not None]
        return html.Div(content, id={"text": name}, className=f"{name} {kind}".strip())

    def grid(
        self,
        name: str,
        columns: Sequence[dict[str, Any]],
        rows: list[dict[str, Any]],
        most_rows: int = 12,
        fewest_rows: int = 2,
        **options: Any,
    ) -> dag.AgGrid:
        """Each row has a `key` of its own, by which a selection outlives an update."""
        self.parts["grid", name] = rows
        row_px = options.pop("rowHeight", _ROW_PX)
        shown = most_rows if self.live else max(fewest_rows, min(most_rows, len(rows)))
        return dag.AgGrid(
            id={"grid": name},
            columnDefs=list(columns),
            rowData=rows,
            getRowId="params.data.key",
            defaultColDef={"flex": 1, "minWidth": 96, "cellDataType": False},
            dashGridOptions={
                "rowHeight": row_px,
                "headerHeight": _HEADER_PX - 4,
                "animateRows": False,
                "enableCellTextSelection": True,
                "tooltipShowDelay": 400,
                **options,
            },
            className=f"grid {name}",
            style={"height": _HEADER_PX + row_px * shown},
        )

    def link(self, children: Any, href: str, kind: str = "", **options: Any) -> Any:
        if self.offline:
            return None if kind else html.Span(children)
        return html.A(children, href=href, className=kind, **options)

    def changes(self, children: Any, kind: str = "", **changed: object) -> Any:
        """A link that sets these parameters and keeps the rest of the view. None removes one."""
        texts = {name: None if value is None else str(value) for name, value in changed.items()}
        query = {name: text for name, text in (self.query | texts).items() if text is not None}
        return self.link(children, f"?{urlencode(query)}", kind, **{"data-set": json.dumps(texts)})

    def copy_button(self, selector: str) -> html.Button | None:
        """It copies the text of the element that this CSS selector finds."""
        marked: dict[str, Any] = {"data-copy": selector}
        return None if self.offline else html.Button("Copy", className="button", **marked)

    def select(
        self, name: str, title: str, choices: Mapping[str, str], default: str, width: int = 170
    ) -> tuple[str, Any]:
        """A control gives its value, and itself."""
        value = self.query[name] if self.query.get(name) in choices else default
        data = [{"value": key, "label": text} for key, text in choices.items()]
        self.parts["choices", name] = data
        return self._control(
            dmc.Select,
            name,
            value,
            id={"choices": name},
            label=title or None,
            **{"aria-label": title or name},
            data=data,
            w=width,
            searchable=len(choices) > 12,
            allowDeselect=False,
            # A large model has thousands of choices, which would slow the page while closed.
            comboboxProps={"keepMounted": False},
        )

    def search(self, name: str, title: str, example: str) -> tuple[str, Any]:
        options = {"label": title, "placeholder": example, "w": 220}
        return self._control(dmc.TextInput, name, self.query.get(name, ""), **options)

    def number(
        self, name: str, title: str, default: float | None, width: int = 110, **options: Any
    ) -> tuple[Any, Any]:
        """An empty field means the default."""
        value = self._number(name, default)
        options |= {"label": title, "w": width}
        return value, self._control(
            dmc.NumberInput, name, "" if value is None else value, **options
        )[1]

    def percent(self, name: str, title: str, default: float, zero: str = "0%") -> tuple[float, Any]:
        """A slider, whose value is a share."""
        start = round(100 * default, 6)
        value = min(100, max(0, self._number(name, start)))
        _, slider = self._control(dmc.Slider, name, value, thumbLabel=title, label=None, size="sm")
        reading = self.text(
            f"{name}-reading", f"{title}: ", html.B(f"{value:g}%" if value else zero)
        )
        labelled = html.Div([reading, slider], className="slider")
        return default if value == start else value / 100, labelled

    def names(self, name: str, title: str, default: Sequence[str]) -> tuple[list[str], Any]:
        try:
            value = json.loads(self.query[name])
        except (KeyError, ValueError, RecursionError):
            value = None
        if not isinstance(value, list) or not all(isinstance(one, str) for one in value):
            value = list(default)
        return self._control(dmc.TagsInput, name, value, label=title, splitChars=[])

    def switch(self, name: str, title: str, *, default: bool) -> tuple[bool, Any]:
        value = {"true": True, "false": False}.get(self.query.get(name, ""), default)
        self.controls[name] = value
        return value, dmc.Switch(id={"switch": name}, checked=value, label=title, size="sm")

    def _number(self, name: str, default: Any) -> Any:
        try:
            value = float(self.query[name])
        except (KeyError, ValueError):
            return default
        return default if not math.isfinite(value) else int(value) if value.is_integer() else value

    def _control(self, kind: Any, name: str, value: Any, **options: Any) -> tuple[Any, Any]:
        self.controls[name] = value
        options = {"id": {"control": name}, "size": "xs"} | options
        return value, None if self.offline else kind(value=value, **options)
