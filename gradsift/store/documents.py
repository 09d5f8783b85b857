"""The stored form of a run's documents, and of a trial: JSON."""

from __future__ import annotations

import dataclasses
import json

from pydantic import TypeAdapter

from gradsift.records import Events, Graph, Model, Thinning, Trial, UnfinishedTrial

MODEL = TypeAdapter(Model)
GRAPH = TypeAdapter(Graph)
EVENTS = TypeAdapter(Events)
THINNING = TypeAdapter[Thinning | None](Thinning | None)
TRIAL = TypeAdapter(Trial)
UNFINISHED = TypeAdapter(UnfinishedTrial)
#: How an unfinished trial's text starts, which tells it from a finished one in the same table.
UNFINISHED_START = '{"key":'
# `read_run` finds a run's trials by searching their text, so these must stay as they are.
_SEPARATORS = (",", ":")


def dump(document: Model | Graph | Events | Thinning | Trial | UnfinishedTrial) -> str:
    # Not by pydantic, which writes null for the NaN that a diverged run gives.
    if isinstance(document, Model):
        return json.dumps(
            MODEL.dump_python(document, exclude_defaults=True), separators=_SEPARATORS
        )
    if isinstance(document, Graph):
        return json.dumps(
            GRAPH.dump_python(document, exclude_defaults=True), separators=_SEPARATORS
        )
    return json.dumps(dataclasses.asdict(document), separators=_SEPARATORS)
