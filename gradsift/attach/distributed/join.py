"""Finds out whether every rank has attached to a run."""

from __future__ import annotations

from collections.abc import Callable

from gradsift.attach.device.clock import Clock
from gradsift.attach.distributed.channel import RankChannel
from gradsift.attach.lifecycle.record_queue import RecordQueue


class RankJoin:
    """Decides, once, whether a run goes on together with the other ranks or without them."""

    def __init__(
        self,
        channel: RankChannel | None,
        clock: Clock,
        queue: RecordQueue,
        *,
        on_joined: Callable[[], None],
        on_alone: Callable[[RankChannel], None],
    ) -> None:
        self._undecided = channel
        self._clock = clock
        self._queue = queue
        self._on_joined = on_joined
        self._on_alone = on_alone

    def join(self) -> None:
        """Call it after the ranks have shared a collective: by then, all that will attach have."""
        channel, self._undecided = self._undecided, None
        if channel is None:
            return
        self._clock.stamp().wait()
        if channel.complete():
            self._on_joined()
        else:
            channel.leave()
            self._queue.gatherer = None
            self._on_alone(channel)
