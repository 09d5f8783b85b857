"""Reads gradients and weights around each update, and turns the readings into series."""

from __future__ import annotations

import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import SupportsFloat

import numpy as np
from torch import Tensor

from gradsift import statistics
from gradsift.attach.compat import shards
from gradsift.attach.compat.optimizers import overflow_flag
from gradsift.attach.device import tensors
from gradsift.attach.device.clock import Clock
from gradsift.attach.device.tensors import Values
from gradsift.attach.distributed.channel import RankChannel
from gradsift.attach.lifecycle.pending_step import NormsBefore, PendingStep
from gradsift.attach.model.attention import Attention, find_attention
from gradsift.attach.model.target import Target
from gradsift.profiler.plan import Depth
from gradsift.profiler.statistics import heads
from gradsift.profiler.statistics.histograms import add_histograms
from gradsift.records import MAGNITUDE_BINS, Floats, Integers
from gradsift.statistics.base import Measurement, NormStatistic, PairStatistic, UpdateStatistic
from gradsift.statistics.inputs import Elements, GradientPair, Norms, Update, concatenate

# Elements that are worked on together: few enough for the float64 copies to stay in the cache.
_BATCH = 1 << 15


@dataclass
class _Reading:
    """What was read around one optimizer step, for the statistics to be computed from later.

    It holds copies, as the optimizer may overwrite `.grad` and the loop may reuse it.
    """

    depth: Depth
    numbers: list[int]
    #: Each gives those of some of the parameters, in order.
    norms: list[Callable[[], Floats]]
    scale: SupportsFloat
    #: `Target.replacements` at that time.
    replacements: tuple[int, ...]
    #: Nonzero if a gradient scaler cancelled the update.
    overflow: SupportsFloat = 0.0
    #: How many elements each parameter has.
    sizes: list[int] = field(default_factory=list)
    gradients: list[Values] = field(default_factory=list)
    weights_before: list[Values] = field(default_factory=list)
    weights_after: list[Values] = field(default_factory=list)
    heads: list[tuple[Attention, Values]] = field(default_factory=list)

    def all_norms(self) -> Floats:
        parts = [part() for part in self.norms]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class StatisticsCollector:
    """Reads the tensors around each optimizer step, and stores each listed statistic of them.

    Gradient norms are of whole tensors. Unless `exact`, the rest uses a fixed sample of each.
    """

    def __init__(
        self, target: Target, clock: Clock, channel: RankChannel | None, *, exact: bool
    ) -> None:
        # The ranks among which the gradients are divided.
        self._channel = channel if target.sharded else None
        self._target = target
        self._clock = clock
        self._exact = exact
        self._width = len(target.parameters)
        self._replacements = target.replacements
        self._sampler = tensors.Sampler(clock, exact=exact)
        self._attention: dict[int, list[Attention]] | None = None
        self._reading: _Reading | None = None
        # The reading that updates inside a step's backward pass add to, and what each has read.
        self._joint: _Reading | None = None
        self._joint_step: PendingStep | None = None
        self._read: set[tuple[int, int]] = set()
        # Each parameter's last kept gradient, with its step.
        self._kept: dict[int, tuple[int, Elements]] = {}
        self._statistics = [statistic(self._width) for statistic in statistics.stored()]
        self._of_norms = [s for s in self._statistics if isinstance(s, NormStatistic)]
        self._of_updates = [s for s in self._statistics if isinstance(s, UpdateStatistic)]
        self._of_pairs = [s for s in self._statistics if isinstance(s, PairStatistic)]

    def before_update(
        self, optimizer: int, depth: Depth, pending: PendingStep, *, in_backward: bool
    ) -> None:
        gradients = self._target.gradients(self._target.held_by(optimizer))
        if pending is not self._joint_step:
            self._joint, self._joint_step, self._read = None, pending, set()
        if in_backward:  # One optimizer may step from the hook of each of its parameters.
            gradients = {n: one for n, one in gradients.items() if (optimizer, n) not in self._read}
            self._read.update((optimizer, number) for number in gradients)
        started = time.perf_counter()
        norms = tensors.norms(list(gradients.values()), self._clock, exact=self._exact)
        pending.reading_s += time.perf_counter() - started
        scale = self._clock.keep(self._target.gradient_scale(optimizer))
        # Hundreds of small readings would each pay for every statistic's formula.
        joins = in_backward and self._channel is None and isinstance(scale, float)
        fresh = _Reading(depth, [], [], scale, self._target.replacements)
        if optimizer and (flag := overflow_flag(self._target.optimizers[optimizer])) is not None:
            fresh.overflow = self._clock.fetch(flag)
        reading = self._joint if joins and self._joint else fresh
        if joins and self._joint is None:
            self._joint = reading
            pending.jobs.append(lambda done: self._store(reading, done))
        self._reading = reading
        reading.numbers += gradients
        reading.norms.append(norms)
        if reading.depth >= Depth.KEEP:
            reading.gradients += [self._sampler.take(gradient) for gradient in gradients.values()]
        if reading.depth >= Depth.STATISTICS:
            self._read_weights_and_heads(reading, gradients)

    def after_update(self, pending: PendingStep) -> None:
        reading, self._reading = self._reading, None
        if reading is None:
            return
        if reading.depth >= Depth.STATISTICS:
            updated = reading.numbers[len(reading.weights_after) :]
            weights = (self._target.parameters[number] for number in updated)
            reading.weights_after += [self._sampler.take(weight) for weight in weights]
        if reading is not self._joint:
            if self._channel is not None:
                self._share(reading, pending, leads=self._channel.leads)
            pending.jobs.append(lambda done: self._store(reading, done))

    def latest_norms(self) -> Floats:
        """Between `before_update` and `after_update`: this rank's norms, as they were read."""
        return np.empty(0) if self._reading is None else self._reading.norms[-1]()

    def on_model_changed(self) -> None:
        self._attention = None

    def release(self) -> None:
        self._kept.clear()
        self._joint = self._joint_step = None
        self._sampler = tensors.Sampler(self._clock)

    def _read_weights_and_heads(self, reading: _Reading, gradients: dict[int, Tensor]) -> None:
        weights = [self._target.parameters[number] for number in gradients]
        reading.weights_before += [self._sampler.take(weight) for weight in weights]
        reading.sizes += [weight.numel() for weight in weights]
        if self._attention is None:  # Only now do lazy modules have their shapes.
            self._attention = {}
            for attention in find_attention(self._target):
                self._attention.setdefault(attention.weight, []).append(attention)
        for number, gradient in gradients.items():
            for attention in self._attention.get(number, ()):
                values = heads.read_heads(attention, gradient, self._sampler, self._clock)
                reading.heads.append((attention, values))

    def _share(self, reading: _Reading, pending: PendingStep, *, leads: bool) -> None:
        """Turn a reading of this rank's parts into one of the whole tensors."""
        parameters = self._target.parameters
        counts = {n: leads or shards.is_first_copy(parameters[n]) for n in reading.numbers}
        [own], counted = reading.norms, np.array([*counts.values()], bool)
        squares = pending.share(lambda: np.where(counted, own(), 0) ** 2, counts=True)
        reading.norms = [lambda: np.sqrt(squares())]
        for samples in (reading.gradients, reading.weights_before, reading.weights_after):
            pairs = zip(samples, counts.values(), strict=False)
            samples[:] = [pending.share(values, counts=flag) for values, flag in pairs]
        reading.heads = [
            (attention, pending.share(values, counts=counts[attention.weight]))
            for attention, values in reading.heads
        ]

    def _store(self, reading: _Reading, pending: PendingStep) -> None:
        if float(reading.overflow):
            return
        if reading.replacements is not self._replacements:
            self._restart(reading.replacements)
        scale = float(reading.scale)
        gradients = [values() for values in reading.gradients]
        with np.errstate(all="ignore"):
            norms = reading.all_norms() / scale
            before = _before_clipping(reading.numbers, norms, pending.clipped)
            self._store_norms(Norms(np.array(reading.numbers, int), norms, before), pending)
            if scale != 1:
                gradients = [concatenate([gradient]) / scale for gradient in gradients]
            for batch in _batches(gradients) if reading.depth >= Depth.STATISTICS else ():
                self._store_updates(reading, batch, gradients[batch], pending)
                self._store_pairs(reading.numbers[batch], gradients[batch], pending)
            for attention, values in reading.heads:
                heads.store_heads(attention, values, pending, len(self._target.modules))
        for number, gradient in zip(reading.numbers, gradients, strict=False):
            self._kept[number] = (pending.step, gradient)

    def _restart(self, replacements: tuple[int, ...]) -> None:
        """A new tensor inherits no history from the one whose name it took."""
        replaced = [n for n, count in enumerate(self._replacements) if replacements[n] != count]
        self._replacements, self._width = replacements, len(replacements)
        for statistic in self._statistics:
            statistic.restart(self._width, np.array(replaced, int))
        for number in replaced:
            self._kept.pop(number, None)

    def _store_norms(self, norms: Norms, pending: PendingStep) -> None:
        for tracking in self._statistics:
            tracking.track(norms)
        for statistic in self._of_norms:
            self._put(statistic.name, norms.parameters, statistic.measure(norms), pending)

    def _store_updates(
        self, reading: _Reading, batch: slice, gradients: list[Elements], pending: PendingStep
    ) -> None:
        numbers = reading.numbers[batch]
        update = Update(
            np.array(numbers),
            sizes=np.array(reading.sizes[batch], float),
            gradients=gradients,
            before=[values() for values in reading.weights_before[batch]],
            after=[values() for values in reading.weights_after[batch]],
        )
        for statistic in self._of_updates:
            self._put(statistic.name, update.parameters, statistic.measure(update), pending)
        if reading.depth is Depth.HISTOGRAM:
            add_histograms(update, pending.row("histogram", self._width * MAGNITUDE_BINS))

    def _store_pairs(
        self, numbers: list[int], gradients: list[Elements], pending: PendingStep
    ) -> None:
        pairs = [
            (number, gradient, kept[1])
            for number, gradient in zip(numbers, gradients, strict=True)
            if (kept := self._kept.get(number)) and kept[0] == pending.step - 1
        ]
        if pairs:
            paired, current, previous = zip(*pairs, strict=True)
            pair = GradientPair(np.array(paired), current, previous)
            for statistic in self._of_pairs:
                self._put(statistic.name, pair.parameters, statistic.measure(pair), pending)

    def _put(self, name: str, numbers: Integers, found: Measurement, pending: PendingStep) -> None:
        if found.defined is False:
            return
        row = pending.row(name, self._width)
        values, defined = found
        row.values[numbers] = values if defined is True else np.where(defined, values, np.nan)
        row.measured[numbers] = defined


def _before_clipping(
    numbers: list[int], norms: Floats, calls: Sequence[NormsBefore]
) -> dict[int, float]:
    before: dict[int, float] = {}
    after = dict(zip(numbers, norms.tolist(), strict=True)) if calls else {}
    for call in reversed(calls):
        before |= call(ChainMap(before, after) if before else after)
    return before


def _batches(parts: Sequence[Elements]) -> Iterator[slice]:
    start = size = 0
    for end, part in enumerate(parts, 1):
        size += len(part)
        if size >= _BATCH or end == len(parts):
            yield slice(start, end)
            start, size = end, 0
