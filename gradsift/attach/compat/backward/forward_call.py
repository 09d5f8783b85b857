"""Sees one module call return, with no hook on while it runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch.nn.modules import module as torch_module

from gradsift.attach.compat.compiled.calls import never_compiled


def after_forward(tell: Callable[[Any], object]) -> None:
    """Inside a global forward pre-hook: `tell` will get this call's result, or None if it raises.

    A global hook would run for every layer inside, and one on the module would go into any copy
    that is saved meanwhile. So this wraps the call's own reference to `forward`.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not vars(torch_module):
        frame = frame.f_back
    assert frame is not None
    assert frame.f_back is not None
    inner = frame.f_back.f_locals["inner"]
    cell = inner.__closure__[inner.__code__.co_freevars.index("forward_call")]
    forward = cell.cell_contents

    def forward_and_tell(*args: Any, **kwargs: Any) -> Any:
        result = None
        try:
            result = forward(*args, **kwargs)
            return result
        finally:
            tell(result)

    cell.cell_contents = never_compiled(forward_and_tell)
