"""The backward arithmetic of a GRU and an LSTM, for a span of time steps at once.

Step `i` leads from state `i` to state `i + 1`, so a span of `n` steps has `n + 1` rows of state
gradients. The last is the boundary, which the later span supplies. Gates lead their tensors, as
in (gate, step × batch, hidden), so that each is contiguous.
"""

from __future__ import annotations

import abc
from typing import NamedTuple

import torch
from torch import Tensor

from gradsift.attach.compat.tensors import sigmoid_backward, tanh_backward
from gradsift.highway.scan import Scan

#: The gradient of the hidden state, and for an LSTM then that of the cell state.
State = tuple[Tensor, ...]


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
    def gate_gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """From `state`: for the input's side of each gate, and for the hidden state's."""


class GruSpan(Span):
    """The skip path is the update gate: h′ = z·h + (1 − z)·n."""

    def __init__(self, weights: Weights, x: Tensor, h: Tensor, arriving: Tensor) -> None:
        self._weights = weights
        self._arriving = arriving
        self.state = (arriving.new_empty(len(h) + 1, *h.shape[1:]),)
        x, h = x.flatten(0, 1), h.flatten(0, 1)
        # What the gradient of h′ is multiplied by: for the hidden side of r, z and n, and for h.
        self._slopes = h.new_empty(4, *h.shape)
        to_r, to_z, to_n, z = self._slopes
        biases = weights.input_bias + weights.hidden_bias
        r = torch.addmm(biases[0], x, weights.input[0].T).addmm_(h, weights.hidden[0].T).sigmoid_()
        torch.addmm(biases[1], x, weights.input[1].T, out=z).addmm_(h, weights.hidden[1].T)
        z.sigmoid_()
        recalled = torch.addmm(weights.hidden_bias[2], h, weights.hidden[2].T)
        n = torch.addmm(weights.input_bias[2], x, weights.input[2].T).addcmul_(r, recalled).tanh_()
        sigmoid_backward(torch.sub(h, n, out=to_z), z, grad_input=to_z)
        self._to_input_n = tanh_backward(1 - z, n, grad_input=n)
        torch.mul(self._to_input_n, r, out=to_n)
        sigmoid_backward(recalled.mul_(self._to_input_n), r, grad_input=to_r)

    def exact(self, boundary: State) -> None:
        (rows,) = self.state
        rows[:-1], rows[-1] = self._arriving, boundary[0]
        each = rows.unbind()
        batch, size = each[0].shape
        slopes = self._slopes.view(4, -1, batch, size).permute(1, 2, 0, 3).unbind()
        # With the identity as a fourth gate's weight, a step is two operations.
        identity = torch.eye(size, dtype=rows.dtype, device=rows.device)
        weight = torch.cat([self._weights.hidden.flatten(0, 1), identity])
        gates = rows.new_empty(batch, 4, size)
        flat = gates.view(batch, -1)
        for row, slope, later in zip(
            each[-2::-1], slopes[::-1], rows.unsqueeze(2).unbind()[::-1], strict=False
        ):
            torch.mul(slope, later, out=gates)
            row.addmm_(flat, weight)

    def start(self, gamma: float) -> None:
        z = self._slopes[3].view_as(self._arriving)
        self._gamma = gamma
        self._scan = Scan(self.state[0], z * (1 - gamma) if gamma else z)
        self._gates = torch.empty_like(self._slopes[: 4 if gamma else 3])

    def iterate(self, boundary: State, *, first: bool) -> None:
        (rows,) = self.state
        if first:
            rows[:-1] = self._arriving
        else:
            gates, weights = self._gates, self._weights.hidden
            torch.mul(self._slopes[: len(gates)], rows[1:].flatten(0, 1), out=gates)
            sums = rows[:-1].flatten(0, 1)
            torch.addmm(self._arriving.flatten(0, 1), gates[0], weights[0], out=sums)
            sums.addmm_(gates[1], weights[1]).addmm_(gates[2], weights[2])
            if self._gamma:
                sums.add_(gates[3], alpha=self._gamma)
        rows[-1] = boundary[0]
        self._scan.run()

    def gate_gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        later = self.state[0][1:].flatten(0, 1)
        r, z, n = self._slopes[:3].mul_(later)
        return [r, z, self._to_input_n.mul_(later)], [r, z, n]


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
        gates = [] if whole is None else self._gates(whole)
        h[:-1], h[-1], c[-1] = self._arriving, *boundary
        for gate, weight in zip(gates, self._weights.hidden, strict=False):
            h[:-1].flatten(0, 1).addmm_(gate, weight)
        torch.mul(self._from_hidden, h[1:], out=c[:-1])
        if whole is not None and self._gamma:
            c[:-1].addcmul_(self._forget, whole, value=self._gamma)
        self._scan.run()

    def gate_gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        gates = self._gates(self._whole())
        return gates, gates

    def _whole(self) -> Tensor:
        """The gradient of each c′, with what reaches it through h′."""
        h, c = self.state
        return torch.addcmul(c[1:], h[1:], self._to_cell)

    def _gates(self, whole: Tensor) -> list[Tensor]:
        outer = self._slopes[3] * self.state[0][1:]
        return [gate.flatten(0, 1) for gate in (*(self._slopes[:3] * whole), outer)]
