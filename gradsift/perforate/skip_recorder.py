"""Turns what a step skipped into the records that are stored."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from gradsift.policy import Skipped
from gradsift.records import Flags, Model, Skip

#: Parameters' numbers, or modules' names.
_Members = Collection[int | str]


class SkipRecorder:
    def __init__(self, model: Model) -> None:
        self._parameters = model.parameters
        self._modules = {name: number for number, name in enumerate(model.modules)}
        # Most steps skip what the one before did.
        self._last: dict[str, tuple[_Members, Flags | None]] = {}

    def skips(self, step: int, skipped: Skipped, highways: Collection[str]) -> list[Skip]:
        skips = []
        by_rule: list[tuple[str, _Members]] = [*skipped.kinds]
        by_rule += [("branch_drop", skipped.dropped), ("highway", highways)]
        for rule, members in by_rule:
            if rule not in self._last or self._last[rule][0] != members:
                self._last[rule] = members, self._flags(members)
            if (flags := self._last[rule][1]) is not None:
                skips.append(Skip(step, rule, flags))
        return skips

    def _flags(self, members: _Members) -> Flags | None:
        """None if they stand for no module."""
        parameters = (self._parameters[one] for one in members if isinstance(one, int))
        layers = [parameter.layer for parameter in parameters if parameter.trainable]
        layers += [one for one in members if isinstance(one, str)]
        flags = np.zeros(len(self._modules), dtype=bool)
        flags[[self._modules[layer] for layer in layers]] = True
        return flags if layers else None
