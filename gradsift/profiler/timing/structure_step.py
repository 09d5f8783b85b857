"""The step that shows a model's execution order and branches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from torch import Tensor

from gradsift.attach.graph.tracer import GraphTracer
from gradsift.attach.model.target import Target
from gradsift.profiler.timing.pass_selector import MOST_NODES, PassSelector
from gradsift.records import Model


class StructureStep:
    """Reads the graphs of the passes that its selector takes."""

    def __init__(self, target: Target) -> None:
        self.graph_tracer = GraphTracer(target)
        self.calls = self.graph_tracer.calls
        self.selector = PassSelector(target, MOST_NODES)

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
