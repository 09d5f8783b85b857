"""Highway-BP through residual connections."""

from __future__ import annotations

from collections.abc import Callable

from gradsift.attach.graph.tracer import GraphTracer
from gradsift.highway.depth import ResidualChain
from gradsift.highway.passes import Passes
from gradsift.perforate.mechanisms.truncate.adaptive_k import AdaptiveK
from gradsift.policy import Truncate


class ResidualTruncation:
    """Makes one step's backward passes give Highway-BP's gradient, by extra passes before each."""

    def __init__(self, action: Truncate, adaptive_k: AdaptiveK) -> None:
        self.action = action
        #: The last module of each residual branch that has taken part.
        self.truncated: set[str] = set()
        self._adaptive_k = adaptive_k

    def prepare(self, passes: Passes, tracer: GraphTracer) -> Callable[[], None] | None:
        """What this returns is called when the user's pass ends."""
        seen, action = passes.seen, self.action
        if seen.handles:  # They need a pass to tell the in-place adds from the products.
            ResidualChain(passes, seen.joins).carry()
        joins = [join for join in seen.joins if action.covers(tracer.name_of(seen, join))]
        chain = ResidualChain(passes, joins)
        if not chain.joins:
            return None
        self.truncated.update(tracer.name_of(seen, join) for join in chain.joins)
        if action in self._adaptive_k.due:
            levels = enumerate(chain.levels(action.level.gamma))
            true = passes.gradients()
            self._adaptive_k.check(action, true, levels, chain.in_branches, chain.length)
        k, gamma = self._adaptive_k.level(action)
        return chain.truncate(min(k or 0, chain.length), gamma)
