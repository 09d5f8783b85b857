"""Ends a run, once, whatever asks for that."""

from __future__ import annotations

import os
from collections.abc import Callable

from gradsift.attach.distributed.channel import RankChannel
from gradsift.attach.hooks.errors import reraise_if_users
from gradsift.attach.lifecycle.opening import AnyWriter
from gradsift.attach.lifecycle.record_queue import RecordQueue
from gradsift.errors import warn
from gradsift.records import Status


class RunCloser:
    """Ends a run: takes its hooks off, stores its last steps, and closes its writer.

    It calls `detach` first. `on_ended` comes last, unless the user's own exception gets in between.
    """

    def __init__(
        self,
        writer: AnyWriter,
        channel: RankChannel | None,
        queue: RecordQueue,
        *,
        detach: Callable[[], None],
        on_ended: Callable[[Status], None],
    ) -> None:
        self.ended = False
        #: The process that the run belongs to. A forked DataLoader worker inherits a copy of it.
        self.pid = os.getpid()
        #: What to call once the writer has closed, whatever went wrong before.
        self.finally_call: list[Callable[[], None]] = []
        self._writer = writer
        self._channel = channel
        self._queue = queue
        self._detach = detach
        self._on_ended = on_ended

    def end(self, status: Status) -> None:
        if self.ended:
            return
        self.ended = True
        self._queue.always_wait(briefly=status != "finished")
        try:
            self._detach()
            self._queue.add_previous_step()
        except Exception as error:  # It must not replace the exception that the loop is raising.
            reraise_if_users(error)
            warn(
                f"The last steps of run {self._writer.id} could not be stored, because of an error "
                f"in gradsift ({type(error).__name__}: {error})."
            )
        finally:
            if self._channel is not None:
                self._channel.leave()
            self._writer.close(status)
            for action in self.finally_call:
                action()
        self._on_ended(status)

    def send_last_steps(self) -> None:
        """The process is about to die, perhaps inside a hook, so nothing is taken off."""
        self.ended = True
        self._queue.always_wait(briefly=True)
        self._queue.add_previous_step()
