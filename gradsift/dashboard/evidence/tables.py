"""The cells and columns that tables of layers and kernels share."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from gradsift.dashboard.figures.names import shortened
from gradsift.dashboard.ui import widgets
from gradsift.records import label

_CHARACTER_PX, _PADDING_PX = 7.2, 24


class NameColumn:
    """A column as wide as its names need. The browser would cut off the ends that differ."""

    def __init__(
        self, field: str, title: str, names: Iterable[str | None], longest: int = 56
    ) -> None:
        self._field = field
        self._shown = shortened(map(label, names), longest)
        widest = max(map(len, [title, *self._shown.values()]))
        self.column = widgets.column(field, title, flex=2.4, tooltipField=f"whole_{field}") | {
            "minWidth": round(_PADDING_PX + _CHARACTER_PX * widest)
        }
        #: The same, with links to each row's `href`.
        self.links = self.column | {"cellRenderer": "RowLink"}

    def cells(self, name: str | None) -> dict[str, str]:
        whole = label(name)
        shown = self._shown.get(whole, whole)
        return {self._field: shown} | ({} if shown == whole else {f"whole_{self._field}": whole})


def cell(value: Any) -> Any:
    """A number as short as a table needs it. JSON has no NaN or infinity, so those are text."""
    if not isinstance(value, float):
        return value
    if math.isfinite(value):
        return float(f"{value:.4g}")
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
