"""How a backward product's time divides between its arguments' gradients."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradsift.attach.compat import node_names
from gradsift.attach.compat.kineto import Event
from gradsift.attach.compat.tensors import convolution_backward
from gradsift.attach.device.clock import Clock
from gradsift.attach.graph.ops import Op


class ProductTimes:
    """Measured times of the two products, by module and kind of node."""

    def __init__(self) -> None:
        self._seconds: dict[tuple[int | None, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        #: By recurrent layer: its weights' share of the time of a folded call.
        self.recurrent: dict[int | None, float] = {}

    def add(self, module: int | None, node: str, seconds: Sequence[float]) -> None:
        total = sum(seconds)
        if len(seconds) == 2 and total > 0:
            for part in (0, 1):
                self._seconds[module, node][part] += seconds[part]

    def shares(self, module: int | None, op: Op) -> tuple[float, ...]:
        """For each of the op's inputs, its share of the time. Empty if that cannot be divided."""
        slots = node_names.PRODUCT_SLOTS.get(op.name, ())
        if not slots or any(op.slots[slot] is None for slot in slots):
            return ()
        # Unmeasured, the two count as equal: they take the same arithmetic.
        seconds = self._seconds.get((module, op.name), (1.0, 1.0))
        by_slot = {slot: part / sum(seconds) for slot, part in zip(slots, seconds, strict=True)}
        live = (slot for slot, below in enumerate(op.slots) if below is not None)
        return tuple(round(by_slot.get(slot, 0.0), 4) for slot in live)


def time_convolution(
    event: Event, clock: Clock, device: torch.device
) -> Sequence[Callable[[], float]]:
    """A convolution's two gradients come from one kernel, so each is run again on blank tensors."""
    dtype = event.dtypes[0]
    if dtype is None or not all(event.scalars[-1][:2]):
        return ()

    def blank(position: int) -> Any:
        shape, strides = event.shapes[position], event.strides[position]
        if 0 in strides or not math.prod(shape):
            return torch.zeros(shape, dtype=dtype, device=device)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()

    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            arguments = [*map(blank, range(3)), *event.scalars[3:-1]]
            seconds = []
            for wanted in ([True, False, False], [False, True, False]):
                product = functools.partial(convolution_backward, *arguments, wanted)
                product()  # The first call is slow.
                seconds.append(clock.stopwatch(product)[1])
    except RuntimeError:  # Memory is short, so the split stays even.
        return ()
    return seconds
