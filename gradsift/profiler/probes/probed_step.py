"""On a few steps, measures Highway-BP on the graph of the user's own backward pass."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection

import torch
from torch import Tensor

from gradsift.advisor.recommendation.highway import NOT_PROBED
from gradsift.attach.compat import autograd
from gradsift.attach.compat.recurrent import Recurrence
from gradsift.attach.device.clock import Clock
from gradsift.attach.graph.ops import Backward
from gradsift.attach.graph.pass_selector import MOST_NODES, PassSelector
from gradsift.attach.graph.tracer import GraphTracer
from gradsift.attach.hooks.activations import ActivationWatch
from gradsift.attach.hooks.errors import reraise_if_users
from gradsift.attach.hooks.recurrent import RecurrenceWatch
from gradsift.attach.lifecycle.pending_step import PendingStep
from gradsift.attach.model.target import Target
from gradsift.highway.agreement import COMPARED
from gradsift.highway.depth import ResidualChain
from gradsift.highway.passes import Passes
from gradsift.highway.replay import RecordedCall, observe
from gradsift.profiler.budget import Budget
from gradsift.profiler.probes import safety
from gradsift.profiler.probes.recurrent_timing import time_recurrent_calls
from gradsift.profiler.probes.sweeps import REFINING_SHARE, ProbeHistory, Sweeps
from gradsift.records import Model, Probe, label

# A decoder that is called once for each token has nothing to run in parallel.
_MOST_CALLS = 16
# In tensors of a recurrent layer's output: the native graph that is timed, and our replica.
_RECURRENT_COPIES = 16
_LEVELS_KEPT = 16


class ProbedStep:
    """Watches one step's forward passes, and probes the first backward pass that allows it."""

    def __init__(
        self,
        target: Target,
        clock: Clock,
        model: Model,
        history: ProbeHistory,
        budget: Budget,
        *,
        full: bool,
    ) -> None:
        self._history = history
        self._budget = budget
        self._selector = PassSelector(target, MOST_NODES)
        self._target = target
        self._clock = clock
        self._model = model
        self._full = full
        self._probe: Probe | None = None
        self._why: str | None = None
        self._calls: list[RecordedCall] = []
        self._graph_tracer = GraphTracer(target)
        self._activations = ActivationWatch(target.error_handler)
        self._recurrences = RecurrenceWatch(target, self._on_call, self._on_declined)
        self._recurrences.watch(model.recurrent)

    def remove(self) -> None:
        self._graph_tracer.remove()
        self._activations.remove()
        self._recurrences.remove()
        self._calls = []

    def on_backward(self, backward: Backward) -> None:
        if self._probe is not None or autograd.in_backward():
            return
        calls, self._calls = self._calls, []
        traced = self._selector.choose(backward.roots).traced
        self._graph_tracer.calls.on_backward(traced=traced)
        if not traced or (seen := self._graph_tracer.add_pass(backward.roots)) is None:
            return
        started = time.perf_counter()
        try:
            self._probe = self._measure(Passes(backward, seen), calls)
        except Exception as error:  # Out of memory, most likely. The graph is still whole.
            reraise_if_users(error)
            first_line = str(error).partition("\n")[0]
            self._why = f"a pass failed ({type(error).__name__}: {first_line})"
        finally:
            seen.release()
        if self._probe is not None:
            self._history.probe_ms = 1e3 * (time.perf_counter() - started)
            self.remove()

    def end(self, pending: PendingStep) -> str | None:
        """Add the probe to its step. Returns a note for the run if there is none."""
        self.remove()
        pending.columns["traced"] = True
        if self._probe is not None:
            pending.probes.append(self._probe)
            if (k := self._history.ended_at) is None:
                return None
            return (
                f"The Highway-BP probe stopped at k = {k}, to limit its time and memory. "
                'With detail="full" it goes on.'
            )
        return f"{NOT_PROBED}: {self._why}." if self._why else None

    def _on_call(self, layer: str, call: Recurrence) -> tuple[Tensor, ...]:
        random = torch.get_rng_state()
        outputs = call.native()
        self._target.error_handler.wrap(self._observe)(layer, call, outputs, random)
        return outputs

    def _observe(
        self, layer: str, call: Recurrence, outputs: tuple[Tensor, ...], random: Tensor
    ) -> None:
        if len(self._calls) <= _MOST_CALLS and not autograd.in_backward():
            self._calls.append(observe(layer, call, outputs, random))

    def _on_declined(self, layer: str, why: str) -> None:
        self._why = f"{label(layer)} is not covered, as {why}"

    def _measure(self, passes: Passes, calls: list[RecordedCall]) -> Probe | None:
        if len(calls) > _MOST_CALLS:
            self._why = "its recurrent layers are called many times a step, not on whole sequences"
            calls = []
        calls = [one for one in calls if any(edge.node in passes.places for edge in one.outputs)]
        chain = ResidualChain(passes, passes.seen.joins)
        if not calls and not chain.joins:
            return None
        device = self._target.anchor.device
        obstacle = safety.why_unsafe(passes, self._activations, self._target)
        if obstacle := obstacle or safety.why_memory_is_short(
            self._bytes(passes, chain, calls), device
        ):
            self._why = obstacle
            return None

        recurrent = self._target.parameters_in({one.layer for one in calls})
        layers, history = self._model.columns_by_layer(), self._history
        sweeps = Sweeps(self._clock, layers, history, self._budget, full=self._full)
        with passes.unseen(self._activations):
            if calls and self._size(recurrent) >= self._size(chain.in_branches - recurrent):
                probe = sweeps.through_time(passes, calls, recurrent)
            else:
                probe = sweeps.through_depth(passes)
        if probe is None:
            self._why = "the gradient was zero or not finite"
            return None
        if not calls or not self._budget.affords(history.timing_ms, share=REFINING_SHARE):
            return probe
        started, deepest = time.perf_counter(), max(level.k or 0 for level in probe.levels)
        timings = time_recurrent_calls(calls, deepest, self._clock)
        history.timing_ms = 1e3 * (time.perf_counter() - started)
        return dataclasses.replace(probe, races=timings)

    def _size(self, parameters: Collection[int]) -> int:
        return sum(self._target.parameters[number].numel() for number in parameters)

    def _bytes(self, passes: Passes, chain: ResidualChain, calls: list[RecordedCall]) -> int:
        """Gradients of two levels, the compared parts, and what the joins and replicas hold."""
        weights = sum(leaf.numel() * leaf.element_size() for leaf in passes.parameters.values())
        compared = weights if self._full else min(weights, 4 * COMPARED)
        joins = sum(autograd.output_bytes(passes.seen.nodes[join.op]) for join in chain.joins)
        outputs = sum(one.call.length * one.call.first[0].nbytes for one in calls)
        if not self._full and not calls:  # Each gradient is freed once it has been sampled.
            weights = max(leaf.numel() * leaf.element_size() for leaf in passes.parameters.values())
        return 2 * weights + _LEVELS_KEPT * compared + 3 * joins + _RECURRENT_COPIES * outputs
