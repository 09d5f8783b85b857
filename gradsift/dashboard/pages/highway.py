"""How large a k Highway-BP needs, and whether it would be faster here."""

from __future__ import annotations

from typing import Any

from dash import html

from gradsift.advisor.cost.highway_speed import Speeds
from gradsift.advisor.recommendation.highway import DEFINITION, MIN_COSINE, HighwayAdvice, advise
from gradsift.dashboard.figures import highway
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, hint, shown
from gradsift.records import SCOPES, Probe

_INTRODUCTION = (
    "Highway-BP is an approximate backward pass. It keeps only those paths of the gradient that go "
    "through at most k residual branches, or through the hidden weights of a GRU or an LSTM at "
    "most k times. It can then work on all blocks or time steps at once. A larger k is slower, "
    "but closer to the true gradient."
)


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    data = run.data
    if not data.probes:
        why = builder.text("why", html.P(advise(data).sentence))
        return [
            widgets.message(
                "Highway-BP was not measured in this run", why, widgets.hint(_INTRODUCTION)
            )
        ]
    wanted, cosine = builder.number(
        "cosine", "Required cosine", MIN_COSINE, 120, min=0.5, max=1, step=0.005
    )
    wanted = wanted if 0 < wanted <= 1 else MIN_COSINE
    advice = advise(data, wanted)
    steps = {"latest": "the latest"} | {str(n): f"step {p.step}" for n, p in enumerate(data.probes)}
    chosen, step = builder.select("probe", "Measured at", steps, "latest", 120)
    probe = data.probes[-1 if chosen == "latest" else int(chosen)]
    inner = "recurrent layers" if probe.along == "time" else "branches"
    name, scopes = builder.select(
        "scope", "Parameters", {"model": "all", "branches": inner}, "branches", 150
    )
    scope = SCOPES.index(name)
    gamma = advice.gamma if any(level.gamma == advice.gamma for level in probe.levels) else 0.0
    assert gamma is not None
    links = {layer: builder.links.layer(run.info.id, layer) for layer in probe.layers}

    def chart(title: str, key: str, figure: Any, reading: str) -> Any:
        return card(title, builder.chart(key, figure), hint(reading))

    return [
        html.Section(
            [
                builder.text(
                    "advice",
                    *widgets.headline(advice.sentence.removeprefix(f"{DEFINITION} ")),
                    kind="spaced",
                ),
                widgets.row(
                    builder.text("k", _tiles(advice)),
                    widgets.row(cosine, scopes, step),
                    kind="spread",
                ),
                hint(_INTRODUCTION),
            ],
            className="card answer",
        ),
        widgets.row(
            chart(
                "Cosine against k",
                "cosines",
                highway.cosines(probe, scope, wanted),
                "A cosine of 1 means the direction of the true gradient, so choose the smallest k "
                "above the dashed line. γ is the share of each skip connection that is treated as "
                "part of its branch.",
            ),
            chart(
                "Error against k",
                "errors",
                highway.errors(probe, scope),
                "The error is the distance from the true gradient, divided by that gradient's "
                "norm. An error of 1e-6 or less is only rounding.",
            ),
            chart(
                "Over training",
                "drift",
                highway.over_training(data.probes, scope, gamma, wanted),
                "If the lines for later steps lie lower, the k that the model needs is growing. "
                "Set min_cosine in the highway rule, so that it raises k during training.",
            ),
            _speed(builder, run, advice, probe),
            kind="halves",
        ),
        chart(
            "By layer",
            "by-layer",
            highway.by_layer(probe, gamma, links),
            "This is each layer's error at the recommended γ. The deeper the blue, the further the "
            "layer's gradient is from the true one at that k.",
        ),
    ]


def _tiles(advice: HighwayAdvice) -> Any:
    return widgets.tiles(
        {
            "Recommended k": "none" if advice.k is None else str(advice.k),
            "γ": shown(advice.gamma, "g"),
            "Cosine at that k": shown(advice.cosine, ".4f"),
            "Speed-up here": shown(advice.speedup, ".2f", "×"),
            "Speed-up with k: exact": shown(advice.exact_speedup, ".2f", "×"),
            "Projected to be faster from": shown(advice.devices, "d", " devices"),
        }
    )


def _speed(builder: PageBuilder, run: CachedRun, advice: HighwayAdvice, probe: Probe) -> Any:
    speeds, ks = Speeds(run.data), sorted({level.k or 0 for level in probe.levels})
    if probe.along == "time" and speeds.layers:
        lines = {
            "at k": {k: speeds.of_layers(k) for k in ks},
            "k: exact": dict.fromkeys(ks, speeds.of_layers(None)),
        }
        reading = (
            "This is the speed of the recurrent layers' forward and backward passes, timed in this "
            "run. PyTorch's own implementation is 1×. With k: exact, nothing is approximated."
        )
    else:
        counts = [count for count in (2, 4, 8, 16) if count <= probe.length]
        lines = {"this device": {k: speeds.of_depth(k) for k in ks}}
        lines |= {
            f"{count} devices": {k: speeds.of_depth(k, count) for k in ks} for count in counts
        }
        reading = (
            "This is the speed of a whole step, where plain backpropagation is 1×. The lines for "
            "several devices are projections, compared with splitting the layers over those "
            "devices and running them in sequence."
        )
    figure = highway.speeds(
        lines, "k", f"speed on {run.info.device}" if probe.along == "time" else "speed"
    )
    return card("Predicted speed", builder.chart("speeds", figure), hint(reading))
