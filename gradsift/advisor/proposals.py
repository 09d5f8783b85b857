"""The rules that a profile's evidence supports. Each proposer is a function in `PROPOSERS`."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradsift.advisor.layers import LayerSummary, rate_still_rising
from gradsift.policy import BranchDrop, Freeze
from gradsift.policy.names import shortest
from gradsift.records import Graph, Model, RunData

# An update-to-weight ratio near this is that of a layer which is learning in earnest.
_LEARNING_RATIO = 1e-3
# The rest has to be able to fit the task alone.
_MOST_FROZEN = 0.5
# (An effect under this, is dropped at this rate.) No branch is dropped always: it would not learn.
_DROP_RATES = ((0.15, 0.75), (0.3, 0.5))


@dataclass(frozen=True)
class Proposal:
    rules: tuple[Freeze | BranchDrop, ...]
    #: What the rules do, as the subject of a sentence; with no rules, why there are none.
    text: str


def _freeze_prefix(data: RunData, graph: Graph, layers: Sequence[LayerSummary]) -> Proposal:
    """Freeze the first layers, if they were trained before and now hardly move."""
    model = data.model
    prefix = _first_half(model, layers)
    columns = model.columns_by_layer()
    chosen = {number for summary in prefix for number in columns[summary.layer]}
    judged = [p for n in chosen if (p := model.parameters[n]).trainable and p.trained is not None]
    if 2 * sum(p.size for p in judged if p.trained) <= sum(p.size for p in judged):
        return Proposal(
            (), "its first layers do not look pretrained, so they need to go on learning"
        )
    # Weighted by cost: a tiny table that moves fast says little about the layers around it.
    ratio = statistics.fmean(
        [summary.update_ratio or 0.0 for summary in prefix],
        [summary.backward_ms or 1e-9 for summary in prefix],
    )
    if ratio >= _LEARNING_RATIO:
        return Proposal(
            (), f"a step still moves its first layers by {ratio:.2%}, too much to freeze"
        )
    if rate_still_rising(data):
        return Proposal(
            (), "the learning rate was still rising, so profile for longer to judge freezing"
        )

    order = {name: position for position, name in enumerate(model.layers)}
    numbers = sorted(chosen, key=lambda number: order[model.parameters[number].layer])
    names = shortest(
        [name for number in numbers for name in model.parameters[number].names],
        [name for n, p in enumerate(model.parameters) if n not in chosen for name in p.names],
    )
    reason = (
        f"These first layers were already trained, and a step moves them by only {ratio:.3%} "
        "of their norm. With them frozen, the backward pass stops early."
    )
    text = f"Freezing the first {len(prefix)} of {len(layers)} layers"
    return Proposal((Freeze(layers=tuple(names), reason=reason),), text)


def _first_half(model: Model, layers: Sequence[LayerSummary]) -> Sequence[LayerSummary]:
    # A little over, so that the middle of a stack of equal blocks counts.
    budget = 1.05 * _MOST_FROZEN * sum(summary.backward_ms or 0.0 for summary in layers)
    costs = itertools.accumulate(summary.backward_ms or 0.0 for summary in layers)
    length = min(sum(cost <= budget for cost in costs), len(layers) - 1)
    # Stop at the end of a branch rather than inside one.
    ends = {branch.name for branch in model.branches or ()}
    whole = [position + 1 for position in range(length) if layers[position].layer in ends]
    return layers[: whole[-1] if whole else length]


def _drop_branches(data: RunData, graph: Graph, layers: Sequence[LayerSummary]) -> Proposal:
    """Drop the branches that change the passing gradient least."""
    branches = [branch.name for branch in data.model.branches or ()]
    if not branches:
        return Proposal((), "it has no residual branch to drop")
    rules = []
    floor = 0.0
    for ceiling, rate in _DROP_RATES:
        names = [name for name in branches if floor <= graph.effects.get(name, 1.0) < ceiling]
        floor = ceiling
        if names:
            largest = max(graph.effects[name] for name in names)
            reason = f"Each changes the gradient that passes it by {largest:.0%} or less."
            rules.append(BranchDrop(layers=tuple(names), rate=rate, reason=reason))
    if not rules:
        return Proposal((), f"every residual branch changes the gradient by over {floor:.0%}")
    count = sum(len(rule.layers) for rule in rules)
    text = f"Leaving {count} of {len(branches)} residual branches out of some backward passes"
    return Proposal(tuple(rules), text)


#: In order of preference.
PROPOSERS: tuple[Callable[[RunData, Graph, Sequence[LayerSummary]], Proposal], ...] = (
    _freeze_prefix,
    _drop_branches,
)
