"""Ends a run that no `with` block or `close` will: at exit, with its cell, or on SIGTERM."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable
from typing import Any

import torch

from gradsift.attach.compat.patches import FunctionPatch
from gradsift.attach.hooks.errors import from_signal_handler
from gradsift.attach.lifecycle import sigterm
from gradsift.attach.lifecycle.notebook import tie_to_cell
from gradsift.attach.lifecycle.opening import AnyWriter
from gradsift.records import Status

_DISBANDING = FunctionPatch(torch.distributed, "destroy_process_group")
_FLUSH_S = 2.0


def status_after(error: BaseException | None) -> Status:
    if error is None:
        return "finished"
    if isinstance(error, KeyboardInterrupt) or from_signal_handler(error):
        return "interrupted"
    return "finished" if isinstance(error, SystemExit) and not error.code else "failed"


class ExitHandlers:
    """`salvage` hands the last steps to the writer, and `drain` fetches the other ranks' parts."""

    def __init__(
        self,
        writer: AnyWriter,
        close: Callable[[Status], None],
        salvage: Callable[[], None],
        drain: Callable[[], None] | None,
    ) -> None:
        self._writer = writer
        self._close = close
        self._salvage = salvage
        self._drain = drain
        self._earlier_error = getattr(sys, "last_value", None)
        atexit.register(self._at_exit)
        self._untie = tie_to_cell(lambda error: close(status_after(error)))
        sigterm.watch(self)
        if drain is not None:
            _DISBANDING.listen(self._on_disbanding)

    def remove(self) -> None:
        atexit.unregister(self._at_exit)
        self._untie()
        sigterm.unwatch(self)
        _DISBANDING.stop(self._on_disbanding)

    def flush(self) -> None:
        self._writer.flush(_FLUSH_S)

    def abandon(self, *, stuck: bool) -> None:
        try:
            if not stuck:
                self._salvage()
        finally:
            self._writer.close("interrupted")

    def _at_exit(self) -> None:
        # The interpreter keeps the exception that ended the script.
        error = getattr(sys, "last_value", None)
        self._close(status_after(None if error is self._earlier_error else error))

    def _on_disbanding(self, *_: Any, **__: Any) -> None:
        assert self._drain is not None
        self._drain()
