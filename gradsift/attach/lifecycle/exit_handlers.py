"""Ends a run that no `with` block or `close` will: at exit, with its cell, or on SIGTERM."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable
from typing import Any

from gradsift.attach.compat.patches import DESTROY_PROCESS_GROUP
from gradsift.attach.hooks.errors import from_signal_handler
from gradsift.attach.lifecycle import sigterm
from gradsift.attach.lifecycle.notebook import tie_to_cell
from gradsift.attach.lifecycle.opening import AnyWriter
from gradsift.records import Status

_FLUSH_S = 2.0


def status_after(error: BaseException | None) -> Status:
    if error is None:
        return "finished"
    if isinstance(error, KeyboardInterrupt) or from_signal_handler(error):
        return "interrupted"
    return "finished" if isinstance(error, SystemExit) and not error.code else "failed"


class ExitHandlers:
    """Ends a run when its process or its notebook cell ends, if nothing has closed it by then.

    `send_last_steps` is for SIGTERM. `gather_ranks` fetches the other ranks' parts of those steps
    while the process group still exists.
    """

    def __init__(
        self,
        writer: AnyWriter,
        close: Callable[[Status], None],
        send_last_steps: Callable[[], None],
        gather_ranks: Callable[[], None] | None,
    ) -> None:
        self._writer = writer
        self._close = close
        self._send_last_steps = send_last_steps
        self._gather_ranks = gather_ranks
        self._earlier_error = getattr(sys, "last_value", None)
        atexit.register(self._at_exit)
        self._untie = tie_to_cell(lambda error: close(status_after(error)))
        sigterm.watch(self)
        if gather_ranks is not None:
            DESTROY_PROCESS_GROUP.listen(self._before_destroy)

    def remove(self) -> None:
        atexit.unregister(self._at_exit)
        self._untie()
        sigterm.unwatch(self)
        DESTROY_PROCESS_GROUP.stop(self._before_destroy)

    def flush(self) -> None:
        self._writer.flush(_FLUSH_S)

    def abandon(self, *, stuck: bool) -> None:
        try:
            if not stuck:
                self._send_last_steps()
        finally:
            self._writer.close("interrupted")

    def _at_exit(self) -> None:
        # The interpreter keeps the exception that ended the script.
        error = getattr(sys, "last_value", None)
        self._close(status_after(None if error is self._earlier_error else error))

    def _before_destroy(self, *_: Any, **__: Any) -> None:
        assert self._gather_ranks is not None
        self._gather_ranks()
