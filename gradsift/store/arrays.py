"""The stored form of arrays.

A row for each step and parameter would be slow to write and to read, and SQLite's REAL loses NaN.
So steps are little-endian int64, flags are bits (the first is the highest), and the data is the
measured values alone, as little-endian float64 in row order.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsift.records import Flags, Level, PassTimes, Probe, RecurrentTiming, Row, Series


def pack_flags(flags: Flags) -> bytes:
    return np.packbits(flags).tobytes()


def unpack_flags(packed: bytes, count: int) -> Flags:
    return np.unpackbits(np.frombuffer(packed, np.uint8), count=count).astype(bool)


def pack_series(steps: Sequence[int], rows: Sequence[Row]) -> dict[str, Any]:
    width = max(len(row.values) for row in rows)
    rows = [row.widened(width) for row in rows]
    measured = np.stack([row.measured for row in rows])
    return {
        "first_step": steps[0],
        "width": measured.shape[1],
        "steps": np.asarray(steps, "<i8").tobytes(),
        "measured": pack_flags(measured),
        "data": np.stack([row.values for row in rows])[measured].astype("<f8").tobytes(),
    }


def unpack_series(chunks: Sequence[Any], width: int | None = None) -> Series:
    """Join one series' stored rows, given in step order. Earlier ones may be narrower."""
    steps = np.frombuffer(b"".join(chunk.steps for chunk in chunks), "<i8").astype(np.int64)
    widest = max(width or 0, *(chunk.width for chunk in chunks))
    measured = np.zeros((len(steps), widest), bool)
    start = 0
    for chunk in chunks:
        count = len(chunk.steps) // 8
        flags = unpack_flags(chunk.measured, count * chunk.width)
        measured[start : start + count, : chunk.width] = flags.reshape(count, chunk.width)
        start += count
    stored = np.concatenate([np.frombuffer(chunk.data, "<f8") for chunk in chunks])
    if measured.all():
        values = stored.reshape(measured.shape)
    else:
        values = np.full(measured.shape, np.nan)
        values[measured] = stored
    # A row may be committed just before the grown model that names its last columns.
    return Series(steps, values[:, :width], measured[:, :width])


def pack_probe(probe: Probe) -> dict[str, Any]:
    """The data is the cosines, then the relative errors."""
    body = {
        "along": probe.along,
        "length": probe.length,
        "levels": probe.levels,
        "layers": probe.layers,
        "races": [race._asdict() for race in probe.races],
        "passes": probe.passes and probe.passes._asdict(),
    }
    data = np.stack([probe.cosine, probe.relative_error]).astype("<f8").tobytes()
    return {"body": json.dumps(body), "data": data}


def unpack_probe(row: Any) -> Probe:
    body = json.loads(row.body)
    cosine, error = np.frombuffer(row.data, "<f8").reshape(2, len(body["levels"]), -1)
    return Probe(
        step=row.step,
        along=body["along"],
        length=body["length"],
        levels=tuple(Level(*level) for level in body["levels"]),
        layers=tuple(body["layers"]),
        cosine=cosine,
        relative_error=error,
        races=tuple(RecurrentTiming(**race) for race in body["races"]),
        passes=body["passes"] and PassTimes(**body["passes"]),
    )
