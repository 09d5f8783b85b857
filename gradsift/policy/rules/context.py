"""What a rule is told: about the step that it plans, and about the profile that it is tried on."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradsift.policy.history import History
from gradsift.records import Floats, Model


@dataclass
class StepContext:
    """The step that is being planned."""

    step: int
    history: History
    #: The policy's seed.
    seed: int = 0
    #: How far the `ramp` guard has risen, up to 1.
    ramp: float = 1.0
    #: The guards that have held a rule back in this step so far.
    held_by: set[str] = field(default_factory=set)

    def draws(self, names: tuple[str, ...]) -> Floats:
        """A uniform number in [0, 1) for each name, fixed by the seed and the step."""
        return _draws(self.seed, self.step, names)


# Cached, since the dashboard simulates the same steps again after every change to a policy.
@functools.lru_cache(maxsize=4096)
def _draws(seed: int, step: int, names: tuple[str, ...]) -> Floats:
    # A hash has no state to resume, and leaves the user's random generators alone.
    hashes = (hashlib.blake2b(f"{seed}/{step}/{name}".encode(), digest_size=6) for name in names)
    return np.array([int.from_bytes(one.digest(), "big") / 2**48 for one in hashes])


@dataclass(frozen=True)
class ProfileFacts:
    """What a profile measured, for a rule to choose its settings by."""

    model: Model
    #: A ratio of a layer's gradient norm to its average that about a fifth of them were under,
    #: and that exact share.
    low_norm: tuple[float, float] | None = None
    #: The parameters of ever more of the first layers, starting with the empty set.
    prefixes: Sequence[frozenset[int]] = (frozenset(),)
    #: Each parameter's share of the loss decrease.
    loss_shares: Floats = field(default_factory=lambda: np.zeros(0))

    @property
    def first_layer(self) -> str:
        """A name for it that a rule can use. The root module has none of its own."""
        return next(iter(self.model.columns_by_layer())) or self.model.parameters[0].name

    def loss_share(self, parameters: Collection[int]) -> float:
        return float(self.loss_shares[list(parameters)].sum())
