"""What an applied run learns about the model from its first step."""

from __future__ import annotations

from dataclasses import dataclass

from gradsift.records import Model


@dataclass(frozen=True)
class Structure:
    """The model's execution order and residual branches, as a backward pass showed them."""

    model: Model
    #: Parameters that must go on requiring a gradient, as they feed a reentrant checkpoint.
    before_checkpoints: frozenset[int] = frozenset()
