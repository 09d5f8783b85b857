"""Wires the store to the page."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from dash import Dash, Input, Output, State, _dash_renderer, ctx, no_update
from dash.exceptions import PreventUpdate

from gradsift import advisor
from gradsift.dashboard import figures, layout, panels
from gradsift.errors import GradsiftError
from gradsift.policy.schema import to_text
from gradsift.records import RunData, RunInfo
from gradsift.store import list_runs, read_run

_HIDDEN = {"display": "none"}


def _requested(runs: list[RunInfo], pathname: str | None) -> str | None:
    """The run that an address names. The front page follows a live run, or the latest profile."""
    if name := (pathname or "").strip("/").removeprefix("runs/"):
        return name
    best = max(runs, key=lambda r: (r.status == "running", r.kind == "profile", r.id), default=None)
    return None if best is None else str(best.id)


def create_dash(db: Path) -> Dash:
    # Mantine needs React 19. Dash ships it, but serves 18 unless told.
    _dash_renderer._set_react_version(max(_dash_renderer._available_react_versions))
    app = Dash(
        __name__,
        title="gradsift",
        update_title="",
        assets_folder=str(Path(__file__).parent / "assets"),
    )
    app.layout = layout.frame()

    @functools.lru_cache(maxsize=2)
    def read(run: int, steps: int, status: str) -> RunData:
        """Keyed by progress too, so that a live run is read again."""
        return read_run(db, run)

    @app.callback(
        Output("shown", "data"),
        Output("run", "data"),
        Output("run", "value"),
        Output("url", "pathname"),
        Input("tick", "n_intervals"),
        Input("url", "pathname"),
        Input("run", "value"),
        State("shown", "data"),
        State("run", "data"),
    )
    def follow(_: int, pathname: str | None, picked: str | None, shown: Any, listed: Any) -> Any:
        address: Any = no_update
        # Not by what triggered this call: Dash drops a choice's call if a poll overtakes it.
        if picked and picked != str((shown or {}).get("run")):
            pathname = address = f"/runs/{picked}"
        runs: list[RunInfo] = []
        now: dict[str, Any] = {}
        try:
            runs = list_runs(db)
            if (name := _requested(runs, pathname)) is not None:
                info = next((r for r in runs if str(r.id) == name), None) or read_run(db, name).info
                now = {"run": info.id, "steps": info.steps, "status": info.status}
        except GradsiftError as error:
            now = {"problem": str(error)}
        choices = [{"value": str(info.id), "label": panels.run_label(info)} for info in runs[::-1]]
        value = str(now["run"]) if "run" in now else None
        changes = ((now, shown), (choices, listed), (value, picked))
        return (*(no_update if new == old else new for new, old in changes), address)

    @app.callback(
        output={
            "message": Output("message", "children"),
            "hidden": Output("page", "hidden"),
            "summary": Output("summary", "children"),
            "policy": Output("policy", "children"),
            "policy_hint": Output("policy-hint", "children"),
            "usage": Output("policy-usage", "children"),
            "no_download": Output("download", "disabled"),
            "times": Output("times", "figure"),
            "metrics": Output("metrics", "figure"),
            "layers": Output("layers", "rowData"),
            "profile_only": [Output(part, "style") for part in layout.PROFILE_ONLY],
        },
        inputs={"shown": Input("shown", "data")},
        prevent_initial_call=True,
    )
    def draw_page(shown: dict[str, Any]) -> dict[str, Any]:
        def instead(message: Any) -> dict[str, Any]:
            kept: dict[str, Any] = dict.fromkeys(ctx.outputs_grouping, no_update)
            kept["profile_only"] = [no_update] * len(layout.PROFILE_ONLY)
            return kept | {"message": message, "hidden": True}

        if "run" not in shown:
            return instead(panels.problem(shown["problem"]) if shown else panels.first_run())
        try:
            data = read(**shown)
            report = advisor.report(data)
        except GradsiftError as error:
            return instead(panels.problem(str(error)))
        is_profile = data.info.kind == "profile"
        return {
            "message": None,
            "hidden": False,
            "summary": panels.summary(report),
            "policy": to_text(report.policy) if report.policy else "",
            "policy_hint": panels.policy_hint(report),
            "usage": panels.APPLY if is_profile and report.policy else "",
            "no_download": report.policy is None,
            "times": figures.layer_times(data),
            "metrics": figures.metrics(data),
            "layers": panels.layer_rows(report),
            "profile_only": [{} if is_profile else _HIDDEN] * len(layout.PROFILE_ONLY),
        }

    @app.callback(
        Output("heat-map", "figure"),
        Output("heat-hint", "children"),
        Input("shown", "data"),
        Input("statistic", "value"),
        prevent_initial_call=True,
    )
    def draw_heat_map(shown: dict[str, Any] | None, statistic: str) -> tuple[Any, str]:
        if not shown or "run" not in shown:
            raise PreventUpdate
        try:
            data = read(**shown)
        except GradsiftError:
            raise PreventUpdate from None  # `draw_page` shows the message.
        if data.info.kind == "apply":
            return figures.skip_map(data), "The share of steps in which each layer was skipped."
        reading = figures.STATISTICS[statistic].reading
        hint = f"{reading} Grey was not measured; orange-red is NaN or infinite."
        return figures.statistic_map(data, statistic), hint

    @app.callback(
        Output("policy-file", "data"),
        Input("download", "n_clicks"),
        State("policy", "children"),
        prevent_initial_call=True,
    )
    def download(_: int, text: str) -> dict[str, str]:
        return {"content": text, "filename": "policy.yaml", "type": "application/yaml"}

    return app
