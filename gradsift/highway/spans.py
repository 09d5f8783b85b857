"""One direction of one recurrent layer: its backward pass, span by span from the end.

Each level of the iteration carries its own boundary from one span to the next, so the result is
that of iterating over the whole sequence, while the work stays in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsift.attach.compat.tensors import product
from gradsift.highway.cells import (
    GruGates,
    GruSpan,
    LstmSpan,
    Span,
    State,
    Weights,
    gru_gates,
    lstm_gates,
)
from gradsift.records import Level

# Elements of hidden state in a span. An accelerator wants few, large operations.
_CPU_SPAN, _DEVICE_SPAN = 1 << 18, 1 << 25


class Unrolled(NamedTuple):
    """What the forward pass left, in the order of this direction's steps."""

    x: Tensor
    #: The first state, then each step's output.
    hidden: Tensor
    #: Empty, or a GRU's r, z and `recalled` as (step, 3, batch, hidden), and its candidates.
    gates: Sequence[Tensor]
    #: An LSTM's first cell state.
    cell: Tensor | None
    #: As torch lists them: the input's and the hidden state's weights, then any biases.
    weights: Sequence[Tensor]


class Gradients(NamedTuple):
    """For the input, the first state and the weights. None where one was not asked for."""

    x: Tensor | None
    first: State
    weights: Sequence[Tensor | None]


def backward(
    unrolled: Unrolled,
    arriving: Tensor,
    last_cell: Tensor | None,
    level: Level,
    *,
    for_x: bool,
    for_weights: bool,
) -> Gradients:
    """`arriving` is the loss's own gradient for each row of `hidden`. All share one type."""
    x, hidden = unrolled.x, unrolled.hidden
    size = hidden.shape[-1]
    given = [weight.unflatten(0, (-1, size)) for weight in unrolled.weights]
    no_bias = given[0].new_zeros(given[0].shape[:2])
    weights = Weights(*given, *[no_bias] * (4 - len(given)))
    to_x = torch.empty_like(x) if for_x else None
    # Transposed: `product` would copy a transposed left side, and the gates are the larger one.
    to_weights = [weight.new_zeros(weight.t().shape) for weight in unrolled.weights]
    # Past the sequence's length, iterating changes nothing.
    k = None if level.k is None or level.k > len(x) else level.k
    last = (arriving[-1],) if last_cell is None else (arriving[-1], last_cell)
    boundaries: list[State] = [last] * (1 + (k or 0))
    with torch.inference_mode():  # Its operations and views are cheaper.
        for steps, span in _spans(unrolled, weights, arriving):
            if k is not None:
                span.start(level.gamma)
            for number, boundary in enumerate(boundaries):
                span.exact(boundary) if k is None else span.iterate(boundary, first=not number)
                boundaries[number] = tuple(rows[0].clone() for rows in span.state)
            for side, gates in zip((1, 0), span.gate_gradients(), strict=True):
                if for_weights:
                    _add(to_weights[side::2], (x, hidden)[side][steps], gates)
            if to_x is not None:
                to_x[steps] = product(gates, unrolled.weights[0]).view_as(x[steps])
    flat = [total.t().contiguous() if for_weights else None for total in to_weights]
    return Gradients(to_x, tuple(rows.clone() for rows in boundaries[-1]), flat)


def _spans(unrolled: Unrolled, weights: Weights, arriving: Tensor) -> Iterator[tuple[slice, Span]]:
    """From the last to the first."""
    x, hidden, kept, cell, _ = unrolled
    length = max(1, (_CPU_SPAN if x.is_cpu else _DEVICE_SPAN) // hidden[0].numel())
    parts = [slice(start, min(start + length, len(x))) for start in range(0, len(x), length)]
    if cell is None:
        for part in reversed(parts):
            if kept:
                r, z, recalled = kept[0][part].unbind(1)
                gates = GruGates(r, z, recalled, kept[1][part])
            else:
                gates = gru_gates(weights, x[part], hidden[part])
            yield part, GruSpan(weights, gates, hidden[part], arriving[part])
        return
    recomputed = []
    for part in parts:
        recomputed.append(lstm_gates(weights, x[part], hidden[part], cell))
        cell = recomputed[-1][1][-1]
    for part in reversed(parts):
        yield part, LstmSpan(weights, *recomputed.pop(), arriving[part])


def _add(totals: Sequence[Tensor], given: Tensor, gates: Tensor) -> None:
    """To the gradients of one side's weight, and of its bias if it has one."""
    totals[0].add_(product(given.flatten(0, 1).T, gates))
    for bias in totals[1:]:
        bias.add_(gates.sum(0))
