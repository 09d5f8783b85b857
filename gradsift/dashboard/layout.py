"""The page's fixed frame. Callbacks fill it in, so that a live update resets no zoom or control."""

from __future__ import annotations

from typing import Any

import dash_ag_grid as dag
import dash_mantine_components as dmc
from dash import dcc, html

from gradsift.dashboard.figures import STATISTICS

#: The parts that an applied run has no data for.
PROFILE_ONLY = ("statistic-control", "times-card", "layers-card")
_POLL_MS = 2000
# Plotly would otherwise offer a button that uploads the chart.
_GRAPH_CONFIG: Any = {"displaylogo": False, "showSendToCloud": False}


def _graph(name: str) -> dcc.Graph:
    return dcc.Graph(id=name, config=_GRAPH_CONFIG)


def _hint(text: str = "", **options: Any) -> dmc.Text:
    return dmc.Text(text, size="xs", c="gray.7", **options)


def _card(title: str, *children: Any, control: Any = None, **options: Any) -> dmc.Paper:
    heading = dmc.Group([dmc.Title(title, order=2, size="h5"), control], justify="space-between")
    body = dmc.Stack([heading, *children], gap="xs")
    return dmc.Paper(body, withBorder=True, p="md", miw=0, **options)


def _number(field: str, title: str, spec: str, tip: str) -> dict[str, Any]:
    return {
        "field": field,
        "headerName": title,
        "headerTooltip": tip,
        "type": "rightAligned",
        "cellDataType": "number",
        "valueFormatter": {
            "function": f"params.value == null ? '–' : d3.format('{spec}')(params.value)"
        },
    }


def _layer_grid() -> dag.AgGrid:
    columns = [
        {
            "field": "layer",
            "headerName": "Layer",
            "flex": 2.5,
            "filter": True,
            "cellDataType": "text",
        },
        _number("elements", "Elements", ",", "The size of its parameters"),
        _number("backward_ms", "Backward ms", ".2f", "Its own time in a step"),
        {"field": "bound", "headerName": "Bound by", "headerTooltip": "What limits its kernels"},
        _number("grad_norm", "Norm", ".1e", "Of its gradient"),
        _number("cosine", "Cosine", ".2f", "With the step before"),
        _number("update_ratio", "Update ratio", ".1e", "A step's change over the weights' norm"),
        _number("progress", "Progress", ".1%", "Its share of the first-order loss decrease"),
        _number("redundancy", "Redundancy", ".0%", "Backward time that progress does not match"),
    ]
    return dag.AgGrid(
        id="layers",
        columnDefs=columns,
        defaultColDef={"flex": 1, "minWidth": 122},
        getRowId="params.data.layer",
        dashGridOptions={"rowHeight": 30, "headerHeight": 36, "animateRows": False},
        style={"height": 380},
    )


def _header() -> dmc.Group:
    picker = dmc.Select(
        id="run",
        w=460,
        searchable=True,
        allowDeselect=False,
        placeholder="Choose a run",
        **{"aria-label": "Run"},
    )
    return dmc.Group([dmc.Title("gradsift", order=1, size="h3"), picker], justify="space-between")


def _heat_card() -> dmc.Paper:
    choices = [{"value": name, "label": statistic.title} for name, statistic in STATISTICS.items()]
    control = dmc.Select(
        id="statistic",
        data=choices,
        value="grad_norm",
        size="xs",
        allowDeselect=False,
        maxDropdownHeight=400,
        **{"aria-label": "Statistic"},
    )
    return _card(
        "Layers by steps",
        _graph("heat-map"),
        _hint(id="heat-hint"),
        control=html.Div(control, id="statistic-control"),
    )


def _policy_card() -> dmc.Paper:
    return _card(
        "Policy",
        _hint(id="policy-hint"),
        dmc.Code(id="policy", block=True, className="file"),
        dmc.Code(id="policy-usage", block=True, className="file"),
        dcc.Download(id="policy-file"),
        control=dmc.Button("Download policy.yaml", id="download", size="xs"),
    )


def _run_page() -> dmc.Stack:
    times = _card(
        "Time per layer",
        _graph("times"),
        _hint(
            "The costliest modules, each without the time of the modules inside it. "
            "Freezing a layer saves its weight gradient; its input gradient goes "
            "only if all before it is frozen too."
        ),
        id="times-card",
    )
    layers = _card(
        "Redundancy per layer",
        _layer_grid(),
        _hint(
            "Progress is a layer's share of the loss decrease. Redundancy is the part of its share "
            "of backward time that its progress does not match."
        ),
        id="layers-card",
    )
    return dmc.Stack(
        [
            html.Div(id="summary"),
            html.Div([_heat_card(), _policy_card()], className="wide-and-narrow"),
            html.Div([times, _card("Logged values", _graph("metrics"))], className="halves"),
            layers,
        ]
    )


def frame() -> dmc.MantineProvider:
    content = [
        dcc.Location(id="url", refresh=False),
        dcc.Interval(id="tick", interval=_POLL_MS),
        # What is on show: the page is redrawn only when this changes.
        dcc.Store(id="shown"),
        _header(),
        html.Div(id="message"),
        html.Div(_run_page(), id="page", hidden=True),
    ]
    return dmc.MantineProvider(
        dmc.Container(dmc.Stack(content), size=1500, py="md"),
        theme={"primaryShade": 8, "defaultRadius": "md"},
        forceColorScheme="light",
    )
