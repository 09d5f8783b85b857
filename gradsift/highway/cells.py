"""The backward arithmetic of a GRU and an LSTM, for a span of time steps at once.

Step `i` leads from state `i` to state `i + 1`, so a span of `n` steps has `n + 1` rows of state
gradients. The last is the boundary, which the later span supplies. Slopes are laid out as
(gate, step, batch, hidden), so that each gate's are contiguous. The gates' gradients are laid out
as (step × batch, gate × hidden), so that one product takes them all.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsift.attach.compat.tensors import product, sigmoid_backward, tanh_backward
from gradsift.highway.scan import Scan

#: The gradient of the hidden state, and for an LSTM then that of the cell state.
State = tuple[Tensor, ...]
# Multiply-adds in a step's product with one gate's weight, from which it outweighs a call.
_COSTLY = 1 << 16


class Weights(NamedTuple):
    """One direction's, as (gate, hidden, ...). Absent biases are zeros."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor
    hidden_bias: Tensor


class Span(abc.ABC):
    """Consecutive time steps of one recurrent layer, and the gradients of their states."""

    #: (n + 1, batch, hidden) each.
    state: State

    @abc.abstractmethod
    def exact(self, boundary: State) -> None:
        """Fill `state` in by backpropagation, one step after another."""

    @abc.abstractmethod
    def start(self, gamma: float) -> None:
        """Prepare for `iterate`."""

    @abc.abstractmethod
    def iterate(self, boundary: State, *, first: bool) -> None:
        """Take `state` from the paths that cross up to j − 1 products to those that cross j."""

    @abc.abstractmethod
    def gate_gradients(self) -> Iterator[Tensor]:
        """From `state`: for the hidden state's side, and then, overwriting it, for the input's."""


class GruGates(NamedTuple):
    """As (step, batch, hidden). The candidate is n = tanh(the input's side + `recalled`)."""

    r: Tensor
    z: Tensor
    #: The hidden state's side of the candidate, times r.
    recalled: Tensor
    n: Tensor


def gru_gates(weights: Weights, x: Tensor, h: Tensor) -> GruGates:
    """For a forward pass that did not keep them."""
    shape, x, h = h.shape, x.flatten(0, 1), h.flatten(0, 1)
    biases = weights.input_bias + weights.hidden_bias
    r, z = (
        torch.addmm(biases[i], x, weights.input[i].T).addmm_(h, weights.hidden[i].T).sigmoid_()
        for i in range(2)
    )
    recalled = torch.addmm(weights.hidden_bias[2], h, weights.hidden[2].T).mul_(r)
    n = torch.addmm(weights.input_bias[2], x, weights.input[2].T).add_(recalled).tanh_()
    return GruGates(*(gate.view(shape) for gate in (r, z, recalled, n)))


class GruSpan(Span):
    """The skip path is the update gate: h′ = z·h + (1 − z)·n."""

    def __init__(self, weights: Weights, gates: GruGates, h: Tensor, arriving: Tensor) -> None:
        self._weights = weights
        self._arriving = arriving
        self.state = (arriving.new_empty(len(h) + 1, *h.shape[1:]),)
        # What the gradient of h′ is multiplied by: for the hidden side of r, z and n, and for h.
        self._slopes = h.new_empty(4, *h.shape)
        to_r, to_z, to_n, z = self._slopes
        z.copy_(gates.z)
        sigmoid_backward(torch.sub(h, gates.n, out=to_z), z, grad_input=to_z)
        self._to_input_n = 1 - z
        tanh_backward(self._to_input_n, gates.n, grad_input=self._to_input_n)
        torch.mul(self._to_input_n, gates.r, out=to_n)
        torch.sub(self._to_input_n, to_n, out=to_r).mul_(gates.recalled)

    def exact(self, boundary: State) -> None:
        (rows,) = self.state
        rows[:-1], rows[-1] = self._arriving, boundary[0]
        batch, size = rows.shape[1:]
        weight, slopes, skips = self._weights.hidden.flatten(0, 1), self._slopes, []
        if rows.is_cpu and batch * size * size >= _COSTLY:
            slopes, skips = slopes[:3], list(slopes[3])
        else:  # With the identity as a fourth gate's weight, a step is two operations.
            weight = torch.cat([weight, torch.eye(size, dtype=rows.dtype, device=rows.device)])
        flat = rows.new_empty(batch, len(weight))
        gates = flat.view(batch, -1, size).transpose(0, 1)
        later, *earlier = reversed(rows.unbind())
        for row, slope in zip(earlier, reversed(slopes.unbind(1)), strict=True):
            torch.mul(slope, later, out=gates)
            if skips:
                row.addcmul_(skips.pop(), later)
            later = row.addmm_(flat, weight)

    def start(self, gamma: float) -> None:
        z = self._slopes[3]
        self._gamma = gamma
        self._scan = Scan(self.state[0], z * (1 - gamma) if gamma else z)

    def iterate(self, boundary: State, *, first: bool) -> None:
        (rows,) = self.state
        if first:
            rows[:-1] = self._arriving
        else:
            crossed = product(self._gates(), self._weights.hidden.flatten(0, 1))
            crossed = crossed.view_as(self._arriving)
            if self._gamma:
                crossed.addcmul_(self._slopes[3], rows[1:], value=self._gamma)
            torch.add(self._arriving, crossed, out=rows[:-1])
        rows[-1] = boundary[0]
        self._scan.run()

    def gate_gradients(self) -> Iterator[Tensor]:
        gates, later = self._gates(), self.state[0][1:]
        yield gates
        torch.mul(self._to_input_n, later, out=gates.chunk(3, 1)[2].view_as(later))
        yield gates

    def _gates(self) -> Tensor:
        return _side_by_side(self._slopes, [self.state[0][1:]] * 3)


def lstm_gates(weights: Weights, x: Tensor, h: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """The gates i, f, g and o, and the cell states, which PyTorch's forward pass does not give."""
    gates = h.new_empty(4, *h.shape)
    x, flat = x.flatten(0, 1), h.flatten(0, 1)
    biases = weights.input_bias + weights.hidden_bias
    for number, gate in enumerate(gates.flatten(1, 2)):
        torch.addmm(biases[number], x, weights.input[number].T, out=gate)
        gate.addmm_(flat, weights.hidden[number].T)
        gate.tanh_() if number == 2 else gate.sigmoid_()
    i, f, g, _ = gates
    backwards = torch.cat([first[None], i * g]).flip(0)
    Scan(backwards, f.flip(0)).run()
    return gates, backwards.flip(0)


class LstmSpan(Span):
    """The skip path is the forget gate: c′ = f·c + i·g, and h′ = o·tanh c′."""

    def __init__(self, weights: Weights, gates: Tensor, cells: Tensor, arriving: Tensor) -> None:
        self._weights = weights
        self._arriving = arriving
        self.state = (torch.empty_like(cells), torch.empty_like(cells))
        i, self._forget, g, o = gates
        squashed = cells[1:].tanh()
        # What the gradient of c′ is multiplied by for i, f and g, and that of h′ for o.
        self._slopes = torch.empty_like(gates)
        to_i, to_f, to_g, to_o = self._slopes
        sigmoid_backward(g, i, grad_input=to_i)
        sigmoid_backward(cells[:-1], self._forget, grad_input=to_f)
        tanh_backward(i, g, grad_input=to_g)
        sigmoid_backward(squashed, o, grad_input=to_o)
        self._to_cell = tanh_backward(o, squashed, grad_input=squashed)

    def exact(self, boundary: State) -> None:
        h, c = self.state
        h[:-1], h[-1], c[-1] = self._arriving, *boundary
        batch, size = h.shape[1:]
        gates, whole = h.new_empty(batch, 4, size), h.new_empty(batch, size)
        inner, outer, flat, spread = gates[:, :3], gates[:, 3], gates.flatten(1), whole[:, None]
        weight = self._weights.hidden.flatten(0, 1)
        hs, cs, to_cell, forget = h.unbind(), c.unbind(), self._to_cell.unbind(), self._forget
        to_inner, to_o = self._slopes[:3].permute(1, 2, 0, 3).unbind(), self._slopes[3].unbind()
        for step, kept in reversed(list(enumerate(forget))):
            torch.addcmul(cs[step + 1], hs[step + 1], to_cell[step], out=whole)
            torch.mul(to_inner[step], spread, out=inner)
            torch.mul(to_o[step], hs[step + 1], out=outer)
            hs[step].addmm_(flat, weight)
            torch.mul(kept, whole, out=cs[step])

    def start(self, gamma: float) -> None:
        self._gamma = gamma
        gains = self._forget * (1 - gamma)
        self._scan = Scan(self.state[1], gains)
        self._from_hidden = gains * self._to_cell

    def iterate(self, boundary: State, *, first: bool) -> None:
        h, c = self.state
        whole = None if first else self._whole()
        gates = None if whole is None else self._gates(whole)
        h[:-1], h[-1], c[-1] = self._arriving, *boundary
        if gates is not None:
            h[:-1].flatten(0, 1).add_(product(gates, self._weights.hidden.flatten(0, 1)))
        torch.mul(self._from_hidden, h[1:], out=c[:-1])
        if whole is not None and self._gamma:
            c[:-1].addcmul_(self._forget, whole, value=self._gamma)
        self._scan.run()

    def gate_gradients(self) -> Iterator[Tensor]:
        yield from [self._gates(self._whole())] * 2

    def _whole(self) -> Tensor:
        """The gradient of each c′, with what reaches it through h′."""
        h, c = self.state
        return torch.addcmul(c[1:], h[1:], self._to_cell)

    def _gates(self, whole: Tensor) -> Tensor:
        return _side_by_side(self._slopes, [whole, whole, whole, self.state[0][1:]])


def _side_by_side(slopes: Tensor, gradients: Sequence[Tensor]) -> Tensor:
    """Each gate's slope times a gradient, as (step × batch, gate × hidden)."""
    _, steps, batch, size = slopes.shape
    gates = slopes.new_empty(steps, batch, len(gradients), size)
    # One broadcast product would loop over the few gates, and take twice as long.
    for gate, slope, gradient in zip(gates.unbind(2), slopes, gradients, strict=False):
        torch.mul(slope, gradient, out=gate)
    return gates.view(steps * batch, -1)
