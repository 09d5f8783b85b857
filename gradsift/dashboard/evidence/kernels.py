"""The cards and the table of a run's backward kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from dash import html

from gradsift.advisor.analysis.kernels import Bound, bound_of, latest_kernels
from gradsift.dashboard.evidence.layer_choice import name_filter
from gradsift.dashboard.evidence.tables import NameColumn
from gradsift.dashboard.figures import costs
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui import widgets
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, column, hint
from gradsift.records import Kernel, label

_COSTLY = 0.1
_BOUNDS = {bound: f"{bound}-bound" for bound in ("compute", "bandwidth")}
_MOST_BARS, _MOST_ROWS = 8, 1500
_KERNEL_COLUMNS = [
    column("calls", "Calls", ",", flex=0.6, minWidth=64),
    column("ms", "ms", ",.3f", flex=0.7, minWidth=72),
    column("share", "Step share", ".1%", flex=0.8, minWidth=100),
    column("bound", "Limited by"),
]


def grid(builder: PageBuilder, run: CachedRun, kernels: Sequence[Kernel], *, by_layer: bool) -> Any:
    """The costliest first. A table `by_layer` is of several layers, and has room for more."""
    step_ms, everything = run.time.step_ms if run.time else 0.0, latest_kernels(run.data)
    names = NameColumn(
        "kernel", "Kernel", (one.kernel for one in everything), 50 if by_layer else 26
    )
    layers = NameColumn("layer", "Layer", (one.layer for one in everything if by_layer))
    rows = [
        {
            "key": str(place),
            "href": None if one.layer is None else builder.links.layer(run.info.id, one.layer),
            "calls": one.calls,
            "ms": round(one.total_ms, 4),
            "share": round(one.total_ms / step_ms, 5) if step_ms > 0 else None,
            "intensity": round(one.flops / one.bytes, 2)
            if one.flops is not None and one.bytes
            else None,
            "bound": bound_of(one, run.info.device) or "–",
        }
        | names.cells(one.kernel)
        | layers.cells(one.layer)
        for place, one in enumerate(sorted(kernels, key=lambda one: -one.total_ms)[:_MOST_ROWS])
    ]
    columns = [names.column, *_KERNEL_COLUMNS]
    if not by_layer:
        return builder.grid("kernels", columns, rows, 7)
    intensity = column("intensity", "FLOPs per byte", ".1f", minWidth=130)
    return builder.grid("kernels", [layers.links, *columns, intensity], rows)


def cards(builder: PageBuilder, run: CachedRun) -> list[Any]:
    step_ms = run.time.step_ms if run.time and run.time.step_ms > 0 else 1.0
    kernels = latest_kernels(run.data)
    totals = _by_name(run, kernels)
    wanted, search = builder.search("kernels", "Filter by layer or kernel", "blocks.1 mm")
    tests = [name_filter(word, run.data.model) for word in wanted.split()]
    matching = [k for k in kernels if all(test(label(k.layer)) or test(k.kernel) for test in tests)]
    bars = builder.chart("kernel-bars", costs.kernel_bars(totals[:_MOST_BARS], step_ms))
    return [
        widgets.row(
            card(
                "The slowest backward kernels",
                widgets.wide(bars),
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
            grid(builder, run, matching, by_layer=True),
            hint(
                "These are from the latest step in which kernels were timed. The table shows at "
                f"most the {_MOST_ROWS:,} slowest."
            ),
            controls=[search],
        ),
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
                time.backward,
                one.bound,
            ),
        ]
        for one in run.kernels
        # The layer's typical time, as in the table above, and not that of the one traced step.
        if one.layer is not None
        and (time := run.module_times.get(one.layer))
        and time.backward > _COSTLY * step_ms
    ]
    if not totals:
        return [html.P("No kernel has been timed in this run.", className="soft")]
    return [html.P(one) for one in found] or [
        html.P("No single kernel or layer takes that much of a step.")
    ]
