"""How large a k Highway-BP needs, and whether it would be faster here."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from dash import html

from gradsift.advisor.cost.highway_speed import Speeds
from gradsift.advisor.recommendation.highway import (
    DEFINITION,
    MIN_COSINE,
    HighwayAdvice,
    advise,
    judged,
)
from gradsift.dashboard.figures import highway
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, hint, shown
from gradsift.records import SCOPES, Probe

_COSINE = "Required cosine"
_INTRODUCTION = (
    "Highway-BP is an approximate backward pass. It keeps only those paths of the gradient that go "
    "through at most k residual branches, or through the hidden weights of a GRU or an LSTM at "
    "most k times. It can then work on all blocks or time steps at once. A larger k is slower, "
    "but closer to the true gradient."
)


def required_cosine(query: Mapping[str, str]) -> float:
    """The one in the address, which the Policy page goes by too."""
    with contextlib.suppress(KeyError, ValueError):
        if 0 < (wanted := float(query["cosine"])) <= 1:
            return wanted
    return MIN_COSINE


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    data, wanted = run.data.in_detail(), required_cosine(builder.query)
    if not data.probes:
        why = builder.text("why", html.P(advise(data).sentence))
        return [
            widgets.message(
                "Highway-BP was not measured in this run", why, widgets.hint(_INTRODUCTION)
            )
        ]
    advice = run.recommendation("balanced", None, wanted).highway
    typed, cosine = builder.number("cosine", _COSINE, MIN_COSINE, 120, min=0, max=1, step=0.005)
    mistakes = [f"“{_COSINE}” must be above 0 and at most 1, so the page shows {wanted:g}."]
    probes = [probe for probe in data.probes if probe.along == advice.along]
    steps = {"latest": "the latest"} | {str(n): f"step {p.step}" for n, p in enumerate(probes)}
    chosen, step = builder.select("probe", "Measured at", steps, "latest", 120)
    probe = probes[-1 if chosen == "latest" else int(chosen)]
    inner = "recurrent layers" if probe.along == "time" else "branches"
    scope, scopes = builder.select(
        "scope", "Parameters", {"model": "all", "branches": inner}, "model", 150
    )
    gamma = advice.gamma if any(level.gamma == advice.gamma for level in probe.levels) else 0.0
    assert gamma is not None
    links = {layer: builder.links.layer(run.info.id, layer) for layer in probe.layers}

    def chart(title: str, key: str, figure: Any, reading: str, *controls: Any) -> Any:
        return card(title, builder.chart(key, figure), hint(reading), controls=controls)

    return [
        html.Section(
            [
                builder.text(
                    "advice",
                    *_headline(advice),
                    widgets.bullets(mistakes * (typed != wanted), "warnings"),
                    kind="spaced",
                ),
                widgets.row(builder.text("k", _tiles(advice)), cosine, kind="spread"),
                hint(_INTRODUCTION),
            ],
            className="card answer",
        ),
        widgets.row(
            chart(
                "Cosine against k",
                "cosines",
                highway.cosines(judged(probes), wanted, advice.k),
                "A cosine of 1 means the direction of the true gradient. Each point is the lowest "
                "one measured, leaving out the first measurement if there are more. The marked k "
                "is the smallest that reaches the required cosine. γ is the share of each skip "
                "connection that is treated as part of its branch.",
            ),
            chart(
                "Over training",
                "drift",
                highway.over_training(probes, gamma, wanted, advice.k),
                "If the lines for later steps lie lower, the k that the model needs is growing. "
                "Set `min_cosine` in the policy's rule, so that it raises k during training.",
            ),
            chart(
                "Error against k",
                "errors",
                highway.errors(probe, SCOPES.index(scope)),
                "The error is the distance from the true gradient, divided by that gradient's "
                "norm. An error of a millionth or less is only rounding.",
                scopes,
                step,
            ),
            _speed(builder, run, probes),
            kind="halves",
        ),
        chart(
            "Error by layer",
            "by-layer",
            highway.by_layer(probe, gamma, links),
            "This is each layer's error at the recommended γ, and at the step that is chosen "
            "above. The deeper the blue, the further its gradient is from the true one at that k.",
        ),
    ]


def _headline(advice: HighwayAdvice) -> list[Any]:
    text = advice.sentence.removeprefix(f"{DEFINITION} ")
    if advice.rule is not None and advice.rule.exact:
        text = f"The exact setting is the one to use here, and it approximates nothing. {text}"
    return widgets.headline(text)


def _tiles(advice: HighwayAdvice) -> Any:
    rule = advice.rule_to_try()
    return widgets.tiles(
        {
            "Smallest k that reaches it": "none" if advice.k is None else str(advice.k),
            "k on the Policy page": str(rule.k) if rule and rule.k != advice.k else None,
            "γ": shown(advice.gamma, "g"),
            "Cosine at that k": shown(advice.cosine, ".6g"),
            "Speed at that k": shown(advice.speedup, ".2f", "×"),
            "Speed when exact": shown(advice.exact_speedup, ".2f", "×"),
            "Projected to be faster from": shown(advice.devices, "d", " devices"),
        }
    )


def _speed(builder: PageBuilder, run: CachedRun, probes: Sequence[Probe]) -> Any:
    speeds, probe = Speeds(run.data.in_detail()), probes[-1]
    ks = sorted({level.k or 0 for one in probes for level in one.levels})
    if probe.along == "time" and speeds.layers:
        lines = {
            "at k": {k: speeds.of_layers(k) for k in ks},
            "exact": dict.fromkeys(ks, speeds.of_layers(None)),
        }
        reading = (
            "This is the speed of the recurrent layers' forward and backward passes, timed in this "
            "run. PyTorch's own implementation is 1×. The exact setting approximates nothing."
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
