"""Collects the levels of one probe."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Literal

import numpy as np

from gradsift.highway.agreement import Agreement
from gradsift.records import SCOPES, Floats, Level, Probe


class Sweep:
    """For each level tried, how closely its gradient agrees with the true gradient."""

    def __init__(
        self,
        agreement: Agreement,
        branches: Collection[int],
        layers: Mapping[str, Collection[int]],
    ) -> None:
        self._agreement = agreement
        self._layers = {name: one for name, one in layers.items() if agreement.has_gradient(one)}
        # Behind a gate that starts at zero, or with frozen branches, there is only the model.
        branches = branches if agreement.has_gradient(branches) else agreement.numbers
        self._members = agreement.members([agreement.numbers, branches, *self._layers.values()])
        self._found: dict[Level, tuple[Floats, Floats]] = {}

    def add(self, level: Level, sums: Floats) -> float:
        """Returns the lower of the model's cosine and the branches'."""
        cosine, _ = self._found[level] = self._agreement.judge(sums, self._members)
        return float(cosine[: len(SCOPES)].min())

    def probe(self, along: Literal["depth", "time"], length: int) -> Probe:
        levels = sorted(self._found, key=lambda level: (level.gamma, level.k))
        cosine, error = np.stack([self._found[level] for level in levels], axis=1)
        return Probe(along, length, tuple(levels), tuple(self._layers), cosine, error)
