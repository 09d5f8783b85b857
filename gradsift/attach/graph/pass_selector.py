"""Chooses the backward passes of a step that are traced, so that a trace has a bounded size."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.attach.graph.ops import nodes_behind
from gradsift.attach.model.target import Target

MOST_PASSES = 8
#: For a step's structure, its timings and its probe.
MOST_NODES = 100_000
# The first micro-batch differs from the rest: it sets the gradients that they add to.
_OF_A_KIND = 2


class Choice(NamedTuple):
    """What to do with one outermost backward pass, and with the passes nested in it."""

    traced: bool
    #: Its number among the traced passes, or that of the one that stands for it. None if none does.
    number: int | None


class PassSelector:
    """Takes the first two passes of each kind, while they fit in the step's limits.

    Passes are of one kind if they reach the same parameters, as micro-batches do.
    """

    def __init__(self, target: Target, most_nodes: int) -> None:
        self.most_nodes = most_nodes
        #: The parameters that any pass has reached.
        self.reached: set[int] = set()
        #: For each traced pass, how many passes it stands for, counting itself.
        self.weights: list[int] = []
        #: How many passes no traced one stands for.
        self.left_out = 0
        self._target = target
        self._nodes_left = most_nodes
        self._counts: Counter[frozenset[int]] = Counter()
        self._latest: dict[frozenset[int], int] = {}
        self._choice = Choice(False, None)

    def choose(self, roots: list[Tensor]) -> Choice:
        if autograd.in_backward():
            return self._choice
        kind, nodes = self._survey(roots)
        self.reached |= kind
        fits = len(self.weights) < MOST_PASSES and nodes <= self._nodes_left
        traced = fits and self._counts[kind] < _OF_A_KIND
        if traced:
            self._nodes_left -= nodes
            self._counts[kind] += 1
            self._latest[kind] = len(self.weights)
            self.weights.append(0)
        self._choice = Choice(traced, self._latest.get(kind))
        if self._choice.number is None:
            self.left_out += 1
        else:
            self.weights[self._choice.number] += 1
        return self._choice

    def _survey(self, roots: list[Tensor]) -> tuple[frozenset[int], int]:
        """The parameters that a pass reaches, and its nodes. It stops past the limit."""
        self._target.refresh_gathered_copies()
        parameters, count = set(), 0
        for count, node in enumerate(nodes_behind(roots, folded=self._target.folded), 1):
            if count > self.most_nodes:
                break
            if autograd.is_accumulator(node):
                parameters.add(self._target.parameter_number(autograd.leaf_of(node)))
        return frozenset(number for number in parameters if number is not None), count
