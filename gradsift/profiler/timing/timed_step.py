"""Times one step: each module's forward pass, and each node of the backward pass."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from gradsift.attach.compat import autograd, node_names
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.stamp import Stamp
from gradsift.attach.device.tensors import Sampler
from gradsift.attach.device.timeline import Timeline
from gradsift.attach.graph.calls import FORWARD, RECOMPUTE
from gradsift.attach.graph.ops import Op
from gradsift.attach.graph.pass_selector import MOST_NODES, PassSelector
from gradsift.attach.graph.tracer import GraphTracer, Pass
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.profiler.timing.branch_effects import BranchEffects
from gradsift.profiler.timing.products import ProductTimes
from gradsift.profiler.timing.zero_rows import RowCount, ZeroRows
from gradsift.records import ZERO_ROWS

# Inside `backward()`, but in no node.
_ENGINE = "engine"
# A pass that is timed as a whole, because a traced one of its kind stands for it.
_REPEAT = "repeat"
_EVEN = 0.5


@dataclass(frozen=True)
class TimedPass:
    """One backward pass, with the time of each of its ops."""

    seen: Pass
    #: For each op, the time from its start to the next one's: that counts adding gradients up
    #: and freeing activations, which also go when the op is skipped.
    seconds: list[float]
    #: For each op, how that time divides among its inputs.
    shares: list[tuple[float, ...]]
    #: Each call of a recurrent layer: its ops, and the share of their time that its weights need.
    unrolled: list[tuple[range, float]]
    #: What its measured times were multiplied by, to cover the passes that it stands for.
    factor: float
    #: For each op, the value of `Node.outside`.
    outside: list[bool]
    #: By op, for those of linear layers.
    rows: dict[int, RowCount]
    #: By op, the values of `Node.compiled`.
    compiled: dict[int, str | None] = field(default_factory=dict)


class TimedStep:
    """Times the module calls and the autograd nodes of one step."""

    def __init__(self, target: Target, clock: Clock) -> None:
        self._target = target
        self._clock = clock
        clock.include(target.parameters)
        self.timeline = Timeline(clock)
        # For each node on an accelerator: whether the device had got to the one before.
        self._caught_up: list[bool] = []
        self._on_accelerator = clock.backend.has_events
        # The end of the latest backward pass, then the start of the update.
        self._between: list[Stamp] = []
        # The account that an update inside a backward pass has interrupted.
        self._interrupted: Hashable = None
        self.graph_tracer = GraphTracer(target, self.timeline)
        self.calls = self.graph_tracer.calls
        self.selector = PassSelector(target, MOST_NODES)
        # For each traced pass, the selector's number for it or for the pass that it is nested in.
        self._numbers: list[int | None] = []
        self.effects = BranchEffects(Sampler(clock), self.timeline, target.error_handler)
        self.zero_rows = ZeroRows(target, self.timeline)

    def remove(self) -> None:
        self.graph_tracer.remove()

    def on_backward(self, roots: list[Tensor]) -> Callable[[], None] | None:
        # The run books the time of this method itself.
        outer = self.timeline.switch(None)
        choice, number = self.selector.choose(roots), len(self.graph_tracer.passes)
        self.calls.on_backward(traced=choice.traced)
        seen = self.graph_tracer.add_pass(roots) if choice.traced else None
        if seen is None and (choice.traced or autograd.in_backward()):
            self.timeline.switch(outer)
            return None
        if seen is not None:
            self._numbers.append(choice.number)
            begin = self._target.error_handler.wrap(self._begin)
            # A folded call's weights get their gradients while its other nodes are still to run.
            within = {below for op in seen.ops if op.folded for below in op.inputs}
            for index, (op, node) in enumerate(zip(seen.ops, seen.nodes, strict=True)):
                if op.sequence is not None or index not in within:
                    hook = functools.partial(begin, (number, index))
                    seen.handles.append(node.register_prehook(hook))
            self.effects.watch(seen)
            self.zero_rows.watch(seen, self.calls.owner)
        self.timeline.switch((_ENGINE if choice.traced else _REPEAT, choice.number))

        def end() -> None:
            self.timeline.switch(None)
            if seen is not None:
                seen.release()
            self.timeline.switch(outer)
            self._between = [self._clock.stamp()]

        return end

    def before_update(self, *, in_backward: bool) -> None:
        if in_backward:  # The optimizer's time is not that of the node whose hook calls it.
            self._interrupted = self.timeline.switch(None)
        elif len(self._between) == 1:
            self._between.append(self._clock.stamp())

    def after_update_in_backward(self) -> None:
        self.timeline.switch(self._interrupted)

    @property
    def host_bound(self) -> bool:
        """Whether the device mostly waited for work, so that the times are those of the host."""
        return 2 * sum(self._caught_up) > len(self._caught_up)

    def between_s(self) -> float:
        """From the last backward pass to the update."""
        return self._between[1].since(self._between[0]) if len(self._between) == 2 else 0.0

    def reading_s(self, pending: PendingStep) -> float:
        """What the device spent on our statistics, just before the update and after it."""
        if len(self._between) < 2 or not pending.updates or pending.ended is None:
            return 0.0
        updates = [pair for pair in pending.updates if pair[0].host >= self._between[1].host]
        if len(updates) != 1:
            return 0.0
        return updates[0][0].since(self._between[1]) + pending.ended.since(updates[0][1])

    def store(self, pending: PendingStep, splits: ProductTimes) -> list[TimedPass]:
        """Put each module's own times into the step, once the device has caught up."""
        totals = self.timeline.totals()
        pending.overhead_s += totals.get(Timeline.OWN, 0.0) + self.zero_rows.seconds(totals)
        times: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        accounts = (account for account in totals if isinstance(account, tuple))
        for module in {module for kind, module in accounts if kind in (FORWARD, RECOMPUTE)}:
            times["forward_ms"][module] = totals.get((FORWARD, module), 0.0)
            # A checkpoint's second forward pass is part of getting the gradient through.
            times["backward_ms"][module] = totals.get((RECOMPUTE, module), 0.0)
        passes = []
        factors = self._factors(totals)
        unplaced = totals.get((_REPEAT, None), 0.0)
        unplaced += sum(totals.get((_ENGINE, n), 0.0) * factor for n, factor in factors.items())
        for number, seen in enumerate(self.graph_tracer.passes):
            owners = self._owners(seen.ops)
            factor = factors[self._numbers[number]]
            seconds = [factor * totals.get((number, index), 0.0) for index in range(len(seen.ops))]
            shares = [splits.shares(*pair) for pair in zip(owners, seen.ops, strict=True)]
            parts = _weight_parts(seen.ops, shares)
            for index, op in enumerate(seen.ops):
                if op.folded:
                    parts[index] = splits.recurrent.get(owners[index], _EVEN)
            unrolled = [
                (ops, sum(seconds[n] * parts[n] for n in ops) / (sum(seconds[n] for n in ops) or 1))
                for ops in self._unrolled(seen.ops, owners)
            ]
            outside = [
                op.sequence is not None and (owner is None or index in seen.scalars)
                for index, (op, owner) in enumerate(zip(seen.ops, owners, strict=True))
            ]
            rows = self.zero_rows.counts(number, totals)
            passes.append(TimedPass(seen, seconds, shares, unrolled, factor, outside, rows))
            for owner, spent, part in zip(owners, seconds, parts, strict=True):
                if owner is None:
                    unplaced += spent
                else:
                    times["backward_ms"][owner] += spent
                    times["weight_grad_ms"][owner] += spent * part
        for module, spent in times["backward_ms"].items():
            times["input_grad_ms"][module] = spent - times["weight_grad_ms"][module]
        self._divide_optimizer(pending, times["optimizer_ms"])

        modules = sorted({module for by_module in times.values() for module in by_module})
        for name, by_module in times.items():
            values = [1e3 * by_module[module] for module in modules]
            pending.row(name, len(self._target.modules)).set(modules, values)
        if zero := self.zero_rows.by_module():
            pending.row(ZERO_ROWS, len(self._target.modules)).set([*zero], [*zero.values()])
        pending.columns["backward_ms"] = 1e3 * (sum(times["backward_ms"].values()) + unplaced)
        pending.columns["unplaced_ms"] = 1e3 * unplaced
        return passes

    def _factors(self, totals: dict[Hashable, float]) -> dict[int | None, float]:
        """The untraced passes' time is shared out as that of the pass that stands for them was."""
        own = {number: totals.get((_ENGINE, number), 0.0) for number in self._numbers}
        for place, seen in enumerate(self.graph_tracer.passes):
            ops = range(len(seen.ops))
            own[self._numbers[place]] += sum(totals.get((place, index), 0.0) for index in ops)
        return {n: 1 + totals.get((_REPEAT, n), 0.0) / (spent or 1.0) for n, spent in own.items()}

    def _begin(self, account: Hashable, gradients: object) -> None:
        if self._on_accelerator:
            self._caught_up.append(self.timeline.device_has_caught_up())
        self.timeline.switch(account)

    def _owners(self, ops: Sequence[Op]) -> list[int | None]:
        owners: list[int | None] = [None] * len(ops)
        for index, op in enumerate(ops):
            # A gradient is accumulated on behalf of the module that used the weight.
            if op.sequence is not None:
                owners[index] = self.calls.owner(op.sequence)
            for below in op.inputs:
                owners[below] = owners[index]
        return owners

    def _unrolled(self, ops: Sequence[Op], owners: Sequence[int | None]) -> Iterator[range]:
        made = (
            None if op.sequence is None else owner for op, owner in zip(ops, owners, strict=True)
        )
        start = 0
        for owner, group in itertools.groupby(made):
            stop = start + len(list(group))
            if owner is not None and isinstance(self._target.modules[owner], nn.RNNBase):
                yield range(start, stop)
            start = stop

    def _divide_optimizer(self, pending: PendingStep, by_module: dict[int, float]) -> None:
        """By elements: one kernel updates many layers, so they cannot be timed apart."""
        target = self._target
        measured = set(pending.row("grad_norm", 0).measured.nonzero()[0].tolist())
        for optimizer in set(pending.updated_by):
            updated = [number for number in target.held_by(optimizer) if number in measured]
            sizes = [target.parameters[number].numel() for number in updated]
            each = pending.optimizer_s(optimizer) / max(1, sum(sizes))
            for number, size in zip(updated, sizes, strict=True):
                by_module[target.owners[number]] += size * each


def _weight_parts(ops: Sequence[Op], shares: Sequence[tuple[float, ...]]) -> list[float]:
    """For each op, the share of its time that only weights' gradients need.

    A kernel that gives both kinds at once, as a norm's does, counts as the input's.
    """
    is_weight = [False] * len(ops)  # A parameter, or a cast or transpose of one.
    parts = [0.0] * len(ops)
    for index, op in reversed(list(enumerate(ops))):
        weights = [is_weight[below] for below in op.inputs]
        only_weights = bool(weights) and all(weights)
        reads_data = op.heavy or None in op.slots or node_names.is_embedding(op.name)
        is_weight[index] = op.parameter is not None or (only_weights and not reads_data)
        if is_weight[index] or only_weights:
            parts[index] = 1.0
        elif shares[index]:
            parts[index] = sum(
                s for s, weight in zip(shares[index], weights, strict=True) if weight
            )
    return parts
