"""How much each residual branch adds to the gradient that passes it.

The effect is the norm of what the branch sends back to its fork, over the norm of both sides'
sum. That is the relative error which dropping the branch would hand to every earlier layer.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradsift.attach.compat.tensors import unnested
from gradsift.attach.device.tensors import Sampler, Values
from gradsift.attach.device.timeline import Timeline
from gradsift.attach.graph.residuals import Residual
from gradsift.attach.graph.tracer import Pass
from gradsift.attach.hooks.errors import HookErrorHandler


@dataclass
class _Fork:
    """Samples of the gradients that a branch and its skip path send back to their fork."""

    residual: Residual
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    branch: list[Values] = field(default_factory=list)
    skip: list[Values] = field(default_factory=list)


class BranchEffects:
    """Samples the user's own backward pass."""

    def __init__(
        self, sampler: Sampler, timeline: Timeline, error_handler: HookErrorHandler
    ) -> None:
        self._error_handler = error_handler
        self._sampler = sampler
        self._timeline = timeline
        self._forks: list[_Fork] = []

    def watch(self, seen: Pass) -> None:
        watched = {fork.residual.module for fork in self._forks}  # One micro-batch is enough.
        for residual in seen.residuals:
            if residual.module not in watched:
                fork = _Fork(residual)
                self._forks.append(fork)
                sides = (fork.branch, residual.branch_edges), (fork.skip, residual.skip_edges)
                for side, edges in sides:
                    for op, slot in edges:
                        hook = functools.partial(
                            self._error_handler.wrap(self._arrive), fork, side, slot
                        )
                        seen.handles.append(seen.nodes[op].register_hook(hook))

    def found(self) -> dict[int, float]:
        """By the module that ends the branch; if it ends several, the largest."""
        effects: dict[int, float] = {}
        for fork in self._forks:
            if fork.branch and fork.skip and len(fork.shapes) == 1:
                with np.errstate(all="ignore"):
                    branch = sum(part() for part in fork.branch)
                    whole = branch + sum(part() for part in fork.skip)
                    effect = float(np.linalg.norm(branch) / np.linalg.norm(whole))
                if math.isfinite(effect):
                    module = fork.residual.module
                    effects[module] = max(effect, effects.get(module, 0.0))
        return effects

    def _arrive(self, fork: _Fork, side: list[Values], slot: int, sent: Any, received: Any) -> None:
        if sent[slot] is not None:
            running = self._timeline.switch(Timeline.OWN)
            gradient = unnested(sent[slot])
            fork.shapes.add(tuple(gradient.shape))
            side.append(self._sampler.take(gradient))
            self._timeline.switch(running)
