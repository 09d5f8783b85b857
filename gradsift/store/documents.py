"""The stored form of a run's model and graph, and of a trial: JSON."""

from __future__ import annotations

import dataclasses
import json

from pydantic import TypeAdapter

from gradsift.records import Graph, Model, Trial

MODEL = TypeAdapter(Model)
GRAPH = TypeAdapter(Graph)
TRIAL = TypeAdapter(Trial)


def dump(document: Model | Graph) -> str:
    if isinstance(document, Model):
        return MODEL.dump_json(document, exclude_defaults=True).decode()
    return GRAPH.dump_json(document, exclude_defaults=True).decode()


def dump_trial(trial: Trial) -> str:
    # Not by pydantic, which writes null for the NaN that a diverged run scores.
    return json.dumps(dataclasses.asdict(trial))
