"""What the Highway-BP probe measures."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradsift.records.series import Floats

#: The first columns of a probe: all parameters, and those of branches or recurrent layers alone.
SCOPES = ("model", "branches")


class Level(NamedTuple):
    """One setting of Highway-BP, which says how much of the true gradient it keeps."""

    #: The most costly Jacobians that a path may cross. None for all of them.
    k: int | None = None
    #: The share of each skip path that counts as costly.
    gamma: float = 0.0


class RecurrentTiming(NamedTuple):
    """One recurrent layer's forward and backward passes, each way, timed side by side."""

    layer: str
    #: PyTorch's own passes. The name is a stored key.
    stock_ms: float
    exact_ms: float
    #: Highway-BP at k = 0, and what each further iteration adds.
    base_ms: float
    iteration_ms: float

    def ms(self, k: int | None) -> float:
        return self.exact_ms if k is None else self.base_ms + k * self.iteration_ms


class PassTimes(NamedTuple):
    """A residual model's backward pass: whole, without weight gradients, and its trunk alone."""

    whole_ms: float
    input_ms: float
    trunk_ms: float


@dataclass(frozen=True)
class Probe:
    """How close Highway-BP came to the true gradient of one backward pass."""

    #: Through residual connections, or through a recurrent layer's steps.
    along: Literal["depth", "time"]
    #: How many of those the longest path passes. From this k on, the gradient is exact.
    length: int
    levels: tuple[Level, ...]
    layers: tuple[str, ...]
    #: A row for each level. The columns are the `SCOPES`, then the layers.
    cosine: Floats
    relative_error: Floats
    races: tuple[RecurrentTiming, ...] = ()
    passes: PassTimes | None = None
    #: Set by the store, from the step that holds it.
    step: int = 0
