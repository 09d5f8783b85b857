"""Keeps the recompilations that freezing causes under Dynamo's limit."""

from __future__ import annotations

from gradsift.perforate.mechanisms.base import RunContext
from gradsift.policy.compiled import MOST_RECOMPILATIONS

_SPENT = (
    "The layers that are frozen from now on do not move, but they save little or no time. Each new "
    "set of frozen layers is compiled anew, and {}."
)
_MOST = f"gradsift does that at most {MOST_RECOMPILATIONS} times; freeze in fewer stages"
_LIMIT = "the model is near Dynamo's limit for that; raise torch._dynamo.config.cache_size_limit"


class RecompileBudget:
    """Dynamo compiles once for each set of flags. Past its limit, `fullgraph=True` raises."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._compiled_for: list[frozenset[int]] = [frozenset()]
        # Dynamo's versions of the model before the latest new set.
        self._entries: int | None = None

    def allowed(self, numbers: frozenset[int]) -> frozenset[int]:
        """These parameters, or else the largest part of them that has been compiled for."""
        if numbers in self._compiled_for:
            return numbers
        parts = self._context.target.compiled_parts
        entries = parts.entries()
        if len(self._compiled_for) > MOST_RECOMPILATIONS:
            why = _MOST
        elif not parts.room(None if self._entries is None else entries - self._entries):
            why = _LIMIT
        else:
            self._compiled_for.append(numbers)
            self._entries = entries
            return numbers
        self._context.warn_once(_SPENT.format(why))
        return max((one for one in self._compiled_for if one <= numbers), key=len)
