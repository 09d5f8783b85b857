"""An extra pass leaves no trace, or is left out with a note."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradsift
from gradsift.attach.compat.compiled.isolation import in_extra_pass
from tests.compiled import setups
from tests.compiled.setups import Net, profiled, stored

CALLS = 0
SEEN = []


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0


class Stateful(Net):
    """Its blocks are compiled, so this forward pass can do what it likes."""

    instances_calls = 0

    def __init__(self):
        super().__init__()
        self.calls, self.cache, self.tally = 0, {}, Tally()
        self.recent, self.counts = collections.deque(maxlen=3), np.zeros(2)
        self.generators = torch.Generator(), np.random.default_rng(0), random.Random(0)
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("grown", torch.zeros(1))
        self.table = nn.Embedding(3, 6, max_norm=0.5)
        self.observer = torch.ao.quantization.PerChannelMinMaxObserver()
        self.spectral = nn.utils.spectral_norm(nn.Linear(6, 6))
        self.loader = itertools.count()  # The forward pass does not use it.

    def forward(self, x, *, scale):
        global CALLS
        CALLS += 1
        SEEN.append(self.calls)
        Stateful.instances_calls += 1
        self.calls += 1
        self.tally.count += 1
        self.counts[0] += 1
        self.cache.setdefault("sums", []).append(x.sum().item())
        self.cache[self.calls] = None
        self.recent.append(self.calls)
        x.mul_(0.5)
        self.mean.lerp_(x.mean(0), 0.1)
        self.grown = torch.cat([self.grown, x[0, :1]])
        self.stem.bias.data = self.stem.bias.data * 0.99
        first, second, third = self.generators
        noise = torch.rand((), generator=first) + second.random() + third.random()
        noise = noise + random.random() + np.random.rand()
        x = self.spectral(self.observer(x)) + self.table(torch.tensor(1)) + noise + self.mean
        return super().forward(x, scale=scale)

    def get_extra_state(self):
        mine = self.calls, self.cache, self.tally, self.recent, self.counts, self.mean._version
        return torch.tensor([*repr((mine, CALLS, SEEN, self.instances_calls)).encode()])


def test_python_state_buffers_inputs_and_random_states():
    def new():
        global CALLS
        CALLS = Stateful.instances_calls = 0
        SEEN.clear()
        return Stateful()

    data = profiled(setups.blocks_in_place, new=new)
    assert data.graph.eager and SEEN == [0, 1, 2, 3]


def test_the_users_hooks_and_records(caplog):
    heard, count = [], 0

    def hook(*_):
        nonlocal count
        count += 1

    def on_output(module, args, output):
        output.register_hook(lambda gradient: heard.append("activation"))
        logging.getLogger("theirs").warning("logged")
        warnings.warn("warned", stacklevel=1)
        run.log(extra=in_extra_pass())

    model, optimizer = setups.start()
    step = setups.blocks_in_place(model, optimizer, setups.Compiler())
    model.stem.register_forward_pre_hook(hook)
    model.stem.register_forward_hook(on_output)
    model.head.register_full_backward_hook(lambda *_: heard.append("module"))
    model.head.weight.register_hook(lambda _: heard.append("weight"))
    model.head.bias.register_post_accumulate_grad_hook(lambda _: heard.append("accumulated"))
    with gradsift.profile(model, optimizer) as run, pytest.warns(UserWarning) as warned:
        for _ in range(4):
            step(*setups.batch())
    kinds = ["module", "weight", "accumulated", "activation"]
    assert (count, collections.Counter(heard)) == (4, dict.fromkeys(kinds, 4))
    assert (
        caplog.messages.count("logged") == sum(str(one.message) == "warned" for one in warned) == 4
    )
    data = stored()
    assert data.graph.eager and data.model.other_derivatives is False
    assert ({metric.value for metric in data.metrics}, data.info.steps) == ({0}, 4)


def test_one_autocast_region_around_micro_batches_and_a_checkpoint():
    class Checkpointed(Net):
        def forward(self, x, *, scale):
            return self.head(checkpoint(self.features, x, use_reentrant=False))

    def way(model, optimizer, compiler):
        setups.blocks_in_place(model, optimizer, compiler)
        region = torch.autocast("cpu", torch.bfloat16)

        def step(x, y):
            optimizer.zero_grad(set_to_none=False)
            with region:
                for part in (slice(8), slice(8, 16)):
                    F.cross_entropy(model(x[part], scale=1), y[part]).backward()
                optimizer.step()
                model.mean = model(x, scale=1).mean().item()  # With the casts that are cached.
            model.head.bias.data += model.mean

        return step

    assert profiled(way, new=Checkpointed).graph.eager


def printing(model, x):
    print("once a step")
    return x


def writing(model, x):
    with Path("log.txt").open("a") as file:
        file.write("once a step\n")
    return x


def saving(model, x):
    torch.save(x, "x.pt")
    return x


def iterating(model, x):
    return x + next(model.numbers)


def keeping_a_graph(model, x):
    return x + model.shared


def reentrant(model, x):
    return checkpoint(torch.sin, x.requires_grad_(), use_reentrant=True)


def failing(model, x):
    model.left -= 1
    assert model.left % 2, "called twice"
    return x


def changing_shape(model, x):
    model.left -= 1
    return x if model.left % 2 else x[:8]


REFUSED = {
    printing: "calls builtins.print",
    writing: "writing calls io.",
    saving: "calls torch.serialization.save",
    iterating: "an iterator or a lock (count)",
    keeping_a_graph: "a part of an earlier graph",
    reentrant: "a reentrant checkpoint",
    failing: "it failed (AssertionError: called twice",
    changing_shape: "other outputs",
}


@pytest.mark.parametrize("first", REFUSED)
def test_what_cannot_be_undone_ends_the_pass_before_it_happens(first, capsys):
    class Odd(Net):
        def forward(self, x, *, scale):
            return super().forward(first(self, x), scale=scale)

    def way(model, optimizer, compiler):
        step, model.numbers = setups.blocks_in_place(model, optimizer, compiler), itertools.count()

        def prepared(x, y):
            model.left, model.shared = 2, model.stem.weight.sum()
            step(x, y)

        return prepared

    data = profiled(way, new=Odd, steps=2)
    assert data.graph is None and REFUSED[first] in data.info.notes[0]
    assert capsys.readouterr().out.count("once a step") == (4 if first is printing else 0)


def test_it_stops_when_memory_runs_short(monkeypatch):
    class Wide(Net):
        def forward(self, x, *, scale):
            wide = x[:, :1, None] * torch.ones(2**19)  # 32 MiB, which a compiler would fuse away.
            return super().forward(x + wide.mean(-1), scale=scale)

    free = itertools.chain([2**27], itertools.repeat(2**25))
    monkeypatch.setattr("gradsift.profiler.probes.safety._free_bytes", lambda _: next(free))
    assert "memory is short" in profiled(setups.wrapped, new=Wide, steps=1).info.notes[0]


def test_a_later_refusal_keeps_the_earlier_timings():
    class Late(Net):
        calls = 0

        def forward(self, x, *, scale):
            self.calls += 1
            if self.calls > 5:
                print("late")
            return super().forward(x, scale=scale)

    data = profiled(setups.blocks_in_place, new=Late, steps=9)
    assert data.graph.timed_steps == 1 and data.info.notes[-1].startswith("From step 7 on")


@contextlib.contextmanager
def python_profiler():
    sys.setprofile(function := lambda *_: None)
    try:
        yield
        assert sys.getprofile() is function
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    ("watcher", "note"),
    [
        (python_profiler, "Python profiler"),
        (functools.partial(FlopCounterMode, display=False), "FlopCounterMode"),
    ],
)
def test_it_stands_aside_for_other_watchers(watcher, note):
    model, optimizer = setups.start()
    fast = setups.Compiler()(model)
    fast(torch.ones(4, 6))
    with gradsift.profile(fast, optimizer):
        with watcher() if watcher is python_profiler else contextlib.nullcontext():
            loss = fast(torch.ones(4, 6)).sum()
        with watcher():
            loss.backward()
        optimizer.step()
    assert note in stored().info.notes[0]


def test_micro_batches_and_compiled_losses_leave_one_copy_of_the_inputs():
    model, optimizer = setups.start()
    fast, loss = map(setups.Compiler(), (model, lambda out: out.square().mean()))
    with gradsift.profile(fast, optimizer) as run:
        for _ in range(5):
            loss(fast(torch.randn(4, 6))).backward()
        assert len(run._tracer._compiled._structure._real.calls) == 1
        optimizer.step()
    assert len(stored().model.branches) == 2
