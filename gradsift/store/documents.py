"""The stored form of a run's model and graph: JSON, with default values left out."""

from __future__ import annotations

from pydantic import TypeAdapter

from gradsift.records import Graph, Model

MODEL = TypeAdapter(Model)
GRAPH = TypeAdapter(Graph)


def dump(document: Model | Graph) -> str:
    if isinstance(document, Model):
        return MODEL.dump_json(document, exclude_defaults=True).decode()
    return GRAPH.dump_json(document, exclude_defaults=True).decode()
