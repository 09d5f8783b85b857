"""How large a k Highway-BP needs, and whether it would be faster here."""

from __future__ import annotations

from typing import Any

from dash import html

from gradsift.advisor.cost.highway_speed import Speeds
from gradsift.advisor.recommendation.highway import MIN_COSINE, HighwayAdvice, advise
from gradsift.dashboard.figures import highway
from gradsift.dashboard.pages.overview import lead
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.canvas import Canvas
from gradsift.dashboard.ui.widgets import card, hint, shown
from gradsift.records import SCOPES, Probe

_WHAT = (
    "Highway-BP keeps only the gradient's paths that cross at most k residual branches, or k steps "
    "of a GRU or an LSTM, and can then work on all of them at once."
)


def draw(canvas: Canvas, view: CachedRun) -> list[Any]:
    data = view.data
    if not data.probes:
        why = canvas.text("why", html.P(advise(data).sentence))
        return [widgets.message("Nothing to measure k on", why, widgets.hint(_WHAT))]
    wanted, cosine = canvas.number(
        "cosine", "Cosine to hold", MIN_COSINE, min=0.5, max=1, step=0.005
    )
    wanted = wanted if 0 < wanted <= 1 else MIN_COSINE
    advice = advise(data, wanted)
    steps = {"latest": "the latest"} | {str(n): f"step {p.step}" for n, p in enumerate(data.probes)}
    chosen, step = canvas.select("probe", "Probe", steps, "latest", 120)
    probe = data.probes[-1 if chosen == "latest" else int(chosen)]
    inner = "recurrent layers" if probe.along == "time" else "branches"
    name, scopes = canvas.select(
        "scope", "Parameters", {"model": "all", "branches": inner}, "branches", 150
    )
    scope = SCOPES.index(name)
    gamma = advice.gamma if any(level.gamma == advice.gamma for level in probe.levels) else 0.0
    assert gamma is not None
    links = {layer: canvas.links.layer(view.info.id, layer) for layer in probe.layers}

    def chart(title: str, key: str, figure: Any, reading: str) -> Any:
        return card(title, canvas.chart(key, figure), hint(reading))

    return [
        html.Section(
            [
                canvas.text(
                    "advice", *lead(advice.sentence.removeprefix("Highway-BP: ")), kind="spaced"
                ),
                widgets.row(
                    canvas.text("k", _tiles(advice)),
                    widgets.row(cosine, scopes, step),
                    kind="spread",
                ),
            ],
            className="card answer",
        ),
        widgets.row(
            chart(
                "Cosine against k",
                "cosines",
                highway.cosines(probe, scope, wanted),
                "Take the first k above the dashed line. γ moves part of a skip into its branch.",
            ),
            chart(
                "Error against k",
                "errors",
                highway.errors(probe, scope),
                "The distance from the true gradient, over its norm. Under 1e-6 it is exact.",
            ),
            chart(
                "Over training",
                "drift",
                highway.over_training(data.probes, scope, gamma, wanted),
                "If later probes lie lower, k is growing: give the rule a min_cosine.",
            ),
            _speed(canvas, view, advice, probe),
            kind="halves",
        ),
        chart(
            "By layer",
            "by-layer",
            highway.by_layer(probe, gamma, links),
            "At the recommended γ. Blue layers still get a wrong gradient at that k.",
        ),
    ]


def _tiles(advice: HighwayAdvice) -> Any:
    return widgets.tiles(
        {
            "Recommended k": "none" if advice.k is None else str(advice.k),
            "γ": shown(advice.gamma, "g"),
            "Its cosine": shown(advice.cosine, ".4f"),
            "Speed here": shown(advice.speedup, ".2f", "×"),
            "With k: exact": shown(advice.exact_speedup, ".2f", "×"),
            "Pays from (projected)": shown(advice.devices, "d", " devices"),
        }
    )


def _speed(canvas: Canvas, view: CachedRun, advice: HighwayAdvice, probe: Probe) -> Any:
    speeds, ks = Speeds(view.data), sorted({level.k or 0 for level in probe.levels})
    if probe.along == "time" and speeds.layers:
        lines = {
            "at k": {k: speeds.of_layers(k) for k in ks},
            "k: exact": dict.fromkeys(ks, speeds.of_layers(None)),
        }
        reading = "The recurrent layers' forward and backward passes, timed here. Stock is 1×."
    else:
        counts = [count for count in (2, 4, 8, 16) if count <= probe.length]
        lines = {"this device": {k: speeds.of_depth(k) for k in ks}}
        lines |= {
            f"{count} devices": {k: speeds.of_depth(k, count) for k in ks} for count in counts
        }
        reading = (
            "A whole step; plain backprop is 1×. On several devices it is a projection, against "
            "sharding the layers in sequence."
        )
    figure = highway.speeds(
        lines, "k", f"speed on {view.info.device}" if probe.along == "time" else "speed"
    )
    return card("Predicted speed", canvas.chart("speeds", figure), hint(reading))
