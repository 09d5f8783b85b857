"""The quantities that the pages draw, and the page that draws each.

A check names one of them as its `statistic`, and its findings then link to that page.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsift import statistics
from gradsift.advisor.analysis.layers import by_layer
from gradsift.records import (
    DEAD_AFTER,
    FP16_RANGE,
    HEADS,
    SATURATED_AFTER,
    ZERO_ROWS,
    RunData,
    Series,
)
from gradsift.statistics.labels import Labels, Threshold

#: Series with a column for each module, which the Activations page draws.
ACTIVATIONS = {
    "std": Labels(
        title="Output's standard deviation",
        description="The standard deviation of a module's output. About 1 is usual. A steady rise "
        "or fall with depth points to the initialisation.",
        unit="standard deviation",
    ),
    "abs_max": Labels(
        title="Largest magnitude",
        description="The largest magnitude in a module's output.",
        unit="magnitude",
    ),
    "zero_share": Labels(
        title="Zero elements",
        description="The share of the elements of a module's output that are zero. About half is "
        "usual after a ReLU.",
        unit="share",
        span=(0, 1),
    ),
    DEAD_AFTER: Labels(
        title="Dead units",
        description="Of the ReLU after a layer, the share of the units that are zero for every "
        "input in the batch.",
        unit="share",
        span=(0, 1),
        threshold=Threshold("over", 0.85, "dead"),
    ),
    SATURATED_AFTER: Labels(
        title="Saturated units",
        description="Of the tanh or sigmoid after a layer, the share of the results that are at an "
        "end of its range.",
        unit="share",
        span=(0, 1),
        threshold=Threshold("over", 0.85, "saturated"),
    ),
    FP16_RANGE: Labels(
        title="Float16 range used",
        description="The largest magnitude in a module's float16 output, as a share of 65504.",
        unit="share",
        span=(0, 1),
        threshold=Threshold("over", 0.25, "near the limit"),
    ),
    "saved_bytes": Labels(
        title="Saved memory",
        description="The bytes that a module's own operations save for the backward pass.",
        unit="bytes",
    ),
}
#: Likewise, for the Redundancy page.
_OF_MODULES_GRADIENTS = {
    ZERO_ROWS: Labels(
        title="Zero rows",
        description="The share of the rows of a linear layer's output gradient that are all zero, "
        "as they are for padding and ignored labels. The `rows` rule leaves them out, which is an "
        "exact saving: the gradients stay the same.",
        unit="share",
        span=(0, 1),
    ),
    HEADS[1]: Labels(
        title="Most similar heads",
        description="The largest cosine between the gradients of two heads of an attention module.",
        unit="cosine",
        span=(-1, 1),
        threshold=Threshold("over", 0.9, "similar"),
    ),
}
#: Columns of the `steps` table, which the Timing page draws: a title, and a unit.
STEP_COLUMNS = {
    "wall_ms": ("Whole step", "ms"),
    "data_ms": ("Waiting for data", "ms"),
    "optimizer_ms": ("Optimizer", "ms"),
    "page_faults": ("Page faults", "page faults"),
}
_OTHERS = {
    "loss": ("timeline", "Loss"),
    "total_norm": ("timeline", "Norm of the whole gradient"),
    "lr": ("timeline", "Learning rate"),
    "modules": ("model", "The model's modules"),
    "backward_ms": ("timing", "Backward time"),
    "communication_ms": ("timing", "Communication"),
    "lag_ms": ("timing", "Waiting for the slowest rank"),
}


def of_gradients() -> dict[str, Labels]:
    """Those that the Redundancy page draws."""
    return {one.name: one.labels for one in statistics.STATISTICS} | _OF_MODULES_GRADIENTS


def place_of(quantity: str) -> tuple[str, str]:
    """The page that draws it, and its title there."""
    places = (
        _OTHERS
        | {name: ("timing", title) for name, (title, _) in STEP_COLUMNS.items()}
        | {name: ("activations", labels.title) for name, labels in ACTIVATIONS.items()}
        | {name: ("redundancy", labels.title) for name, labels in of_gradients().items()}
    )
    return places[quantity]


def is_by_module(quantity: str) -> bool:
    """Whether it is stored for each module, rather than for each parameter."""
    return quantity in ACTIVATIONS or quantity in _OF_MODULES_GRADIENTS


def by_group(data: RunData, quantity: str, groups: Sequence[Sequence[str]]) -> Series:
    """A column for each group of modules. Bytes add up. Otherwise the largest value counts."""
    if not is_by_module(quantity):
        columns = data.model.columns_by_layer()
        return by_layer(
            data, quantity, [[n for one in own for n in columns[one]] for own in groups]
        )
    series, places = data.series[quantity], {name: n for n, name in enumerate(data.model.modules)}
    if not groups:
        return Series.empty(0)
    order = [places[name] for group in groups for name in group]
    starts = np.cumsum([0, *map(len, groups[:-1])])
    combine, nothing = (np.add, 0.0) if quantity == "saved_bytes" else (np.maximum, -np.inf)
    values = np.where(series.measured, series.values, nothing)[:, order]
    measured = np.logical_or.reduceat(series.measured[:, order], starts, axis=1)
    combined = combine.reduceat(values, starts, axis=1)
    return Series(series.steps, np.where(measured, combined, np.nan), measured)
