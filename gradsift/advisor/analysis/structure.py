"""What the backward graph shows of a model's losses, output layers and shared weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from gradsift.records import Graph, Model

# A weight that one pass uses this often is in a loop. A tied one is used two or three times.
_LOOPED = 8


class Structure:
    """Reads one graph. The integers in here have a bit for each parameter."""

    def __init__(self, model: Model, graph: Graph) -> None:
        self._model = model
        self._nodes = nodes = graph.nodes
        self._users = Counter(below for node in nodes for below in node.inputs)
        # The parameters that each node's gradient reaches.
        self._reach = reach = [0] * len(nodes)
        for index, node in reversed(list(enumerate(nodes))):
            reach[index] = 0 if node.parameter is None else 1 << node.parameter
            for below in node.inputs:
                reach[index] |= reach[below]

    def objectives(self) -> list[str | None]:
        """The last layer of each model output that a loss reads. None if it is another model's.

        Outputs that train the same parameters count as one, as do several terms on one output.
        """
        roots = {index for index in range(len(self._nodes)) if index not in self._users}
        found = {0 for root in roots if not self._reach[root]}
        waiting = set(roots)
        for index, node in enumerate(self._nodes):
            if index in waiting and node.outside:
                waiting.update(node.inputs)
            elif index in waiting and node.inputs and self._reach[index]:
                found.add(self._reach[index])
        return [self._last_layer(parameters) for parameters in sorted(found)]

    def output_parameters(self) -> frozenset[int]:
        """The parameters that no later layer with weights builds on."""
        followed = 0
        for node in self._nodes:
            reaches = [self._reach[below] for below in node.inputs]
            if any(one.bit_count() == 1 for one in reaches):
                for one in reaches:
                    followed |= one if one.bit_count() > 1 else 0
        return frozenset(n for n in self._model.learning_parameters() if not followed >> n & 1)

    def recurrent_layers(self) -> list[str]:
        """PyTorch's own recurrent layers, and any layer that a pass calls over and over."""
        model = self._model
        stock = (
            name for name, kind in zip(model.modules, model.types, strict=False) if kind == "RNN"
        )
        return list(dict.fromkeys([*model.recurrent, *stock, *self._looped()]))

    def _looped(self) -> Iterator[str]:
        for index, users in sorted(self._users.items()):
            if users >= _LOOPED and self._reach[index].bit_count() == 1:
                yield self._model.parameters[self._reach[index].bit_length() - 1].layer

    def _last_layer(self, parameters: int) -> str | None:
        layers = reversed(self._model.columns_by_layer().items())
        return next((name for name, own in layers if any(parameters >> n & 1 for n in own)), None)
