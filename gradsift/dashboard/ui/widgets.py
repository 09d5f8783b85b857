"""The plain building blocks of pages. `assets/style.css` gives them their looks."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from dash import html

from gradsift.records import RunInfo
from gradsift.units import in_digits

#: The legend of every heat map.
HEAT_KEYS = {"unmeasured": "not measured", "broken": "NaN or infinite"}


def card(title: str, *children: Any, controls: Iterable[Any] = (), kind: str = "") -> html.Section:
    heading = html.Header([html.H2(title), row(*controls)])
    return html.Section([heading, *children], className=f"card {kind}".strip())


def row(*children: Any, kind: str = "controls") -> html.Div:
    return html.Div([child for child in children if child is not None], className=kind)


def wide(chart: Any, kind: str = "") -> html.Div:
    """For a chart with names on its rows. On a phone, it scrolls sideways in its card."""
    return html.Div(chart, className=f"wide {kind}".strip())


def headline(text: str) -> list[Any]:
    """The first sentence large, and the others under it."""
    first, *others = re.split(r"(?<=[^A-Z]\.) (?=[A-Z])", text, maxsplit=1)
    return [
        html.P(prose(first), className="headline"),
        *(html.P(prose(other), className="soft") for other in others),
    ]


def prose(text: str) -> list[Any]:
    """A message that was written for the terminal, with what it has in backticks set as code."""
    parts = re.split(r"`([^`]+)`", text)
    return [html.Code(part) if place % 2 else part for place, part in enumerate(parts) if part]


def hint(text: str, keys: Mapping[str, str] | None = None) -> html.P:
    """The line under a chart. `keys` name colours that the style sheet has."""
    legend = [html.Span(name, className=f"key {kind}") for kind, name in (keys or {}).items()]
    return html.P([*prose(text), *legend], className="hint")


def badge(text: str, kind: str = "") -> html.Span:
    return html.Span(text.replace("_", " "), className=f"badge {kind or text}")


def tiles(figures: Mapping[str, str | None]) -> html.Dl:
    shown = {name: value for name, value in figures.items() if value is not None}
    return html.Dl(
        [html.Div([html.Dt(name), html.Dd(value)]) for name, value in shown.items()],
        className="tiles",
    )


def message(title: str, *children: Any, kind: str = "") -> html.Section:
    body = [html.P(prose(child)) if isinstance(child, str) else child for child in children]
    return html.Section([html.H2(title), *body], className=f"card message {kind}", role="status")


def code(text: str) -> html.Pre:
    return html.Pre(text, tabIndex=0)


def bullets(lines: Iterable[Any], kind: str = "notes") -> html.Ul | None:
    items = [html.Li(prose(line) if isinstance(line, str) else line) for line in lines]
    return html.Ul(items, className=kind) if items else None


def shown(value: float | None, spec: str, unit: str = "") -> str | None:
    if value is None:
        return None
    text = f"{in_digits(value, spec)}{unit}"
    return "NaN" if math.isnan(value) else text.replace("-", "−", value < 0)


def run_name(info: RunInfo) -> str:
    return f"{info.id}: {info.name}"


def column(field: str, title: str, spec: str | None = None, **options: Any) -> dict[str, Any]:
    """A grid's column: of numbers if it has a d3 format, and otherwise of text."""
    if spec is None:
        return {"field": field, "headerName": title, "tooltipField": field, **options}
    formatter = f"params.value == null ? '–' : d3.format('{spec}')(params.value)"
    return {
        "field": field,
        "headerName": title,
        "type": "rightAligned",
        "valueFormatter": {"function": formatter},
        "context": spec,
        **options,
    }


def link_column(field: str, title: str, flex: float) -> dict[str, Any]:
    """Its text leads to the row's `href`."""
    return column(field, title, cellRenderer="RowLink", flex=flex)


def run_title(info: RunInfo) -> list[Any]:
    planned = f" of {info.planned_steps:,}" if info.planned_steps not in (None, info.steps) else ""
    facts = f"Run {info.id} · {info.model} on {info.device} · {info.steps:,}{planned} steps"
    return [html.H1(info.name), badge(info.status), html.Span(facts, className="facts")]
