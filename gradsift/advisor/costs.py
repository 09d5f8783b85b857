"""Prices a policy on the measured backward graph.

An operation runs if the loss still reaches it and it still leads to something that trains. So
where a layer sits matters more than its size: one trainable embedding keeps a whole pass alive.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradsift.policy import Policy, Schedule, Skipped
from gradsift.records import Graph, Model

#: Stands in for an unknown length, which hardly matters to a policy that counts in shares.
ANY_LENGTH = 10_000
_SAMPLED_STEPS = 1000


def predict(policy: Policy, model: Model, graph: Graph, total_steps: int) -> float:
    """The share of a whole run's time that the policy saves."""
    schedule = Schedule(policy, model, total_steps)
    count = min(total_steps, _SAMPLED_STEPS)
    steps = ((np.arange(count) + 0.5) * total_steps / count).astype(int).tolist()
    return min(1.0, saved_ms([schedule.at(step) for step in steps], model, graph) / graph.step_ms)


def saved_ms(plans: Sequence[Skipped], model: Model, graph: Graph) -> float:
    """The mean time that these steps save. Sets of steps are integers, a bit for each step."""
    always = (1 << len(plans)) - 1
    frozen = [0] * len(model.parameters)
    dropped: dict[str | None, int] = {}
    for position, plan in enumerate(plans):
        bit = 1 << position
        for number in plan.frozen:
            frozen[number] |= bit
        for branch in plan.dropped:
            dropped[branch] = dropped.get(branch, 0) | bit

    nodes = graph.nodes
    needed = [0] * len(nodes)
    for index, node in reversed(list(enumerate(nodes))):
        if node.parameter is not None:
            needed[index] = always & ~frozen[node.parameter]
        elif not node.inputs:
            needed[index] = always  # An input that asks for a gradient of its own.
        for below in node.inputs:
            needed[index] |= needed[below]
        needed[index] &= ~dropped.get(node.branch, 0)

    saved = 0.0
    reached: dict[int, int] = {}
    updated: dict[int, int] = {}
    for index, node in enumerate(nodes):
        runs = reached.get(index, always) & needed[index]
        for below in node.inputs:
            reached[below] = reached.get(below, 0) | runs
        if node.parameter is not None and model.parameters[node.parameter].trainable:
            updated[node.parameter] = updated.get(node.parameter, 0) | runs
        parts = [(1.0, runs)]
        if node.shares:
            parts = [(s, runs & needed[b]) for s, b in zip(node.shares, node.inputs, strict=True)]
        saved += node.ms * sum(share * (always & ~steps).bit_count() for share, steps in parts)

    if elements := sum(model.parameters[number].size for number in updated):
        left_alone = sum(
            model.parameters[number].size * (always & ~steps).bit_count()
            for number, steps in updated.items()
        )
        saved += graph.optimizer_ms * left_alone / elements
    return saved / len(plans)
