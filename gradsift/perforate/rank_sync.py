"""Keeps the ranks of an applied run on one plan.

The schedule's draws are the same everywhere. All else that a decision goes by passes through here,
since masks that differ are silently wrong under DDP and hang FSDP2.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from gradsift.attach.compat import shards
from gradsift.attach.distributed.channel import RankChannel
from gradsift.attach.model.target import Target
from gradsift.errors import PolicyError
from gradsift.records import Floats

_T = TypeVar("_T")


class RankSync:
    """Gives every rank the same inputs to its plan.

    Every rank calls the same methods in the same order. In one process they change nothing.
    """

    def __init__(self, target: Target, channel: RankChannel | None) -> None:
        self.distributed = channel is not None
        self.rank = 0 if channel is None else channel.rank
        self._target = target
        self._channel = channel

    def all_gather(self, value: _T) -> list[_T]:
        """Each rank's, in order."""
        return [value] if self._channel is None else self._channel.exchange(value)

    def require_equal(self, settings: Mapping[str, object]) -> None:
        """Raises on every rank unless they all have the same terms."""
        first, *others = self.all_gather(settings)
        for name in settings:
            if any(other[name] != first[name] for other in others):
                raise PolicyError(
                    f"The policy cannot be applied: the ranks differ in their {name}. "
                    "Give every rank the same, and load a saved state on every rank."
                )

    def all_reduce(self, sums: dict[int, Floats]) -> dict[int, Floats]:
        """From sums over this rank's part of each gradient, the sums over the whole."""
        if self._channel is None:
            return sums
        leads, parameters = self._channel.leads, self._target.parameters
        own = {n: sums[n] for n in sums if leads or shards.is_first_copy(parameters[n])}
        found: dict[int, Floats] = {}
        for part in self._channel.exchange(own):
            for number, values in part.items():
                found[number] = found.get(number, 0) + values
        return found
