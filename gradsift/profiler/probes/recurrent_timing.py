"""Times a recurrent layer's own call, on its own device, with and without Highway-BP."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from gradsift.attach.device.clock import Clock
from gradsift.highway import recurrent
from gradsift.highway.replay import RecordedCall
from gradsift.records import Level, RecurrentTiming

_T = TypeVar("_T")
# A short call is noisier, and cheaper to repeat.
_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_S = 2, 6, 0.05


def timed(clock: Clock, action: Callable[[], _T]) -> tuple[_T, float]:
    """The result, and the milliseconds that it took."""
    clock.stamp().wait()
    start = clock.stamp()
    result = action()
    return result, 1e3 * clock.stamp().since(start)


def time_recurrent_calls(
    calls: Sequence[RecordedCall], k: int, clock: Clock
) -> tuple[RecurrentTiming, ...]:
    """Highway-BP is timed at 0 and at `k`. A layer's calls add up."""
    k = max(k, 1)
    totals: dict[str, Any] = {}
    for one in calls:
        rounds: list[list[float]] = []
        end = time.perf_counter() + _ENOUGH_S
        while len(rounds) < (_MOST_ROUNDS if time.perf_counter() < end else _FEWEST_ROUNDS):
            rounds.append(_round(one, min(k, one.call.length), clock))
        totals[one.layer] = totals.get(one.layer, 0) + np.min(rounds, axis=0)
    return tuple(RecurrentTiming(layer, *ms.tolist()) for layer, ms in totals.items())


def _round(one: RecordedCall, k: int, clock: Clock) -> list[float]:
    call, leaves = one.detached()
    # Dropout costs both the same, and would draw from the user's generator.
    call = dataclasses.replace(call, dropout=0.0)
    setting = recurrent.MutableLevel(Level())
    with one.as_called():
        outputs, forward_ms = timed(clock, lambda: recurrent.run(call, setting))
    seed = torch.ones_like(outputs[0])
    ours = []
    for setting.level in (Level(), Level(0), Level(k)):
        _, ms = timed(clock, lambda: torch.autograd.grad(outputs[0], leaves, seed, True))
        ours.append(forward_ms + ms)

    def native() -> None:
        with one.as_called():
            output = call.native()[0]
        torch.autograd.grad(output, leaves, seed)

    _, stock_ms = timed(clock, native)
    exact_ms, base_ms, deep_ms = ours
    return [stock_ms, exact_ms, base_ms, max(0.0, deep_ms - base_ms) / k]
