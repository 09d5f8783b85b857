"""A GRU's forward pass on a CPU, which keeps the gates that PyTorch's own gives only to autograd.

It must round as PyTorch's does. So each step runs the same operations, on tensors with the same
shapes, strides and alignment: those decide which kernel runs, and which elements it vectorises.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsift.attach.compat.recurrent import Recurrence

#: A new tensor starts on such a boundary, in bytes, and a product's rounding depends on that.
ALIGNED = 64
# Elements of hidden state in a chunk of steps, which stays in the cache.
_CHUNK = 1 << 16
# With fewer elements in a step, recomputing the gates costs less than this loop's calls do.
_NARROW = 256


def covers(call: Recurrence) -> bool:
    """Whether `unroll` gives this call's values bit for bit, and is worth it."""
    first = call.first[0]
    return (
        not call.is_lstm
        and first[0].numel() >= _NARROW
        and not torch.is_autocast_enabled("cpu")
        and call.x.dtype in (torch.float32, torch.float64)
        and all(tensor.is_cpu and tensor.dtype == call.x.dtype for tensor in call.tensors())
        # PyTorch's later states take their layout from the first.
        and first.stride()[1:] == (first.shape[2], 1)
    )


def unroll(
    x: Tensor, first: Tensor, weights: Sequence[Tensor], *, backwards: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """One direction, in the order of its steps: `Unrolled.hidden` and the two `Unrolled.gates`."""
    input_weight, hidden_weight, *biases = weights
    gates = torch.nn.functional.linear(x, input_weight, *biases[:1])
    gates = gates.flip(0) if backwards else gates
    hidden = x.new_empty(len(x) + 1, *first.shape)
    candidates = torch.empty_like(hidden[1:])
    hidden[0] = first
    with torch.inference_mode():  # Its operations and views are cheaper.
        _steps(first, hidden_weight.T, biases[1:], (gates, candidates, hidden[1:]))
    return hidden, gates.view(len(x), 3, *first.shape), candidates


def _steps(h: Tensor, weight: Tensor, bias: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Fills `results` in. The first of them holds the input's side of the gates until then."""
    size, beta = h.shape[1], len(bias)
    # A view costs as much as a small operation, so every chunk reuses one set of them.
    count = max(1, min(math.isqrt(len(results[0])), _CHUNK // h.numel()))
    inputs, gates, candidates, states = (_buffer(count, r[0]) for r in (results[0], *results))
    views = list(
        zip(
            *inputs.split(2 * size, 2),
            gates,
            gates[..., : 2 * size],
            *gates.chunk(3, 2),
            candidates,
            states,
            strict=True,
        )
    )
    by_gate = gates.unflatten(2, (3, size)).transpose(1, 2)
    for chunk in zip(*(result.split(count) for result in results), strict=True):
        steps = len(chunk[0])
        inputs[:steps] = chunk[0]
        if bias:
            gates.copy_(bias[0])
        for input_rz, input_n, all_gates, rz, r, z, recalled, n, state in views[:steps]:
            all_gates.addmm_(h, weight, beta=beta)
            rz.add_(input_rz)
            r.sigmoid_()
            z.sigmoid_()
            torch.add(input_n, recalled.mul_(r), out=n).tanh_()
            h = torch.sub(h, n, out=state).mul_(z).add_(n)
        for result, buffer in zip(chunk, (by_gate, candidates, states), strict=True):
            result.view_as(buffer[:steps]).copy_(buffer[:steps])


def _buffer(count: int, like: Tensor) -> Tensor:
    """Room for `count` such tensors, each aligned as a new one would be."""
    padding = -like.numel() % (ALIGNED // like.element_size())
    return like.new_empty(count, like.numel() + padding)[:, : like.numel()].unflatten(1, like.shape)
