"""Stored runs of any length, made by repeating the records of short real ones."""

import dataclasses
import math
import tempfile
from pathlib import Path

import torch

import gradsift
from gradsift.demo.text import python_reference
from gradsift.demo.workload import Recipe, Training
from gradsift.profiler import budget, plan
from gradsift.profiler.headline import Headline
from gradsift.profiler.thinner import Thinner
from gradsift.records import ACTIVATIONS, DETAILED_STEPS, LOSS, Row, StepRecord
from gradsift.store import Writer, read_run

#: So many steps are trained, and the last `REPEATED` of them then stand for all later ones.
REAL, REPEATED = 200, 100
_POLICY = {"format": 1, "rules": [{"kind": "periodic", "layers": ["blocks.*"], "skip_every": 4}]}


def record(blocks):
    """A real profile of a narrow GPT, and a real run with a policy."""
    torch.set_num_threads(1)
    # Steps this short would be thinned, which would flatter the pages.
    plan._BUDGET = budget._UNNOTICED_MS = math.inf
    recipe = Recipe(REAL, REAL, width=8, context=8, lr=3e-3, depth=blocks, batch=4)
    with tempfile.TemporaryDirectory() as folder:
        db = Path(folder, "real.db")
        for applied in (False, True):
            training = Training(recipe, python_reference(), 5 * REAL)
            pair = training.model, training.optimizer
            with (
                gradsift.apply(*pair, gradsift.Policy(**_POLICY), total_steps=REAL, db=db)
                if applied
                else gradsift.profile(*pair, db=db, steps=REAL)
            ) as run:
                for _ in range(REAL):
                    run.log(loss=training.step())
        return read_run(db, 1), read_run(db, 2)


def _records(data):
    records = [StepRecord(step) for step in data.steps]
    for name, series in data.series.items():
        for step, *row in zip(series.steps, series.values, series.measured, strict=True):
            records[step].series[name] = Row(*row)
    for name in ("kernels", "skips", "probes"):
        for one in getattr(data, name):
            getattr(records[one.step], name).append(one)
    return records


def extend(data, db, steps, *, watch=False):
    """Stores a run of this many steps. A `watch` is measured and thinned as `steps=None` is."""
    writer = Writer(
        db,
        kind=data.info.kind,
        name=None,
        model=data.model,
        device=data.info.device,
        planned_steps=None if watch else steps,
        detail=data.info.detail,
        policy=data.policy,
    )
    if data.graph:
        writer.put(data.graph)
    records, metrics, thinner = _records(data), data.metrics, Thinner(0)
    later = plan.Plan("standard", None)
    activations = next((one for one in records[::-1] if ACTIVATIONS[0] in one.series), None)
    for step in range(steps):
        source = step if step < REAL else REAL - REPEATED + step % REPEATED
        record = records[source]
        if watch and step >= DETAILED_STEPS:
            # The fifth of ten steps reads only norms.
            record = (
                activations if later.reads_activations(step) else records[source // 10 * 10 + 5]
            )
            if record.step.backward_ms is not None or record.step.traced:
                record = records[REAL - 5]
        # The advisor would not search for a policy if the loss had stopped falling.
        fall = min(1.0, REAL / (step + 1)) ** 0.2
        if (loss := record.series.get(LOSS)) is not None:
            fallen = Row(loss.values * fall, loss.measured)
            record = dataclasses.replace(record, series=record.series | {LOSS: fallen})
        if step >= REAL:  # A real profile has no more kernels and probes, however long it is.
            skips = [skip._replace(step=step) for skip in record.skips]
            moved = {"step": record.step._replace(step=step), "skips": skips}
            record = dataclasses.replace(record, **moved, kernels=[], probes=[])
        writer.put(record)
        writer.put(metrics[source]._replace(step=step, value=metrics[source].value * fall))
        if watch and (thinning := thinner.add(step, Headline.of(record))):
            writer.put(thinning)
        if step % 500 == 0:
            writer.flush(600)
    writer.close("finished")
    writer.flush(600)
