"""Highway-BP by its definition: list every path, and leave out those that cross too much."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 5
#: What a block does with its input, given the function that joins a skip path and a branch.
STYLES = {
    "pre_ln": lambda b, x, join: join(x, b.branch(b.norm(x))),
    "post_ln": lambda b, x, join: b.norm(join(x, b.branch(x))),
    "relu": lambda b, x, join: F.relu(join(x, b.branch(x))),
    "projection": lambda b, x, join: F.relu(join(b.down(x), b.branch(x))),
}


def scaled(x, factor):
    """The same value, with its gradient multiplied."""
    return x.detach() + factor * (x - x.detach())


class Block(nn.Module):
    """One residual block. `style` says how its branch and its skip connection are joined."""

    def __init__(self, style):
        super().__init__()
        self.style = style.removesuffix("_in_place")
        self.in_place = self.style != style
        self.branch = nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))
        self.norm = nn.LayerNorm(WIDTH) if "ln" in style else None
        self.down = nn.Linear(WIDTH, WIDTH) if "projection" in style else None
        #: For the reference: what the skip's and the branch's gradients are multiplied by.
        self.factors = None

    def forward(self, x):
        return STYLES[self.style](self, x, self.join)

    def join(self, skip, branch):
        if self.factors is not None:
            return scaled(skip, self.factors[0]) + scaled(branch, self.factors[1])
        if self.in_place:
            branch += skip
            return branch
        return skip + branch


class Stack(nn.Module):
    """With `tied`, the head is the embedding. With `exits`, each block has a loss of its own."""

    def __init__(self, style, depth=3, tied=False, exits=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(6, WIDTH)
        self.blocks = nn.ModuleList(Block(style) for _ in range(depth))
        self.head = nn.Linear(WIDTH, 6)
        self.exits = range(depth) if exits else [depth - 1]
        if tied:
            self.head.weight = self.embed.weight
        self.double()

    def losses(self):
        ids = torch.tensor([[0, 1, 2, 3], [5, 4, 1, 1]])
        x, found = self.embed(ids), {}
        for number, block in enumerate(self.blocks):
            x = block(x)
            if number in self.exits:
                found[number] = F.cross_entropy(self.head(x).flatten(0, 1), ids.flatten().flip(0))
        return found

    def forward(self):
        return sum(self.losses().values())


def through_depth(model, k, gamma):
    """Each parameter's gradient over the paths that cross at most `k` branches."""
    totals = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    ways = [((1 - gamma, 0), 0), ((gamma, 1), 1)]

    def add(loss, names, fixed, above):
        for path in itertools.product(ways, repeat=len(above)):
            if sum(crossed for _, crossed in path) <= k:
                factors = fixed | {n: way for n, (way, _) in zip(above, path, strict=True)}
                for number, block in enumerate(model.blocks):
                    block.factors = factors.get(number, (0, 0))
                parameters = [model.get_parameter(name) for name in names]
                found = torch.autograd.grad(model.losses()[loss], parameters)
                for name, gradient in zip(names, found, strict=True):
                    totals[name] += gradient

    def of(*prefixes):
        return [name for name in totals if name.startswith(prefixes)]

    for loss in model.exits:
        add(loss, of("head"), {}, [])
        add(loss, ["embed.weight"], {}, range(loss + 1))
        if "head.weight" not in totals:
            # Each path above took the head's part along, where it belongs once.
            paths = sum(sum(path) <= k for path in itertools.product((0, 1), repeat=loss + 1))
            for block in model.blocks:
                block.factors = (0, 0)
            [direct] = torch.autograd.grad(model.losses()[loss], model.embed.weight)
            totals["embed.weight"] -= (paths - 1) * direct
        for number, block in enumerate(model.blocks[: loss + 1]):
            here, above = f"blocks.{number}.", range(number + 1, loss + 1)
            add(loss, of(here + "branch", here + "norm"), {number: (0, 1)}, above)
            if block.down is not None:
                add(loss, of(here + "down"), {}, [number, *above])
    for block in model.blocks:
        block.factors = None
    return totals


def _cell(weights, x, state, gated):
    """One step. `gated` is the hidden state that the gates see."""
    to_x, to_h, x_bias, h_bias = weights
    a, b = (to_x @ x + x_bias).split(len(gated)), (to_h @ gated + h_bias).split(len(gated))
    if len(a) == 3:
        r, z = torch.sigmoid(a[0] + b[0]), torch.sigmoid(a[1] + b[1])
        return z * state + (1 - z) * torch.tanh(a[2] + r * b[2])
    i, f, g, o = (one + other for one, other in zip(a, b, strict=True))
    c = f.sigmoid() * state[len(gated) :] + i.sigmoid() * g.tanh()
    return torch.cat([o.sigmoid() * c.tanh(), c])


def through_time(weights, xs, first, arriving, k, gamma):
    """For one sequence: the gradients of the weights, the inputs and the first state.

    A state is h, or h and c end to end. `arriving` is the loss's own gradient at each later one.
    """
    size = weights[1].shape[1]
    states, skips, costly = [first.detach()], [], []
    for x in xs:
        state = states[-1]
        by_skip, by_gates = torch.autograd.functional.jacobian(
            lambda one, other, x=x: _cell(weights, x, one, other[:size]), (state, state)
        )
        skips.append((1 - gamma) * by_skip)
        costly.append(by_gates + gamma * by_skip)
        states.append(_cell(weights, x, state, state[:size]).detach())

    def at(start):
        total = torch.zeros_like(first)
        for end in range(max(start, 1), len(states)):
            for path in itertools.product((0, 1), repeat=end - start):
                if sum(path) <= k:
                    gradient = arriving[end - 1]
                    for step, crossed in zip(reversed(range(start, end)), path, strict=True):
                        gradient = gradient @ (costly if crossed else skips)[step]
                    total = total + gradient
        return total

    xs = xs.detach().requires_grad_()
    steps = enumerate(zip(xs, states, strict=False))
    total = sum(_cell(weights, x, state, state[:size]) @ at(n + 1) for n, (x, state) in steps)
    return *torch.autograd.grad(total, [*weights, xs]), at(0)


def agreement(truncated, true):
    one, other = (torch.cat([part.flatten() for part in parts]) for parts in (truncated, true))
    cosine = (one @ other / one.norm() / other.norm()).item() if one.any() else 0.0
    return cosine, ((one - other).norm() / other.norm()).item()
