"""A stored run as tables: pandas frames, CSV and JSON."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import math
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradsift import statistics
from gradsift.errors import GradsiftError
from gradsift.policy import Policy
from gradsift.policy.schema import to_data
from gradsift.records import (
    ACTIVATIONS,
    HEADS,
    MAGNITUDE_BINS,
    MAGNITUDE_EDGES,
    SCOPES,
    TIMINGS,
    ZERO_ROWS,
    Flags,
    Integers,
    Kernel,
    Metric,
    RunData,
    Step,
)

if TYPE_CHECKING:
    import pandas as pd

# A spreadsheet runs text that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class _Column:
    """One column of a table, with the cells that are empty flagged apart from NaN."""

    values: NDArray[Any]
    #: None if every value is present.
    measured: Flags | None = None

    def at(self, rows: Integers) -> _Column:
        return _Column(self.values[rows], None if self.measured is None else self.measured[rows])

    def cells(self) -> list[Any]:
        cells = self.values.astype(object)
        if self.measured is not None:
            cells[~self.measured] = None
        return cells.tolist()


_Table = dict[str, _Column]


def _from_records(records: Sequence[Any], kind: type, first: Sequence[str] = ()) -> _Table:
    """A column for each field of the records' class, with those in `first` at the front."""
    hints, table = typing.get_type_hints(kind), {}
    for name in dict.fromkeys([*first, *hints]):
        values = [getattr(record, name) for record in records]
        measured = np.array([value is not None for value in values], dtype=bool)
        table[name] = _Column(np.array(values, dtype=_dtype(hints[name])), measured)
    return table


def _dtype(hint: Any) -> type:
    """An optional number is a float, so that NaN can stand for None."""
    alternatives = typing.get_args(hint)
    if str in (hint, *alternatives):
        return object
    return float if alternatives else hint


def _from_series(data: RunData, names: Sequence[str], **labels: Sequence[str]) -> _Table:
    """A row wherever the first series was measured."""
    first = data.series[names[0]]
    rows, columns = np.nonzero(first.measured)
    table = {"step": _Column(first.steps[rows])}
    table |= {name: _Column(np.array(texts, object)[columns]) for name, texts in labels.items()}
    for name in names:
        series = data.series[name].at(first.steps)
        table[name] = _Column(series.values[rows, columns], series.measured[rows, columns])
    return table


def _gradients(data: RunData) -> _Table:
    parameters = data.model.parameters
    return _from_series(
        data,
        [statistic.name for statistic in statistics.stored()],
        parameter=[p.name for p in parameters],
        layer=[p.layer for p in parameters],
    )


def _histograms(data: RunData) -> _Table:
    series = data.series["histogram"]
    rows, columns = np.nonzero(series.measured)
    numbers, bins = np.divmod(columns, MAGNITUDE_BINS)
    return {
        "step": _Column(series.steps[rows]),
        "parameter": _Column(np.array([p.name for p in data.model.parameters], object)[numbers]),
        "low": _Column(MAGNITUDE_EDGES[bins]),
        "high": _Column(MAGNITUDE_EDGES[bins + 1]),
        "share": _Column(series.values[rows, columns]),
    }


def _skips(data: RunData) -> _Table:
    counts = [int(skip.modules.sum()) for skip in data.skips]
    modules = [number for skip in data.skips for number in np.flatnonzero(skip.modules)]
    return {
        "step": _Column(np.array([skip.step for skip in data.skips], np.int64).repeat(counts)),
        "layer": _Column(np.array(data.model.modules, object)[modules]),
        "rule": _Column(np.array([skip.rule for skip in data.skips], object).repeat(counts)),
    }


class _HighwayRow(NamedTuple):
    """One row of the `highway` table."""

    step: int
    scope: str
    layer: str | None
    k: int
    gamma: float
    cosine: float
    relative_error: float


def _highway(data: RunData) -> _Table:
    rows = []
    for probe in data.probes:
        columns = [*((scope, None) for scope in SCOPES), *(("layer", n) for n in probe.layers)]
        rows += [
            _HighwayRow(probe.step, *column, level.k or 0, level.gamma, cosines[at], errors[at])
            for at, column in enumerate(columns)
            for level, cosines, errors in zip(
                probe.levels, probe.cosine, probe.relative_error, strict=True
            )
        ]
    return _from_records(rows, _HighwayRow)


_TABLES: dict[str, Callable[[RunData], _Table]] = {
    "gradients": _gradients,
    # The order of the columns is public, and differs from that of the record's fields.
    "steps": lambda data: _from_records(
        data.steps, Step, first=("step", "wall_ms", "data_ms", "optimizer_ms", "lr")
    ),
    "timings": lambda data: _from_series(data, (*TIMINGS, ZERO_ROWS), layer=data.model.modules),
    "kernels": lambda data: _from_records(data.kernels, Kernel),
    "histograms": _histograms,
    "heads": lambda data: _from_series(data, HEADS, layer=data.model.modules),
    "highway": _highway,
    "skips": _skips,
    "metrics": lambda data: _from_records(data.metrics, Metric),
    "activations": lambda data: _from_series(data, ACTIVATIONS, layer=data.model.modules),
}
TABLE_NAMES = tuple(_TABLES)


def _table(data: RunData, name: str) -> _Table:
    if name not in _TABLES:
        raise GradsiftError(f"There is no table {name!r}. Choose from {', '.join(TABLE_NAMES)}.")
    return _TABLES[name](data)


def _rows(table: _Table) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.cells() for column in table.values()), strict=True)


def frame(data: RunData, name: str) -> pd.DataFrame:
    import pandas as pd  # Slow to import, and the command line never needs it.

    return pd.DataFrame({key: column.values for key, column in _table(data, name).items()})


def as_csv(data: RunData, name: str) -> str:
    table = _table(data, name)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(table)
    writer.writerows(
        [f"'{v}" if isinstance(v, str) and v.startswith(_FORMULA_STARTS) else v for v in row]
        for row in _rows(table)
    )
    return text.getvalue()


def as_json(data: RunData, name: str) -> str:
    return json.dumps(_json_rows(_table(data, name)), allow_nan=False) + "\n"


def page(
    data: RunData, name: str, window: slice, layer: str | None, from_step: int
) -> tuple[int, list[dict[str, Any]]]:
    """How many rows match, and those in the window as plain data."""
    table = _table(data, name)
    matching = table["step"].values >= from_step
    if layer is not None:
        if "layer" not in table:
            raise GradsiftError(f"The table {name!r} has no layers. Leave that filter out.")
        matching &= table["layer"].values == layer
    rows = np.flatnonzero(matching)[window]
    return int(matching.sum()), _json_rows({key: one.at(rows) for key, one in table.items()})


def _json_rows(table: _Table) -> list[dict[str, Any]]:
    return [dict(zip(table, map(_json_number, row), strict=True)) for row in _rows(table)]


def jsonable(value: Any) -> Any:
    """Records as plain data that is valid JSON."""
    if isinstance(value, Policy):
        return to_data(value)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return _json_number(value)


def _json_number(value: Any) -> Any:
    """JSON has no NaN or infinity, and null means not measured, so these go as text."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
