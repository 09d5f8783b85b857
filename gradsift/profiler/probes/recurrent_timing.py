"""Times a recurrent layer's own call, on its own device, with and without Highway-BP."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradsift.attach.device.clock import Clock
from gradsift.highway import recurrent
from gradsift.highway.replay import RecordedCall
from gradsift.records import Level, RecurrentTiming

# A short call is noisier, and cheaper to repeat.
_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_S = 2, 6, 0.05
# Fewer iterations take less time than the noise.
_LEAST_TIMED_K = 8


def time_recurrent_calls(
    calls: Sequence[RecordedCall], k: int, clock: Clock
) -> tuple[RecurrentTiming, ...]:
    """Highway-BP is timed at 0, and at `k` or higher. A layer's calls add up."""
    k = max(k, _LEAST_TIMED_K)
    timed = []
    for one in calls:
        rounds: list[Callable[[], list[float]]] = []
        end = time.perf_counter() + _ENOUGH_S
        while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < end else _FEWEST_ROUNDS):
            rounds.append(_round(one, min(k, one.call.length), clock))
        timed.append((one.layer, rounds))
    clock.stamp().wait()
    totals: dict[str, Any] = {}
    for layer, rounds in timed:
        totals[layer] = totals.get(layer, 0) + 1e3 * np.min([read() for read in rounds], axis=0)
    return tuple(RecurrentTiming(layer, *ms.tolist()) for layer, ms in totals.items())


def _round(one: RecordedCall, k: int, clock: Clock) -> Callable[[], list[float]]:
    """The result gives the seconds for the fields of `RecurrentTiming`."""
    call, leaves = one.detached()
    # Dropout costs both the same, and would draw from the user's generator.
    call = dataclasses.replace(call, dropout=0.0)
    setting = recurrent.MutableLevel(Level())
    with one.as_called():
        outputs, forward = clock.stopwatch(lambda: recurrent.run(call, setting))
    # Contiguous, as a head's gradient is. A batch-first output is not, which would flatter us.
    seed = outputs[0].new_ones(outputs[0].shape)
    ours = []
    for setting.level in (Level(), Level(0), Level(k)):
        ours.append(clock.stopwatch(lambda: torch.autograd.grad(outputs[0], leaves, seed, True))[1])

    outputs = ()  # Or both graphs would be in memory at once.

    def native() -> None:
        with one.as_called():
            output = call.native()[0]
        torch.autograd.grad(output, leaves, seed)

    _, stock = clock.stopwatch(native)

    def seconds() -> list[float]:
        exact, base, deep = (forward() + backward() for backward in ours)
        return [stock(), exact, base, max(0.0, deep - base) / k]

    return seconds
