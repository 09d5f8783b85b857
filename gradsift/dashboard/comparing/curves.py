"""The curves of the runs that are compared, against time and against steps."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradsift.advisor.comparison.outcomes import Curve
from gradsift.dashboard.figures import base, lines
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.dashboard.ui.widgets import card, hint

COLOURS = {"baseline": base.GREY, "policy": base.BLUE, "control": base.ORANGE}


def curve_cards(
    builder: PageBuilder,
    logged: Mapping[str, Sequence[Mapping[str, Curve]]],
    metric: str | None,
    target: float | None = None,
) -> list[Any]:
    """`logged` has each role's runs. It draws `metric` if that has curves, or else the loss."""
    runs = [run for arm in logged.values() for run in arm]
    name = next(
        (
            name
            for name in (metric, "loss")
            if name and runs and all(name in run and len(run[name].steps) > 1 for run in runs)
        ),
        None,
    )
    by_time = by_step = base.empty("To see curves, log the loss or the metric during training.")
    if name is not None:
        spare, drawn = itertools.cycle(base.LINES), []
        for role, arm in logged.items():
            colour = COLOURS.get(role) or next(spare)
            drawn += [
                lines.Line(role, one.steps, one.smoothed(), colour, one.seconds, seed > 0)
                for seed, one in enumerate(run[name] for run in arm)
            ]
        # A line far from the curves would flatten them, and a logarithmic axis has no zero.
        values = np.concatenate([line.values for line in drawn])
        if target is not None and not ((values <= target).any() and (values >= target).any()):
            target = None
        by_time = lines.curves(
            drawn, "training time (s)", name, target, span=builder.zoom("by-time")
        )
        drawn = [line._replace(seconds=None) for line in drawn]
        by_step = lines.curves(drawn, "step", name, target, span=builder.zoom("by-step"))
    return [
        card(
            "Against wall time",
            builder.chart("by-time", by_time),
            hint(
                "A policy is worth using if it ends better than the control, which is a run "
                "without a policy, shortened to take the same time. A value that is logged at "
                "every step is drawn as its mean over 20 steps."
            ),
        ),
        card(
            "Against steps",
            builder.chart("by-step", by_step),
            hint(
                "The distance from the baseline is the quality that skipping cost. Faint lines "
                "are the runs with other seeds, and red bands mark NaN or infinite values."
            ),
        ),
    ]
