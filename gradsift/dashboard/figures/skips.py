"""What a policy skips, by layer and step."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gradsift.advisor.cost.preview import SkipMap
from gradsift.dashboard.figures import base, maps
from gradsift.dashboard.figures.base import Figure, numbers


def skip_map(skips: SkipMap, links: Mapping[str, str]) -> Figure:
    if not skips.layers:
        return base.empty("No layer is skipped.")
    rows, shown = maps.merged_rows(skips.layers)
    row_names = [base.text(name) for name in shown]
    trace = {
        "type": "heatmap",
        "x": skips.edges,
        "y": row_names,
        "z": numbers(np.maximum.reduceat(skips.shares, rows), 2),
        "zmin": 0,
        "zmax": 1,
        "ygap": int(len(shown) <= 60),
        "colorscale": maps.SHARES,
        "colorbar": maps.colour_bar("steps skipped", tickformat=".0%", len=140),
        "hovertemplate": "%{y}<br>near step %{x:,.0f}: in %{z:.0%} of steps<extra></extra>",
    }
    return maps.heat_map([trace], shown, "skips", maps.row_links(skips.layers, links), 420)
