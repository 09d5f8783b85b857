"""Recorded timings for real profiles, so that the advice is the same on any machine.

The zoo's own steps are so short that their timings are mostly noise. `timings.json` has each
model's backward graph as it was timed at a large batch; `python -m tests.timings` records it again.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import sqlite3
import tempfile
from pathlib import Path

import torch

import gradsift
from gradsift.records import LOSS, Row
from gradsift.store import documents, locate, read_run
from gradsift.store.arrays import pack_series
from tests import zoo

FILE = Path(__file__).with_suffix(".json")


def _key(model):
    names = repr([(parameter.name, parameter.size) for parameter in model.parameters])
    return f"{model.name}-{hashlib.sha256(names.encode()).hexdigest()[:8]}"


@functools.cache
def _recorded():
    return json.loads(FILE.read_text())


def with_recorded_timings(data, backward_share=None):
    """With `backward_share`, the rest of the step is stretched or shrunk to give that share."""
    graph = documents.GRAPH.validate_python(_recorded()[_key(data.model)])
    graph = dataclasses.replace(
        graph, effects=data.graph.effects, timed_steps=data.graph.timed_steps
    )
    if backward_share is not None:
        step_ms = sum(node.ms for node in graph.nodes) / backward_share
        graph = dataclasses.replace(graph, step_ms=step_ms)
    steps = [step._replace(overhead_ms=0.0) for step in data.steps]
    return dataclasses.replace(data, graph=graph, steps=steps)


def as_a_real_run(data, backward_share=None):
    """With recorded timings, a loss that clearly falls, and the first tenth of a cosine decay.

    The zoo's batches are so small that a few dozen steps do not show the fall.
    """
    data = with_recorded_timings(data, backward_share)
    angle = math.pi / 20 / len(data.steps)
    steps = [step._replace(lr=step.lr * math.cos(angle * step.step) ** 2) for step in data.steps]
    losses = data.series[LOSS]
    falling = dataclasses.replace(losses, values=3 / (2 + losses.steps[:, None] / 10))
    return dataclasses.replace(data, steps=steps, series={**data.series, LOSS: falling})


def store_as_a_real_run(db=None):
    """The same for the latest stored run."""
    data = as_a_real_run(read_run(locate(db)))
    run, losses = data.info.id, data.series[LOSS]
    rows = list(map(Row, losses.values, losses.measured))
    series = {"run_id": run, "name": LOSS, **pack_series(losses.steps.tolist(), rows)}
    with contextlib.closing(sqlite3.connect(locate(db))) as connection, connection:
        execute = connection.execute
        connection.executemany(
            "UPDATE steps SET overhead_ms = 0, lr = ? WHERE run_id = ? AND step = ?",
            [(step.lr, run, step.step) for step in data.steps],
        )
        graph = documents.dump(data.graph)
        execute("UPDATE documents SET body = ? WHERE run_id = ? AND name = 'graph'", [graph, run])
        execute("DELETE FROM series WHERE run_id = ? AND name = ?", [run, LOSS])
        columns = ", ".join(series)
        execute(f"INSERT INTO series ({columns}) VALUES (?, ?, ?, ?, ?, ?, ?)", [*series.values()])


def _record():
    torch.set_num_threads(1)
    zoo.BATCH = 512
    for case in (*zoo.ZOO.values(), zoo.DEEP):
        model = case.new()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        with tempfile.TemporaryDirectory() as folder:
            with gradsift.profile(model, optimizer, db=Path(folder, "runs.db"), probes=False):
                zoo.train(case, model, optimizer, 50)
            data = read_run(locate(Path(folder, "runs.db")))
        graph = json.loads(documents.dump(dataclasses.replace(data.graph, effects={})))
        yield f'"{_key(data.model)}": {json.dumps(graph, separators=",:")}'


if __name__ == "__main__":
    FILE.write_text("{\n" + ",\n".join(_record()) + "\n}\n")
