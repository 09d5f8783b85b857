"""A small model, and the ways in which people compile one."""

import contextlib
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

import gradsift
from gradsift.store import locate, read_run
from tests.reference import everything, seed_everything


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(F.dropout(self.up(x).tanh(), 0.2, self.training))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Linear(6, 8), nn.BatchNorm1d(8)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, 3)

    def features(self, x):
        x = self.norm(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x, *, scale=1.0):
        return self.head(self.features(x)) * scale


class Compiler:
    """`torch.compile`, with a back end that counts its graphs.

    With `fused`, each graph has one backward node, as under Inductor. Without, it is much quicker.
    """

    def __init__(self, *, fused=False):
        torch.compiler.reset()
        #: For each graph, how many of its parameters require a gradient.
        self.graphs = []
        self._fused = fused

    def backend(self, graph, inputs):
        self.graphs.append(sum(isinstance(x, nn.Parameter) and x.requires_grad for x in inputs))
        return aot_eager(graph, inputs) if self._fused else graph.forward

    def __call__(self, what, fullgraph=True, **options):
        return torch.compile(what, backend=self.backend, fullgraph=fullgraph, **options)


def stepping(forward, optimizer, loss_of=F.cross_entropy):
    def step(x, y):
        optimizer.zero_grad()
        loss_of(forward(x, scale=2.0), y).backward()
        optimizer.step()

    return step


def plain(model, optimizer, compiler):
    return stepping(model, optimizer)


def wrapped(model, optimizer, compiler):
    """The only way in which the run is given the compiled model, and not the plain one."""
    step = stepping(fast := compiler(model), optimizer)
    step.model = fast
    return step


def in_place(model, optimizer, compiler):
    model.compile(backend=compiler.backend, fullgraph=True)
    return stepping(model, optimizer)


def forward_replaced(model, optimizer, compiler):
    model.forward = compiler(model.forward)
    return stepping(model, optimizer)


def blocks_in_place(model, optimizer, compiler):
    for block in model.blocks:
        block.compile(backend=compiler.backend, fullgraph=True)
    return stepping(model, optimizer)


def blocks_wrapped(model, optimizer, compiler):
    for number, block in enumerate(model.blocks):
        model.blocks[number] = compiler(block)
    return stepping(model, optimizer)


def with_compiled_loss(model, optimizer, compiler):
    return stepping(compiler(model), optimizer, compiler(lambda out, y: F.cross_entropy(out, y)))


def loss_function(model, optimizer, compiler):
    loss = compiler(lambda x, y: F.cross_entropy(model(x, scale=2.0), y))

    def step(x, y):
        optimizer.zero_grad()
        loss(x, y).backward()
        optimizer.step()

    return step


def step_function(model, optimizer, compiler):
    update = torch.compiler.disable(optimizer.step)  # Compiling it would take seconds.

    def step(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x, scale=2.0), y).backward()
        nn.utils.clip_grad_norm_(model.head.bias, 1e6)
        update()

    return compiler(step, fullgraph=False)


WAYS = [
    *(wrapped, in_place, forward_replaced, blocks_in_place, blocks_wrapped),
    *(with_compiled_loss, loss_function, step_function),
]


def batch():
    return torch.randn(16, 6), torch.randint(3, (16,))


def start(new=Net):
    seed_everything()
    model = new()
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def state_of(model, optimizer):
    gradients = [None if p.grad is None else p.grad.tolist() for p in model.parameters()]
    named = everything(model, optimizer).items()
    return {str(name).replace("_orig_mod.", ""): value for name, value in named}, gradients


def train(way, attach=None, *, new=Net, steps=4, before=0, fused=False):
    """Returns the final state and the graphs. `before` steps are taken before attaching."""
    compiler, (model, optimizer) = Compiler(fused=fused), start(new)
    step = way(model, optimizer, compiler)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", ".*hooks")
        for number in range(steps):
            if attach is not None and number == before:
                stack.enter_context(attach(getattr(step, "model", model), optimizer))
            step(*batch())
    return state_of(model, optimizer), compiler.graphs


def profiled(way, **options):
    """The stored profile, of a run that must have been as it is without one."""
    expected = train(way, **options)
    assert train(way, gradsift.profile, **options) == expected
    return stored()


def stored():
    return read_run(locate(None))
