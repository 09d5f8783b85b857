"""In IPython, ends a run whose cell failed or is run again, as no `with` block may do that."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def tie_to_cell(end: Callable[[BaseException | None], None]) -> Callable[[], None]:
    """Returns what undoes it. Outside IPython it does nothing."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return lambda: None
    own: list[Any] = []

    def after(result: Any) -> None:
        if not own and result is not None:
            own.append(result.info)
            if result.error_in_exec is not None:
                end(result.error_in_exec)

    def before(cell: Any) -> None:
        # An edited cell keeps its id. A terminal's have none.
        if own and (cell.cell_id or cell.raw_cell) == (own[0].cell_id or own[0].raw_cell):
            end(None)

    events = {"post_run_cell": after, "pre_run_cell": before}
    for event, callback in events.items():
        shell.events.register(event, callback)

    def untie() -> None:
        for event, callback in events.items():
            shell.events.unregister(event, callback)

    return untie
