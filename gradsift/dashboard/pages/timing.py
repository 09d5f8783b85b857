"""Where the time goes: over the module tree, and by kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from dash import html

from gradsift.advisor.analysis import ranks
from gradsift.advisor.analysis.kernels import Bound, bound_of, latest_kernels
from gradsift.dashboard.figures import base, costs, lines
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, column, hint
from gradsift.records import Kernel, ancestors, label

_COSTLY = 0.1
_BOUNDS = {bound: f"{bound}-bound" for bound in ("compute", "bandwidth")}
_MOST_BARS, _MOST_ROWS = 8, 1500
_WAITS = {
    "communication": ("communication_ms", base.RUST),
    "wait for the slowest rank": ("lag_ms", base.SKY),
}
_EAGER = (
    "The model is compiled, so its layers were timed in extra eager passes. Their times are scaled "
    "to add up to the compiled forward and backward passes. A layer that the compiler fuses with "
    "its neighbours, such as a norm, takes less time than it shows here. Kernels are not timed."
)
KERNEL_COLUMNS = [
    column("kernel", "Kernel", flex=3.6),
    column("calls", "Calls", ",", flex=0.6, minWidth=64),
    column("ms", "ms", ".3f", flex=0.7, minWidth=72),
    column("share", "Step share", ".1%", flex=0.8, minWidth=100),
    column("bound", "Limited by"),
]


def kernel_rows(
    builder: PageBuilder, run: CachedRun, kernels: Sequence[Kernel]
) -> list[dict[str, Any]]:
    """The costliest first."""
    step_ms = run.time.step_ms if run.time else 0.0
    return [
        {
            "key": str(place),
            "layer": label(one.layer),
            "href": None if one.layer is None else builder.links.layer(run.info.id, one.layer),
            "kernel": one.kernel,
            "calls": one.calls,
            "ms": round(one.total_ms, 4),
            "share": round(one.total_ms / step_ms, 5) if step_ms > 0 else None,
            "intensity": round(one.flops / one.bytes, 2)
            if one.flops is not None and one.bytes
            else None,
            "bound": bound_of(one, run.info.device) or "–",
        }
        for place, one in enumerate(sorted(kernels, key=lambda one: -one.total_ms)[:_MOST_ROWS])
    ]


def draw(builder: PageBuilder, run: CachedRun) -> list[Any]:
    orders = {"phase": "phase, then module", "module": "module, then phase"}
    order, pick = builder.select("order", "Split by", orders, "phase")
    times = run.module_times
    holders = {above: above for name in times for above in list(ancestors(name))[-2:0:-1]}
    top, within = builder.select("within", "Within", {" ": "the whole model"} | holders, " ", 220)
    if top in holders:
        inside = ((name, time) for name, time in times.items() if top in ancestors(name))
        times = {name[len(top) + 1 :]: time for name, time in inside}
    step_ms = run.time.step_ms if run.time and run.time.step_ms > 0 else 1.0
    tree = costs.icicle(times, holders.get(top, run.info.model), step_ms, by_phase=order == "phase")
    kernels = latest_kernels(run.data)
    totals = _by_name(run, kernels)
    wanted, search = builder.search("filter", "Filter by layer or kernel", "mm")
    matching = [
        k for k in kernels if wanted.strip().casefold() in f"{label(k.layer)} {k.kernel}".casefold()
    ]
    columns = [
        widgets.link_column("layer", "Layer", 2.6),
        *KERNEL_COLUMNS,
        column("intensity", "FLOPs per byte", ".1f", minWidth=130),
    ]
    reading = (
        "A box's width is its time in a typical step. Click a box to zoom in, and click the top "
        "box to go back. Freezing a layer saves the time of its weight gradient. The time of its "
        "input gradient is saved only if every layer before it is frozen too."
    )
    legend = hint(reading, {phase: title for phase, (title, _) in costs.PHASES.items()})
    if run.time and run.time.layers_timed_eagerly:
        # Its real kernels are not timed, so the cards about those would be empty.
        said = builder.text("eager", html.P(_EAGER), kind="spaced")
        chart = builder.chart("icicle", tree)
        title = "Time over the module tree, timed eagerly"
        return [*_ranks(builder, run), card(title, said, chart, legend, controls=[within, pick])]
    return [
        *_ranks(builder, run),
        card(
            "Time over the module tree",
            builder.chart("icicle", tree),
            legend,
            controls=[within, pick],
        ),
        widgets.row(
            card(
                "The slowest backward kernels",
                builder.chart("kernel-bars", costs.kernel_bars(totals[:_MOST_BARS], step_ms)),
                hint(
                    "Times are summed over all layers. The dashed line is 10% of a step.", _BOUNDS
                ),
            ),
            card(
                "Kernels that take over 10% of a step",
                builder.text("costly", *_costly(builder, run, totals, step_ms), kind="spaced"),
                hint(
                    "A bandwidth-bound kernel mostly waits for memory, so fusing or skipping it "
                    "helps most. A compute-bound kernel needs fewer FLOPs or lower precision."
                ),
            ),
            kind="wide-first",
        ),
        card(
            "Backward kernels by layer",
            builder.grid("kernels", columns, kernel_rows(builder, run, matching)),
            hint(
                "These are from the latest step in which kernels were timed. The table shows at "
                f"most the {_MOST_ROWS:,} slowest."
            ),
            controls=[search],
        ),
    ]


def _ranks(builder: PageBuilder, run: CachedRun) -> list[Any]:
    if (said := ranks.describe(run.data)) is None:
        return []
    steps = ranks.untraced_steps(run.data)
    drawn = []
    for name, (field, colour) in _WAITS.items():
        if known := [step for step in steps if getattr(step, field) is not None]:
            numbers, ms = np.array([(step.step, getattr(step, field)) for step in known]).T
            drawn.append(lines.Line(name, numbers.astype(np.int64), ms, colour))
    figure = (
        lines.curves(drawn, "step", "ms", height=250)
        if drawn
        else base.empty("No step has been stored yet.")
    )
    return [
        card(
            "Waiting for other ranks",
            builder.text("ranks", html.P(said), kind="spaced"),
            builder.chart("waits", figure),
            hint(
                "Communication is the time that every rank waits for collective operations. The "
                "faster ranks also wait for the slowest one to arrive."
            ),
        )
    ]


def _by_name(run: CachedRun, kernels: Sequence[Kernel]) -> list[tuple[str, float, Bound | None]]:
    """Each with what limits most of its time, the costliest first."""
    times: dict[str, dict[Bound | None, float]] = defaultdict(lambda: defaultdict(float))
    for kernel in kernels:
        times[kernel.kernel][bound_of(kernel, run.info.device)] += kernel.total_ms
    found = [(name, sum(ms.values()), max(ms, key=ms.__getitem__)) for name, ms in times.items()]
    return sorted(found, key=lambda one: -one[1])


def _costly(
    builder: PageBuilder,
    run: CachedRun,
    totals: Sequence[tuple[str, float, Bound | None]],
    step_ms: float,
) -> list[Any]:
    def line(subject: Any, ms: float, bound: Bound | None) -> list[Any]:
        limit = f", and is {bound}-bound" if bound else ""
        return [html.B(subject), f" takes {ms / step_ms:.0%} of a step{limit}."]

    found = [line(*one) for one in totals if one[1] > _COSTLY * step_ms]
    found += [
        [
            "The backward pass of ",
            *line(
                builder.link(label(one.layer), builder.links.layer(run.info.id, one.layer)),
                one.total_ms,
                one.bound,
            ),
        ]
        for one in run.kernels
        if one.layer is not None and one.total_ms > _COSTLY * step_ms
    ]
    if not totals:
        return [html.P("No kernel has been timed in this run.", className="soft")]
    return [html.P(one) for one in found] or [
        html.P("No single kernel or layer takes that much of a step.")
    ]
