"""The step that shows a model's execution order and branches."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable

from torch import Tensor

from gradsift.attach.graph.pass_selector import MOST_NODES, PassSelector
from gradsift.attach.graph.tracer import GraphTracer
from gradsift.attach.model.target import Target
from gradsift.records import Model


class StructureStep:
    """Reads the graphs of the passes that its selector takes.

    A profile gives up on a very large graph. A policy cannot, so it sets no bound on their size.
    """

    def __init__(self, target: Target, *, bounded: bool = True) -> None:
        self.graph_tracer = GraphTracer(target, bounded=bounded)
        self.calls = self.graph_tracer.calls
        self.selector = PassSelector(target, MOST_NODES if bounded else sys.maxsize)

    def remove(self) -> None:
        self.graph_tracer.remove()

    def on_backward(self, roots: list[Tensor]) -> Callable[[], None] | None:
        traced = self.selector.choose(roots).traced
        self.calls.on_backward(traced=traced)
        seen = self.graph_tracer.add_pass(roots) if traced else None
        return None if seen is None else seen.release

    def model(self) -> Model:
        model = self.graph_tracer.model()
        parameters = tuple(
            dataclasses.replace(one, unused=False) if number in self.selector.reached else one
            for number, one in enumerate(model.parameters)
        )
        return dataclasses.replace(model, parameters=parameters)
