"""Taking an unrolled recurrent call as one node changes what a profile costs, and nothing else."""

import contextlib
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gradsift
from gradsift.attach.graph import tracer
from gradsift.store import locate, read_run
from tests.reference import everything


class Recurrent(nn.Module):
    def __init__(self, use, **options):
        super().__init__()
        self.use = use
        self.embed = nn.Embedding(5, 4)
        self.rnn = nn.GRU(4, 2 if options.get("bidirectional") else 4, **options)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.use(self.rnn, self.embed(ids)))


def both_outputs(rnn, x):
    output, last = rnn(x)
    return output * last.mean()


MODELS = {
    "plain": lambda: Recurrent(lambda rnn, x: rnn(x)[0], batch_first=True),
    "both outputs": lambda: Recurrent(both_outputs, num_layers=2, bidirectional=True),
    "residual": lambda: Recurrent(lambda rnn, x: x + rnn(x)[0]),
    "checkpoint": lambda: Recurrent(lambda rnn, x: checkpoint(rnn, x, use_reentrant=False)[0]),
}


def train(name, steps, *, watched=True):
    torch.manual_seed(0)
    model = MODELS[name]()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradsift.profile(model, optimizer, steps=steps) if watched else contextlib.nullcontext():
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randint(5, (14, 14))).square().mean().backward()
            optimizer.step()
    return everything(model, optimizer), watched and read_run(locate(None))


def never_fold(monkeypatch):
    monkeypatch.setattr("gradsift.attach.graph.folds._FEWEST_NODES", 10**9)


@pytest.mark.parametrize("name", MODELS)
def test_structure_memory_and_probe_are_those_of_the_whole_graph(name, monkeypatch):
    sizes, walk = [], tracer.walk

    def counting(*args, **options):
        ops, nodes = walk(*args, **options)
        sizes.append(len(ops))
        return ops, nodes

    monkeypatch.setattr(tracer, "walk", counting)
    state, folded = train(name, 4)
    assert (min(sizes) < 30) == (name != "checkpoint")
    assert state == train(name, 4, watched=False)[0]
    never_fold(monkeypatch)
    _, whole = train(name, 4)
    assert (folded.model, folded.info.notes) == (whole.model, whole.info.notes)
    assert bool(folded.model.joins) == (name == "residual")
    saved = [data.series["saved_bytes"].values for data in (folded, whole)]
    np.testing.assert_array_equal(*saved)
    assert np.nansum(saved[0]) > 0
    assert len(folded.probes) == len(whole.probes) == (name != "checkpoint")
    for ours, theirs in zip(folded.probes, whole.probes, strict=True):
        np.testing.assert_array_equal(ours.cosine, theirs.cosine)


class Ticking(TorchDispatchMode):
    """Its clock goes on by a millisecond with each product or multiplication."""

    now = 0.0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.now += 1e-3 * any(part in function.__name__ for part in ("mm", "mul"))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["plain", "both outputs"])
def test_a_folded_call_has_all_of_its_time_and_its_weights_share(name, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    monkeypatch.setattr("gradsift.profiler.kernels.kernel_step.MOST_NODES", 0)
    monkeypatch.setattr("gradsift.profiler.timing.recurrent_share.in_dispatch_mode", bool)
    with Ticking() as clock:
        train(name, 3)
        never_fold(monkeypatch)
        train(name, 3)
    folded, whole = (gradsift.load(run=run).frame("timings").set_index("layer") for run in (1, 2))
    np.testing.assert_allclose(folded["backward_ms"], whole["backward_ms"], atol=1e-6)
    # Node by node, one multiplication that only the weights need counts as the input's.
    np.testing.assert_allclose(folded["weight_grad_ms"], whole["weight_grad_ms"], rtol=0.07)
    assert 5 < folded["weight_grad_ms"]["rnn"] < 0.4 * folded["backward_ms"]["rnn"]
