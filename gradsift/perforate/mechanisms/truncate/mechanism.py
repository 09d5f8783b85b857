"""Sets Highway-BP up for each step, and runs the extra backward passes that it needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gradsift.attach.compat import node_names
from gradsift.attach.graph.ops import Backward
from gradsift.attach.graph.tracer import GraphTracer
from gradsift.attach.hooks.activations import ActivationWatch
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.errors import PolicyError
from gradsift.highway.passes import Passes
from gradsift.perforate.mechanisms.base import Done, Mechanism, RunContext, static_graph_problems
from gradsift.perforate.mechanisms.truncate.adaptive_k import AdaptiveK
from gradsift.perforate.mechanisms.truncate.recurrent import RecurrentTruncation
from gradsift.perforate.mechanisms.truncate.residual import ResidualTruncation
from gradsift.policy import StepPlan, Truncate

_REPEATS = "highway through residual connections, or with min_cosine, repeats the backward pass"


class TruncateMechanism(Mechanism):
    """Applies Highway-BP, along time and along depth."""

    action_type = Truncate

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._adaptive_k = AdaptiveK(context)
        self._recurrent = RecurrentTruncation(context, self._adaptive_k)
        self._residual: ResidualTruncation | None = None
        # On only in a step that needs extra passes.
        self._watchers: tuple[GraphTracer, ActivationWatch] | None = None

    @classmethod
    def problems(cls, target: Target, actions: Sequence[Truncate]) -> Iterator[str]:
        checked = any(action.checked for action in actions)
        repeats = checked or any(action.along == "depth" and not action.exact for action in actions)
        if target.parallelism is None or not repeats:
            return
        if target.sharded:
            yield f"{_REPEATS}, and FSDP2 frees the weights after one; use DDP, or k: exact"
            return
        yield from static_graph_problems(target)
        if checked and any(isinstance(one, torch.nn.SyncBatchNorm) for one in target.modules):
            yield (
                "min_cosine's extra passes differ by rank, and would hang SyncBatchNorm; "
                "remove min_cosine"
            )

    def install(self, plan: StepPlan, step: int) -> None:
        for watcher in self._watchers or ():
            watcher.remove()
        self._watchers = self._residual = None
        actions = plan.of(Truncate)
        self._adaptive_k.begin_step(actions, step)
        self._recurrent.install([action for action in actions if action.along == "time"])
        for action in actions:
            if action.along == "depth" and not action.exact:
                self._residual = ResidualTruncation(action, self._adaptive_k)
        if self._residual is not None or self._adaptive_k.due:
            tracer = GraphTracer(self._target, bounded=False)
            self._watchers = tracer, ActivationWatch(self._target.error_handler)

    def before_backward(self, plan: StepPlan, backward: Backward) -> Callable[[], None] | None:
        if self._watchers is None or (self._residual is None and not self._adaptive_k.due):
            return None
        tracer, activations = self._watchers
        if (seen := tracer.add_pass(backward.roots)) is None:
            return None
        try:
            if any(node_names.is_reentrant_checkpoint(op.name) for op in seen.ops):
                raise PolicyError(
                    f"The policy cannot be applied: {_REPEATS}, which a reentrant checkpoint "
                    "forbids. Checkpoint with use_reentrant=False."
                )
            passes = Passes(backward, seen, self._context.planner.schedule.untrained(plan))
            with passes.unseen(activations), self._context.backward.own(), self._buffers_kept():
                for action in [one for one in self._adaptive_k.due if one.along == "time"]:
                    self._recurrent.check(action, passes)
                return None if self._residual is None else self._residual.prepare(passes, tracer)
        finally:
            seen.release()

    def after_update(self, plan: StepPlan, pending: PendingStep) -> Done:
        self._recurrent.warn_of_unseen_layers()
        self._adaptive_k.end_step()
        pending.probes += self._adaptive_k.probes
        done = [(one.kind, frozenset(self._recurrent.truncated(one))) for one in plan.of(Truncate)]
        if self._residual is not None:
            done.append((self._residual.action.kind, frozenset(self._residual.truncated)))
        return done

    def state_dict(self) -> dict[str, Any]:
        return {"risen": dict(self._adaptive_k.raised)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._adaptive_k.raised = state["risen"]

    @contextlib.contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        """A checkpoint runs its layers again in each pass, and BatchNorm would count them all."""
        buffers = [b for module in self._target.modules for b in module.buffers(recurse=False)]
        copies = [buffer.clone() for buffer in buffers]
        yield
        for buffer, copy in zip(buffers, copies, strict=True):
            if not torch.equal(buffer, copy):
                buffer.data.copy_(copy)
