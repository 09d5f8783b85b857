"""What several parts of one report need from a profile, each worked out once."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from gradsift.advisor.analysis.structure import Structure
from gradsift.advisor.cost.harm import Harm
from gradsift.records import Model, RunData


class Estimates:
    """A profile's harm model, structure and prefixes, for its findings and advice to share."""

    def __init__(self, data: RunData) -> None:
        self._data = data.in_detail()

    @cached_property
    def harm(self) -> Harm:
        assert self._data.graph is not None
        return Harm(self._data, self._data.graph)

    @cached_property
    def structure(self) -> Structure:
        assert self._data.graph is not None
        return Structure(self._data.model, self._data.graph)

    @cached_property
    def prefixes(self) -> list[frozenset[int]]:
        """Those that leave each output's last layer to train."""
        outputs = self.structure.output_parameters()
        return [prefix for prefix in prefixes(self._data.model) if prefix.isdisjoint(outputs)]


def prefixes(model: Model) -> list[frozenset[int]]:
    """The sets of first layers that end inside no branch and leave something to train."""
    training = model.learning_parameters()
    branches = [training.intersection(branch.parameters) for branch in model.branches or ()]
    holding: dict[int, list[int]] = defaultdict(list)
    for branch, members in enumerate(branches):
        for number in members:
            holding[number].append(branch)
    found = [frozenset[int]()]
    taken: set[int] = set()
    begun: set[int] = set()
    for columns in model.columns_by_layer().values():
        added = training.intersection(columns)
        taken |= added
        begun.update(*(holding[number] for number in added))
        begun = {branch for branch in begun if not branches[branch] <= taken}
        if not begun and len(found[-1]) < len(taken) < len(training):
            found.append(frozenset(taken))
    return found
