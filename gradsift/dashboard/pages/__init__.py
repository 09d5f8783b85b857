"""The pages. Each is a function of a `PageBuilder` and runs. `RUN_PAGES` lists a run's tabs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gradsift.dashboard.pages import (
    activations,
    highway,
    layer,
    model,
    overview,
    policy,
    redundancy,
    timeline,
    timing,
)
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.records import RunKind


class Page(NamedTuple):
    """One of a run's tabs: its title, the function that draws it, and the runs that have it."""

    title: str
    draw: Callable[[PageBuilder, CachedRun], list[Any]]
    kinds: tuple[RunKind, ...] = ("profile",)
    #: Whether `gradsift report --html` has it.
    offline: bool = False


#: By the last part of the address.
RUN_PAGES = {
    "": Page("Overview", overview.draw, ("profile", "apply"), offline=True),
    "timeline": Page("Timeline", timeline.draw, offline=True),
    "redundancy": Page("Redundancy", redundancy.draw, offline=True),
    "activations": Page("Activations", activations.draw, offline=True),
    "model": Page("Model", model.draw, offline=True),
    "layer": Page("Layer", layer.draw),
    "timing": Page("Timing", timing.draw, offline=True),
    "highway": Page("Highway", highway.draw),
    "policy": Page("Policy", policy.draw, ("profile", "apply"), offline=True),
}
