"""Decides which layers have their rows counted, and what is done with each one's gradient."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gradsift.attach.compat import autograd
from gradsift.attach.compat.backward.hooks import TensorHooks
from gradsift.attach.compat.backward.products import redirected
from gradsift.attach.graph import zero_rows
from gradsift.attach.graph.ops import Backward, walk
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.perforate.mechanisms.base import Done, Mechanism, RunContext
from gradsift.perforate.mechanisms.rows.nodes import LinearNode, LinearNodes, record_of
from gradsift.perforate.mechanisms.rows.products import KeptRows, RowProducts
from gradsift.perforate.mechanisms.rows.sampling import sample_rows
from gradsift.policy import SkipRows, StepPlan, Truncate
from gradsift.policy.actions import union
from gradsift.records import Flags, Floats, Integers

# Every layer is counted in a rule's first steps, and then once in so many. In between, only those
# are that have had enough zero rows within that many steps.
_FIRST_STEPS, _COUNT_ALL_EVERY = 3, 31


class SkipRowsMechanism(Mechanism):
    """Hooks each linear layer's node. In a training pass the hook may take over its products."""

    action_type = SkipRows

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._nodes = LinearNodes(context.target, self._hook_for)
        self._tensor_hooks = TensorHooks()
        self._watches_hooks = False
        self._step = 0
        self._first_step: int | None = None
        self._actions: Sequence[SkipRows] = ()
        self._counted: frozenset[str] | None = None
        self._last_gained: dict[str, int] = {}
        self._latest: tuple[object, KeptRows] | None = None
        self._samples = 0, 0
        self._done: dict[str, set[str]] = {}

    def on_model_changed(self, gone: Sequence[int]) -> None:
        self._counted = None

    def install(self, plan: StepPlan, step: int) -> None:
        self._step, actions = step, plan.of(SkipRows)
        policy = self._context.planner.schedule.resolved
        first = self._first_step = step if self._first_step is None else self._first_step
        starts = (max(first, one.requested_start) for one in policy.planning(SkipRows))
        counted = union(action.modules for action in actions)
        if step % _COUNT_ALL_EVERY and not any(0 <= step - one < _FIRST_STEPS for one in starts):
            recent = (n for n, at in self._last_gained.items() if step - at <= _COUNT_ALL_EVERY)
            counted = counted.intersection(recent).union(
                *(a.modules for a in actions if a.variance)
            )
        if counted != self._counted:
            self._counted = counted
            self._nodes.choose(counted, policy.model.compiled)
        self._context.forward.listen(self._nodes, on=bool(counted))
        if self._context.clock.lags and not self._watches_hooks:
            self._watches_hooks = True
            self._tensor_hooks.start(())

    def before_backward(self, plan: StepPlan, backward: Backward) -> Callable[[], None] | None:
        self._actions = plan.of(SkipRows) if autograd.takes_final_callbacks() else ()
        # On a CPU a count costs less than the proof that it is not needed.
        if not self._watches_hooks or not self._counted or plan.of(Truncate):
            return None
        if self._tensor_hooks.any_besides(self._target.parameters):
            return None
        ops, nodes = walk(backward.roots, self._target)
        records = {op: record for op, node in enumerate(nodes) if (record := record_of(node))}
        ours = {record.hook_id for record in records.values()}
        roots = {root.grad_fn for root in backward.roots}

        def hooked(op: int) -> bool:
            return nodes[op] in roots or autograd.has_hooks(nodes[op], ours)

        for record in records.values():
            record.kept = None
        for op, sources in zero_rows.row_sources(ops, nodes, hooked).items():
            if records.keys() >= {op, *sources}:
                records[op].sources = [records[source] for source in sources]

        def forget_sources() -> None:
            for record in records.values():
                record.sources = ()

        return forget_sources

    def after_update(self, plan: StepPlan, pending: PendingStep) -> Done:
        done, self._done = self._done, {}
        return [(kind, frozenset(layers)) for kind, layers in done.items()]

    def state_dict(self) -> dict[str, Any]:
        own = {
            "first_step": self._first_step,
            "gained": self._last_gained,
            "samples": self._samples,
        }
        return {"rows": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = state["rows"]
        self._first_step, self._samples = own.first_step, own.samples
        self._last_gained = dict(own.gained)

    def remove(self) -> None:
        self._context.forward.listen(self._nodes, on=False)
        self._nodes.leave()
        self._tensor_hooks.stop()
        self._watches_hooks, self._actions = False, ()

    def _hook_for(self, node: LinearNode) -> Callable[..., Any]:
        return functools.partial(self._on_gradient, node)

    def _on_gradient(self, node: LinearNode, gradients: tuple[Any]) -> tuple[Tensor] | None:
        [gradient] = gradients
        action = next((one for one in self._actions if node.layer in one.modules), None)
        if action is None or not self._context.backward.in_training_pass:
            return None
        if not zero_rows.has_rows(gradient):
            return None
        known = [source.kept.flags for source in node.sources if source.kept is not None]
        counted = not known or len(known) < len(node.sources)
        wait_flops = 0 if gradient.is_cpu else zero_rows.WAIT_FLOPS
        if not counted:
            flags = np.logical_or.reduce(known)
        elif node.linear.flops < wait_flops:
            return None
        else:
            flags = zero_rows.nonzero_rows(gradient).cpu().numpy()
        kept = node.kept = self._kept_rows(flags, gradient)
        share = kept.zero_share
        gains = share >= zero_rows.FEWEST_ZERO_ROWS
        if gains and (not counted or share * node.linear.flops >= wait_flops):
            self._last_gained[node.layer] = self._step
        sample = None
        if action.variance and node.has_weight and node.linear.flops >= wait_flops:
            sample = functools.partial(self._sample, node, kept, action)
        elif not gains:
            return None
        if gains:
            self._note(node, action)
        return (redirected(gradient, RowProducts(gradient, kept, counted=counted, sample=sample)),)

    def _kept_rows(self, flags: Flags, gradient: Tensor) -> KeptRows:
        """Most layers turn out to have the same rows as the one before, and share its indices."""
        # Read once, as each device's backward pass has its own thread.
        key, latest = (flags.tobytes(), gradient.device, gradient.dtype), self._latest
        if latest is None or latest[0] != key:
            latest = self._latest = key, KeptRows(flags, gradient)
        return latest[1]

    def _sample(
        self, node: LinearNode, kept: KeptRows, action: SkipRows, gradient: Tensor, inputs: Tensor
    ) -> tuple[Integers, Floats] | None:
        step, drawn = self._samples
        drawn = drawn if step == self._step else 0
        self._samples = self._step, drawn + 1
        # Seeded anew for each sample, so that a resumed run needs only these two numbers.
        seed = self._context.planner.schedule.resolved.policy.seed
        key = f"{seed}/{self._context.rank_sync.rank}/{self._step}/{drawn}"
        random = np.random.default_rng(int.from_bytes(hashlib.blake2b(key.encode()).digest()))
        examples = kept.numbers // node.rows_in_example
        found = sample_rows(gradient, inputs, examples, action.variance, random)
        if found is not None:
            self._note(node, action)
        return found

    def _note(self, node: LinearNode, action: SkipRows) -> None:
        self._done.setdefault(action.kind, set()).add(node.layer)
