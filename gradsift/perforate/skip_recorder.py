"""Turns what a step skipped into the records that are stored."""

from __future__ import annotations

import numpy as np

from gradsift.perforate.mechanisms.base import Done
from gradsift.records import Flags, Model, Skip

#: Parameters' indices, or modules' names.
_Members = frozenset[int | str]


class SkipRecorder:
    """Makes a step's rows of the table `skips`: one for each kind of rule that did anything."""

    def __init__(self, model: Model) -> None:
        self._parameters = model.parameters
        self._modules = {name: number for number, name in enumerate(model.modules)}
        # Most steps skip what the one before did.
        self._last: dict[str, tuple[_Members, Flags | None]] = {}

    def skips(self, step: int, done: Done) -> list[Skip]:
        by_kind: dict[str, _Members] = {}
        for kind, some in done:
            by_kind[kind] = by_kind[kind] | some if kind in by_kind else some
        skips = []
        for kind, members in by_kind.items():
            if kind not in self._last or self._last[kind][0] != members:
                self._last[kind] = members, self._flags(members)
            if (flags := self._last[kind][1]) is not None:
                skips.append(Skip(step, kind, flags))
        return skips

    def _flags(self, members: _Members) -> Flags | None:
        """None if they stand for no module."""
        parameters = (self._parameters[one] for one in members if isinstance(one, int))
        layers = [parameter.layer for parameter in parameters if parameter.trainable]
        layers += [one for one in members if isinstance(one, str)]
        flags = np.zeros(len(self._modules), dtype=bool)
        flags[[self._modules[layer] for layer in layers]] = True
        return flags if layers else None
