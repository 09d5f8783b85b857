"""Applies the `highway` rules: in recurrent layers, and through residual joins."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from gradsift.attach.compat import node_names
from gradsift.attach.compat.recurrent import Recurrence
from gradsift.attach.device.clock import Clock
from gradsift.attach.graph.ops import Backward
from gradsift.attach.graph.tracer import GraphTracer
from gradsift.attach.hooks.activations import ActivationWatch
from gradsift.attach.hooks.recurrent import RecurrenceWatch
from gradsift.attach.model.target import Target
from gradsift.errors import PolicyError
from gradsift.highway import recurrent
from gradsift.highway.agreement import Agreement
from gradsift.highway.depth import ResidualChain
from gradsift.highway.passes import Gradients, Passes
from gradsift.highway.sweep import Sweep
from gradsift.perforate.rank_sync import RankSync
from gradsift.policy import Highway
from gradsift.policy.resolved import ResolvedRule
from gradsift.policy.rules import CHECK_EVERY, MAX_K, is_exact
from gradsift.records import Level, Probe, label

_Rule = ResolvedRule[Highway]


class Highways:
    def __init__(
        self,
        target: Target,
        clock: Clock,
        rank_sync: RankSync,
        caution: Callable[[str], None],
        note: Callable[[str], None],
    ) -> None:
        #: By a rule's number, the k that `min_cosine` has raised it to.
        self.risen: dict[int, int] = {}
        #: What `min_cosine` measured in this step.
        self.checks: list[Probe] = []
        self._target = target
        self._clock = clock
        self._rank_sync = rank_sync
        # With several ranks, what this one asks for. All rise together at the step's end.
        self._asked: dict[int, int] = {}
        self._checking: list[_Rule] = []
        self._caution = caution
        self._note = note
        self._watch = RecurrenceWatch(target, self._on_call, self._on_declined)
        self._step = 0
        self._dials: dict[str, recurrent.MutableLevel] = {}
        self._deep: _Rule | None = None
        self._due: list[_Rule] = []
        # The layers that took part in this step, and for recurrent ones their sequences' length.
        self._taken: dict[str, int] = {}
        self._seen: set[str] = set()
        self._graph: tuple[GraphTracer, ActivationWatch] | None = None

    def arm(self, rules: Sequence[_Rule], step: int) -> None:
        """Until the next call, so that a checkpoint's recomputation agrees."""
        for watcher in self._graph or ():
            watcher.remove()
        self.checks, self._taken, self._step, self._graph = [], {}, step, None
        self._checking = []
        if not rules and not self._dials and self._deep is None:
            return
        self._dials = {}
        for fitted in rules:
            dial = recurrent.MutableLevel(self._level(fitted))
            self._dials |= dict.fromkeys(fitted.recurrent or (), dial)
        self._watch.watch(self._dials)
        truncating = [fitted for fitted in rules if not is_exact(fitted.rule)]
        self._deep = next((fitted for fitted in truncating if fitted.recurrent is None), None)
        self._due = [
            fitted
            for fitted in truncating
            if fitted.rule.min_cosine is not None and (step - fitted.start) % CHECK_EVERY == 0
        ]
        self._checking = list(self._due)
        if self._deep is not None or self._due:
            self._graph = GraphTracer(self._target), ActivationWatch(self._target.error_handler)

    def taken(self) -> frozenset[str]:
        """At an update: the layers whose backward pass was Highway-BP's."""
        for layer in self._dials.keys() - self._seen:
            if self._target.gradients(self._target.parameters_in([layer])):
                self._on_declined(layer, "its call bypasses module hooks or torch's own forward")
        return frozenset(self._taken)

    def end_step(self) -> None:
        if self._checking and self._rank_sync.together:
            asked, self._asked = self._rank_sync.of_all(self._asked), {}
            for fitted in self._checking:
                self._rise(fitted, max(one.get(fitted.number, 0) for one in asked))

    def on_backward(self, backward: Backward) -> Callable[[], None] | None:
        """What this returns is called when the pass ends."""
        if self._graph is None or (self._deep is None and not self._due):
            return None
        graph_tracer, activations = self._graph
        if (seen := graph_tracer.add_pass(backward.roots)) is None:
            return None
        try:
            if not backward.plain:
                self._caution(
                    "A backward pass with create_graph= or inputs= cannot be repeated, so in it "
                    "residual joins get the exact gradient and min_cosine is not checked."
                )
                return None
            if any(node_names.is_reentrant_checkpoint(op.name) for op in seen.ops):
                raise PolicyError(
                    "The policy cannot be applied: highway through residual joins, or with "
                    "min_cosine, repeats the backward pass, which a reentrant checkpoint forbids. "
                    "Checkpoint with use_reentrant=False."
                )
            passes = Passes(backward, seen)
            with passes.unseen(activations), self._buffers_kept():
                return self._prepare(passes, graph_tracer)
        finally:
            seen.release()

    def _prepare(self, passes: Passes, graph_tracer: GraphTracer) -> Callable[[], None] | None:
        for fitted in [fitted for fitted in self._due if fitted.recurrent]:
            self._check_in_time(fitted, passes)
        if (deep := self._deep) is None:
            return None
        seen = passes.seen
        if seen.handles:  # They need a pass to tell the in-place adds from the products.
            ResidualChain(passes, seen.joins).carry()
        chain = ResidualChain(
            passes, [j for j in seen.joins if deep.matches(graph_tracer.name_of(seen, j))]
        )
        if not chain.joins:
            return None
        self._taken |= {graph_tracer.name_of(seen, join): 0 for join in chain.joins}
        if deep in self._due:
            levels = enumerate(chain.levels(deep.rule.gamma))
            self._check(deep, passes.gradients(), levels, chain.in_branches, chain.length)
        k, gamma = self._level(deep)
        return chain.truncate(min(k or 0, chain.length), gamma)

    def _check_in_time(self, fitted: _Rule, passes: Passes) -> None:
        layers = [layer for layer in fitted.recurrent or () if layer in self._taken]
        if not layers:
            return
        dial, (first, gamma) = self._dials[layers[0]], self._level(fitted)

        def at(k: int | None) -> Gradients:
            dial.level = Level(k, gamma)
            return passes.gradients()

        length = max(self._taken[layer] for layer in layers)
        levels = ((k, at(k)) for k in range(first or 0, length + 1))
        self._check(fitted, at(None), levels, self._target.parameters_in(layers), length)
        dial.level = self._level(fitted)

    def _check(
        self,
        fitted: _Rule,
        true: Gradients,
        levels: Iterator[tuple[int, Gradients]],
        branches: Collection[int],
        length: int,
    ) -> None:
        """Raise the rule's k to the first of `levels` that holds its cosine."""
        rule, first = fitted.rule, self._level(fitted).k or 0
        agreement = Agreement(true, self._clock, exact=False)
        if first >= length or not agreement.usable:  # A scaler's next try may be usable.
            return
        self._due.remove(fitted)
        wanted, most = (
            rule.min_cosine or 0.0,
            max(first, MAX_K) if rule.max_k is None else rule.max_k,
        )
        sweep = Sweep(agreement, branches, {})
        for k, gradients in (level for level in levels if level[0] >= first):
            cosine = sweep.add(Level(k, rule.gamma), agreement.sums(gradients))
            if cosine >= wanted or k >= min(most, length):
                break
        self.checks.append(sweep.probe("time" if fitted.recurrent else "depth", length))
        if self._rank_sync.together:
            self._asked[fitted.number] = k
        else:
            self._rise(fitted, k)
        if cosine < wanted and k < length:
            self._caution(
                f"Rule {fitted.number} is at its max_k of {most}, and its gradient's cosine is "
                f"under its min_cosine of {wanted:g}. Raise max_k, or use k: exact."
            )

    def _rise(self, fitted: _Rule, k: int) -> None:
        if k > (first := self._level(fitted).k or 0):
            self.risen[fitted.number] = k
            self._note(f"Rule {fitted.number}: k rose from {first} to {k} at step {self._step}.")

    def _level(self, fitted: _Rule) -> Level:
        level = fitted.rule.level
        if level.k is None or fitted.rule.min_cosine is None:
            return level
        return level._replace(k=max(level.k, self.risen.get(fitted.number, 0)))

    @contextlib.contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        """A checkpoint runs its layers again in each pass, and BatchNorm would count them all."""
        buffers = [b for module in self._target.modules for b in module.buffers(recurse=False)]
        copies = [buffer.clone() for buffer in buffers]
        yield
        for buffer, copy in zip(buffers, copies, strict=True):
            if not torch.equal(buffer, copy):
                buffer.data.copy_(copy)

    def _on_call(self, layer: str, call: Recurrence) -> tuple[Tensor, ...]:
        self._seen.add(layer)
        self._taken[layer] = max(call.length, self._taken.get(layer, 0))
        return recurrent.run(call, self._dials[layer])

    def _on_declined(self, layer: str, why: str) -> None:
        self._seen.add(layer)
        self._caution(f"{label(layer)} runs the stock backward pass, not Highway-BP: {why}.")
