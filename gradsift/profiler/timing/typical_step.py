"""Condenses the timed steps into one graph with a typical time for each node."""

from __future__ import annotations

import dataclasses
import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.profiler.timing.launches import UntracedStep
from gradsift.profiler.timing.timed_step import TimedPass, TimedStep
from gradsift.profiler.timing.zero_rows import RowCount
from gradsift.records import Floats, Graph, Node

# The latest steps say most about the rest of the run, and a bound keeps memory flat.
_WINDOW = 15
# A layer that saves nothing for a backward pass reuses warm memory. On a CPU, four models' forward
# passes gained 2 to 8% of the backward time that was skipped.
_FORWARD_RELIEF = 0.04
_UNTRACED_WINDOW = 50
# On the host, a product's node spends about as long on each of its two launches as on itself.
_LAUNCH_SHARE = 0.33


class StepTimes(NamedTuple):
    """One step's values for these fields of `Graph`."""

    step_ms: float
    optimizer_ms: float
    reading_ms: float
    clipping_ms: float
    hidden_ms: float


@dataclass(frozen=True)
class _Sample:
    """The times of one timed step."""

    #: Tells apart the steps of a model whose graph changes.
    shape: int
    ms: Floats
    parts: StepTimes
    effects: dict[int, float]
    host_bound: bool
    #: For each pass, the counts of its linear ops.
    rows: list[dict[int, RowCount]]
    padding: float


class TypicalStep:
    """Keeps the latest timed steps, and gives their graph with each node's median time."""

    def __init__(self, module_names: Sequence[str]) -> None:
        self._names = module_names
        self._samples: deque[_Sample] = deque(maxlen=_WINDOW)
        self._shapes: dict[int, list[TimedPass]] = {}
        #: The latest steps on an accelerator that were not traced.
        self.untraced: deque[UntracedStep] = deque(maxlen=_UNTRACED_WINDOW)

    def add(
        self,
        passes: list[TimedPass],
        timed: TimedStep,
        parts: StepTimes,
        *,
        host_bound: bool = False,
    ) -> None:
        shape = hash(tuple((op.name, op.slots) for one in passes for op in one.seen.ops))
        ms = 1e3 * np.concatenate([one.seconds for one in passes])
        effects, padding = timed.effects.found(), timed.zero_rows.padding()
        rows = [one.rows for one in passes]
        self._samples.append(_Sample(shape, ms, parts, effects, host_bound, rows, padding))
        self._shapes[shape] = passes
        self._shapes = {sample.shape: self._shapes[sample.shape] for sample in self._samples}

    def graph(self, *, on_cpu: bool) -> Graph:
        """The commonest graph among the latest timed steps."""
        [(shape, _)] = Counter(sample.shape for sample in reversed(self._samples)).most_common(1)
        samples = [sample for sample in self._samples if sample.shape == shape]
        parts = StepTimes(*np.median([sample.parts for sample in samples], axis=0).tolist())
        # As shares of their own step, so that a machine whose speed drifts does not skew them.
        shares = np.array([sample.ms / sample.parts.step_ms for sample in samples])
        ms = np.median(shares, axis=0)
        # Every pass has a few slow nodes, so the nodes' medians add up to less than a typical one.
        ms *= parts.step_ms * np.median(shares.sum(axis=1)) / (ms.sum() or 1.0)
        host_times = 2 * sum(sample.host_bound for sample in samples) > len(samples)
        if host_times and self.untraced:
            ms, parts = self._without_hooks(ms, parts)

        nodes: list[Node] = []
        for number, timed in enumerate(self._shapes[shape]):
            counts = [sample.rows[number] for sample in samples]
            rows = _zero_rows(counts, timed.factor, host_times=host_times)
            nodes += self._nodes(timed, ms[: len(timed.seconds)].tolist(), len(nodes), rows)
            ms = ms[len(timed.seconds) :]
        if host_times:
            nodes = [
                dataclasses.replace(node, shares=(_LAUNCH_SHARE,) * 2)
                if len(node.shares) == 2 and all(node.shares)
                else node
                for node in nodes
            ]
        effects: dict[str, list[float]] = {}
        for sample in self._samples:
            for module, effect in sample.effects.items():
                effects.setdefault(self._names[module], []).append(effect)
        return Graph(
            nodes=tuple(nodes),
            **parts._asdict(),
            forward_relief=_FORWARD_RELIEF if on_cpu else 0.0,
            timed_steps=len(samples),
            reentrant=any(timed.seen.nested for timed in self._shapes[shape]),
            effects={name: statistics.median(values) for name, values in effects.items()},
            host_times=host_times,
            host_bound_share=statistics.fmean([one.host_bound for one in self.untraced] or [0]),
            padding=statistics.fmean(
                [one.padding for one in self._samples], [one.parts.step_ms for one in self._samples]
            ),
        )

    def _without_hooks(self, ms: Floats, parts: StepTimes) -> tuple[Floats, StepTimes]:
        """The host's times include our hooks, which cost every node about the same."""
        step_ms, backward_ms, optimizer_ms, _ = np.median(self.untraced, axis=0).tolist()
        ms = (ms - max(0.0, ms.sum() - backward_ms) / len(ms)).clip(min=0)
        ms *= min(1.0, backward_ms / (ms.sum() or 1.0))
        return ms, parts._replace(step_ms=step_ms, optimizer_ms=optimizer_ms)

    def _nodes(
        self, timed: TimedPass, ms: list[float], first: int, rows: dict[int, dict[str, Any]]
    ) -> Iterator[Node]:
        """A recurrent call is one node: its thousands of ops would slow every pricing down."""
        ops = timed.seen.ops
        cuts = {r.cut: self._names[r.module] for r in timed.seen.residuals}
        calls = {span.start: (span, part) for span, part in timed.unrolled}
        inner = {index for span, _ in timed.unrolled for index in span[1:]}
        places = [first - 1 + n for n in accumulate(i not in inner for i in range(len(ops)))]
        for index, op in enumerate(ops):
            if index in calls:
                span, part = calls[index]
                inputs = sorted(
                    {below for n in span for below in ops[n].inputs if below not in span}
                )
                weights = [ops[below].parameter is not None for below in inputs]
                yield Node(
                    ms=round(sum(ms[n] for n in span), 5),
                    inputs=tuple(places[below] for below in inputs),
                    shares=tuple(round(part * one / max(1, sum(weights)), 4) for one in weights),
                    branch=next((name for cut, name in cuts.items() if cut in span), None),
                    compiled=timed.compiled.get(index),
                )
            elif index not in inner:
                yield Node(
                    ms=round(ms[index], 5),
                    inputs=tuple(places[below] for below in op.inputs),
                    shares=timed.shares[index],
                    parameter=op.parameter,
                    branch=cuts.get(index),
                    outside=timed.outside[index],
                    compiled=timed.compiled.get(index),
                    **rows.get(index, {}),
                )


def _zero_rows(
    steps: Sequence[dict[int, RowCount]], factor: float, *, host_times: bool
) -> dict[int, dict[str, Any]]:
    """For each op that the `rows` rule would act on, its fields of `Node`."""
    found = {}
    for op in {op for counts in steps for op, count in counts.items() if count.left_out}:
        counts = [one[op] for one in steps if op in one]
        # A long batch takes longer, and may have more padding, so this is no mean of shares.
        share = sum(one.left_out for one in counts) / sum(one.rows for one in counts)
        found[op] = {
            "module": counts[0].module,
            # Smaller products take the host no less time to launch.
            "zero_rows": 0.0 if host_times else round(share, 4),
            "rows_ms": round(factor * statistics.median(one.cost_ms for one in counts), 5),
        }
    return found


def step_times(
    target: Target,
    passes: list[TimedPass],
    pending: PendingStep,
    own_s: float,
    between_s: Callable[[], float],
) -> StepTimes:
    """`own_s` is what gradsift cost the step, and `between_s` runs from backward to the update."""
    return StepTimes(
        step_ms=1e3 * (pending.wall_s() - own_s),
        optimizer_ms=1e3 * pending.optimizer_s(),
        reading_ms=1e3 * pending.reading_s,
        clipping_ms=1e3 * between_s() if "clipped" in pending.columns else 0.0,
        hidden_ms=_hidden_ms(target, passes, pending),
    )


def _hidden_ms(target: Target, passes: list[TimedPass], pending: PendingStep) -> float:
    """An estimate: DDP waits for its last bucket, and sends the rest beside the last pass."""
    parallelism = target.parallelism
    if parallelism is None or parallelism.engine != "DDP":
        return 0.0
    sent = sum(p.nbytes for p in target.parameters if p.requires_grad and not p.is_sparse)
    earlier = max(0.0, sent / max(1, parallelism.bucket_bytes) - 1)
    waited_ms = pending.columns.get("communication_ms", 0.0)
    return min(1e3 * sum(passes[-1].seconds) / passes[-1].factor, earlier * waited_ms)
