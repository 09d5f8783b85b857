"""A GRU's or an LSTM's call, with PyTorch's forward values and Highway-BP's backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradsift.attach.compat.cuda.cudnn import with_own_buffer
from gradsift.attach.compat.recurrent import Recurrence
from gradsift.highway import gru_forward, spans
from gradsift.highway.spans import Unrolled
from gradsift.records import Level


@dataclass
class MutableLevel:
    """Read at each backward pass, so that one graph can give its gradient at any level."""

    level: Level
    #: Whether the pass that is running gets that level. Any other gets PyTorch's own gradient.
    applies: Callable[[], bool] = lambda: True


def run(
    call: Recurrence, current: MutableLevel, dropout: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, ...]:
    """The same as `call.native()`. Each layer runs alone, as the backward pass needs its output."""
    x = call.x.transpose(0, 1) if call.batch_first else call.x
    count = len(call.weights) // call.layers
    lasts = []
    for layer in range(call.layers):
        if layer and call.dropout and call.training:
            x = dropout(x) if dropout else torch.dropout(x, call.dropout, True)
        rows = slice(layer * call.directions, (layer + 1) * call.directions)
        first = [state[rows] for state in call.first]
        weights = call.weights[layer * count : (layer + 1) * count]
        x, *last = _Layer.apply(current, call.one_layer(), x, *first, *weights)
        lasts.append(last)
    output = x.transpose(0, 1) if call.batch_first else x
    return output, *(torch.cat(states) for states in zip(*lasts, strict=True))


def _forward(call: Recurrence) -> tuple[tuple[Tensor, ...], list[tuple[Tensor, ...]]]:
    """The results, and for each direction its hidden states and any gates that were kept.

    The two share no memory, as the user may change a result in place.
    """
    kept: list[tuple[Tensor, ...]]
    if gru_forward.covers(call):
        kept = [
            gru_forward.unroll(call.x, first, call.weights_of(side), backwards=bool(side))
            for side, first in enumerate(call.first[0])
        ]
        output = torch.cat([_in_order(side, one[0][1:]) for side, one in enumerate(kept)], 2)
        return (output, torch.stack([one[0][-1] for one in kept])), kept
    results = _without_graph(call)
    parts = zip(call.first[0], results[0].chunk(call.directions, 2), strict=True)
    kept = [
        (torch.cat([first[None], _in_order(side, part)]),)
        for side, (first, part) in enumerate(parts)
    ]
    return tuple(result.clone() for result in results), kept


def _in_order(side: int, steps: Tensor) -> Tensor:
    """From the sequence's order to that of this direction's steps, or back."""
    return steps.flip(0) if side else steps


def _without_graph(call: Recurrence) -> tuple[Tensor, ...]:
    # A weight that autocast cached here would give no gradient to a later, plain call.
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        # oneDNN's LSTM rounds differently when gradients are off.
        if call.is_lstm and call.x.is_cpu and call.x.dtype != torch.float64:
            with torch.enable_grad():
                return call.on([tensor.detach() for tensor in call.tensors()]).native()
        call = with_own_buffer(call)
        with torch.inference_mode():
            if call.x.is_cpu and not any(w.data_ptr() % gru_forward.ALIGNED for w in call.weights):
                # Copies made here carry no autograd state, which every time step would pay for.
                # The input's weights stay: whether they need a gradient picks their kernel.
                weights = [w.clone() if n % 2 else w for n, w in enumerate(call.weights)]
                call = call.on([call.x, *call.first, *weights])
            return call.native()
    finally:
        torch.set_autocast_cache_enabled(cached)


class _Layer(torch.autograd.Function):
    """Its tensors are the input, time first, then the first states, then the weights."""

    @staticmethod
    def forward(
        ctx: Any, current: MutableLevel, shape: Recurrence, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        results, kept = _forward(shape.on(tensors))
        ctx.current, ctx.shape = current, shape
        ctx.save_for_backward(*tensors, *(tensor for one in kept for tensor in one))
        return results

    @staticmethod
    def backward(ctx: Any, *received: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        call, kept = ctx.shape.on(saved[: len(wanted)]), saved[len(wanted) :]
        if torch.is_grad_enabled() or not ctx.current.applies():
            return None, None, *_plain_gradients(call, received, wanted)
        with torch.autocast(call.x.device.type, enabled=False):
            return None, None, *_gradients(call, kept, received, ctx.current, wanted)


def _plain_gradients(
    call: Recurrence, received: tuple[Tensor, ...], wanted: tuple[bool, ...]
) -> list[Tensor | None]:
    """PyTorch's own. Under `create_graph=True` they can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, or a tensor that stands in two places would get its gradient twice.
        tensors = [tensor.view_as(tensor) for tensor in call.tensors()]
        live = [tensor for tensor, needed in zip(tensors, wanted, strict=True) if needed]
        results = with_own_buffer(call.on(tensors)).native()
    found = iter(torch.autograd.grad(results, live, received, create_graph=create_graph))
    return [next(found) if needed else None for needed in wanted]


def _gradients(
    call: Recurrence,
    kept: tuple[Tensor, ...],
    received: tuple[Tensor, ...],
    current: MutableLevel,
    wanted: tuple[bool, ...],
) -> list[Tensor | None]:
    # Half precision would lose the small terms of the long sums.
    dtype = torch.promote_types(call.weights[0].dtype, torch.float32)
    count, lstm = len(kept) // call.directions, len(call.first) == 2
    x = call.x.to(dtype)
    found = []
    for side, output in enumerate(received[0].chunk(call.directions, 2)):
        hidden, *gates = kept[side * count :][:count]
        arriving = torch.empty_like(hidden, dtype=dtype)
        arriving[0], arriving[1:] = 0, _in_order(side, output)
        arriving[-1] += received[1][side]
        unrolled = Unrolled(
            x=_in_order(side, x),
            hidden=hidden.to(dtype),
            gates=gates,
            cell=call.first[1][side].to(dtype) if lstm else None,
            weights=[weight.to(dtype) for weight in call.weights_of(side)],
        )
        found.append(
            spans.backward(
                unrolled,
                arriving,
                received[2][side].to(dtype) if lstm else None,
                current.level,
                for_x=wanted[0],
                for_weights=any(wanted[1 + len(call.first) :]),
            )
        )
    parts = [_in_order(side, one.x) for side, one in enumerate(found) if one.x is not None]
    return [
        functools.reduce(Tensor.add_, parts) if parts else None,
        *map(torch.stack, zip(*(one.first for one in found), strict=True)),
        *(weight for one in found for weight in one.weights),
    ]
