"""How much each residual branch adds to the gradient that passes it.

The effect is the norm of what the branch sends back to its fork, over the norm of both sides'
sum. That is the relative error which dropping the branch would hand to every earlier layer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradsift.attach import tensors
from gradsift.attach.residuals import Residual
from gradsift.attach.survey import Pass


@dataclass
class _Fork:
    residual: Residual
    branch: list[Tensor] = field(default_factory=list)
    skip: list[Tensor] = field(default_factory=list)


class BranchEffects:
    """Reads the user's own backward pass. An error in a hook is kept in `error`."""

    def __init__(self, clock: Callable[[], float]) -> None:
        #: By the module that ends the branch.
        self.found: dict[int, float] = {}
        self.overhead_s = 0.0
        self.error: Exception | None = None
        self._clock = clock

    def watch(self, seen: Pass) -> None:
        for residual in seen.residuals:
            if residual.module in self.found:
                continue  # One micro-batch is enough.
            fork = _Fork(residual)
            sides = (fork.branch, residual.branch_edges), (fork.skip, residual.skip_edges)
            for side, edges in sides:
                for op, slot in edges:
                    hook = functools.partial(self._arrive, fork, side, slot)
                    seen.handles.append(seen.nodes[op].register_hook(hook))

    def _arrive(self, fork: _Fork, side: list[Tensor], slot: int, sent: Any, received: Any) -> None:
        started = self._clock()
        try:
            if sent[slot] is not None:
                # A copy: autograd goes on to add into this tensor.
                side.append(tensors.real(sent[slot]).clone())
                self._settle(fork)
        except Exception as error:
            self.error = error
        self.overhead_s += self._clock() - started

    def _settle(self, fork: _Fork) -> None:
        residual, parts = fork.residual, fork.branch + fork.skip
        if len(parts) < len(residual.branch_edges) + len(residual.skip_edges):
            return
        if len({part.shape for part in parts}) == 1:
            branch = functools.reduce(Tensor.add_, fork.branch)
            whole = functools.reduce(Tensor.add_, [*fork.skip, branch])
            own, both = tensors.norms([branch, whole], exact=False)
            if 0 < both < float("inf") and own < float("inf"):
                self.found[residual.module] = max(own / both, self.found.get(residual.module, 0))
        fork.branch.clear()
        fork.skip.clear()
