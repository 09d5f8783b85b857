"""The share of a folded recurrent call's backward time that only its weights' gradients need."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from gradsift.attach.compat.autograd import in_dispatch_mode
from gradsift.attach.compat.recurrent import Recurrence
from gradsift.attach.device.clock import Clock

_TIME_STEPS, _ROUNDS = 24, 3


def weights_share(call: Recurrence, clock: Clock) -> float | None:
    """Times a short call on blank tensors, with those gradients and without. None if it cannot."""
    if in_dispatch_mode():  # A FLOP counter would count the extra passes.
        return None
    shape = list(call.x.shape)
    shape[call.batch_first] = min(call.length, _TIME_STEPS)

    def blank(size: torch.Size | list[int], *, trained: bool) -> Tensor:
        return torch.zeros(size, dtype=call.weights[0].dtype, device="cpu", requires_grad=trained)

    def seconds(wanted: list[Tensor]) -> float:
        return clock.stopwatch(lambda: torch.autograd.grad(output, wanted, output, True))[1]()

    try:
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            x = blank(shape, trained=True)
            first = [blank(one.shape, trained=False) for one in call.first]
            weights = [blank(one.shape, trained=True) for one in call.weights]
            short = dataclasses.replace(call, x=x, first=first, weights=weights, dropout=0.0)
            output = short.native()[0]
        rounds = [(seconds([x, *weights]), seconds([x])) for _ in range(_ROUNDS)]
    except RuntimeError:  # Memory is short.
        return None
    whole, without = map(min, zip(*rounds, strict=True))
    return max(0.0, 1 - without / whole) if whole else None
