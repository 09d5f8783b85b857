"""Condenses the timed steps into one graph with a typical time for each node."""

from __future__ import annotations

import statistics
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradsift.profiler.timing import TimedPass
from gradsift.records import Floats, Graph, Node

# The latest steps say most about the rest of the run, and a bound keeps memory flat.
_WINDOW = 15


@dataclass(frozen=True)
class _Sample:
    #: Tells apart the steps of a model whose graph changes.
    shape: int
    ms: Floats
    step_ms: float
    optimizer_ms: float
    reading_ms: float
    effects: dict[int, float]


class TypicalStep:
    def __init__(self, module_names: Sequence[str]) -> None:
        self._names = module_names
        self._samples: deque[_Sample] = deque(maxlen=_WINDOW)
        self._shapes: dict[int, list[TimedPass]] = {}

    def add(
        self,
        passes: list[TimedPass],
        effects: dict[int, float],
        step_ms: float,
        optimizer_ms: float,
        reading_ms: float,
    ) -> None:
        shape = hash(tuple((op.name, op.slots) for one in passes for op in one.seen.ops))
        ms = 1e3 * np.concatenate([one.seconds for one in passes])
        self._samples.append(_Sample(shape, ms, step_ms, optimizer_ms, reading_ms, effects))
        self._shapes[shape] = passes
        self._shapes = {sample.shape: self._shapes[sample.shape] for sample in self._samples}

    def graph(self) -> Graph:
        """The commonest graph among the latest timed steps."""
        [(shape, _)] = Counter(sample.shape for sample in reversed(self._samples)).most_common(1)
        samples = [sample for sample in self._samples if sample.shape == shape]
        step_ms = statistics.median(sample.step_ms for sample in samples)
        # As shares of their own step, so that a machine whose speed drifts does not skew them.
        ms = step_ms * np.median([sample.ms / sample.step_ms for sample in samples], axis=0)

        nodes: list[Node] = []
        for timed in self._shapes[shape]:
            first = len(nodes)
            cuts = {r.cut: self._names[r.module] for r in timed.seen.residuals}
            nodes += [
                Node(
                    ms=round(float(ms[first + index]), 5),
                    inputs=tuple(first + below for below in op.inputs),
                    shares=timed.shares[index],
                    parameter=op.parameter,
                    branch=cuts.get(index),
                )
                for index, op in enumerate(timed.seen.ops)
            ]
        effects: dict[str, list[float]] = {}
        for sample in self._samples:
            for module, effect in sample.effects.items():
                effects.setdefault(self._names[module], []).append(effect)
        return Graph(
            nodes=tuple(nodes),
            step_ms=step_ms,
            optimizer_ms=statistics.median(sample.optimizer_ms for sample in samples),
            reading_ms=statistics.median(sample.reading_ms for sample in samples),
            timed_steps=len(samples),
            reentrant=any(timed.seen.nested for timed in self._shapes[shape]),
            effects={name: statistics.median(values) for name, values in effects.items()},
        )
