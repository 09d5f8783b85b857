"""Tells in a few microseconds whether a model or its optimizers have been rearranged."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradsift.attach.compat.modules import CALL_OVERRIDES, child_table


class Snapshot:
    """Each module's children and compiled call, and each optimizer's parameters, by identity.

    The modules' own parameters are left out, as `functional_call` and FSDP swap them in every
    pass. A new parameter shows once an optimizer holds it.
    """

    def __init__(self, modules: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        tables = [table for module in modules if (table := child_table(module)) is not None]
        self._empty = [table for table in tables if not table]
        self._children = [table.values() for table in tables if table]
        self._attributes = [vars(module) for module in modules]
        self._optimizers = optimizers
        self._seen = self._now()

    def is_current(self) -> bool:
        now, seen = self._now(), self._seen
        return len(now) == len(seen) and all(map(operator.is_, now, seen)) and not any(self._empty)

    def _now(self) -> list[Any]:
        """It runs at every step, so the loops over modules are left to C."""
        found: list[Any] = list(chain.from_iterable(self._children))
        for name in CALL_OVERRIDES:
            found += map(dict.get, self._attributes, repeat(name))
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                found += group["params"]
                found.append(None)
        return found
