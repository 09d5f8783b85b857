"""The work of an instrumented step is bounded, however many passes and nodes the step has."""

import itertools
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import gradsift
from gradsift.attach.compat import kineto
from gradsift.attach.graph.tracer import GraphTracer
from gradsift.store import locate, read_run
from tests import zoo
from tests.reference import everything


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, counted)
    return calls


def accumulate(micro_batches, steps=4, **options):
    case, model, optimizer = zoo.start("pre_ln")
    with gradsift.profile(model, optimizer, **options):
        for _ in range(steps):
            optimizer.zero_grad()
            for _ in range(micro_batches):
                case.loss(model).backward()
            optimizer.step()
    return read_run(locate(None))


def test_more_micro_batches_mean_no_more_traces_and_no_more_kept_calls(monkeypatch):
    graphs = counting(monkeypatch, GraphTracer, "add_pass")
    starts = counting(monkeypatch, kineto, "start_profiler")

    def work(micro_batches):
        del graphs[:], starts[:]
        data = accumulate(micro_batches)
        kept = [(len(tracer.calls.calls), len(tracer.calls._owners)) for tracer, _ in graphs]
        timelines = [tracer.calls._timeline for tracer, _ in graphs]
        marks = [timeline.length for timeline in timelines if timeline is not None]
        return len(graphs), len(starts), len(data.graph.nodes), kept, marks, data.info.notes

    few = work(5)
    assert work(19) == few
    assert few[:2] == (2 + 2 + 1, 2)


def test_the_kernels_of_repeated_passes_are_counted_as_if_all_were_traced(monkeypatch):
    def counts():
        return {(k.layer, k.kernel): (k.calls, k.flops, k.bytes) for k in accumulate(6, 2).kernels}

    ours = counts()
    monkeypatch.setattr("gradsift.attach.graph.pass_selector._OF_A_KIND", 6)
    assert ours == counts()
    assert ours["head", "aten::mm"][0] == 2 * 6


class Waits(torch.autograd.Function):
    """Moves the test's clock, by so many seconds in each direction."""

    now = 0.0

    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        Waits.now += seconds / 2
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Waits.now += ctx.seconds
        return gradient, None


class Slow(nn.Linear):
    def __init__(self, seconds):
        super().__init__(2, 2)
        self.seconds = seconds

    def forward(self, x):
        return Waits.apply(super().forward(x), self.seconds)


def train_in_turns(monkeypatch, model, losses):
    monkeypatch.setattr(time, "perf_counter", lambda: Waits.now)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with gradsift.profile(model, optimizer):
        for _ in range(3):
            for loss in losses(torch.ones(2)):
                loss.sum().backward()
            optimizer.step()
    return gradsift.load().frame("timings").set_index("layer"), read_run(locate(None))


def test_each_kind_of_pass_is_timed_in_full(monkeypatch):
    model = nn.ModuleDict({"a": Slow(1), "b": Slow(2), "c": Slow(5)})

    def losses(x):
        for _ in range(7):
            made = model["c"](x)
            yield model["b"](model["a"](made.detach()))
        yield made  # As a GAN's generator does, it uses a forward pass from before the last.

    timings, data = train_in_turns(monkeypatch, model, losses)
    assert timings["backward_ms"].to_dict() == pytest.approx({"a": 7e3, "b": 14e3, "c": 5e3})
    assert timings["forward_ms"].to_dict() == pytest.approx({"a": 3.5e3, "b": 7e3, "c": 17.5e3})
    assert sum(node.ms for node in data.graph.nodes) == pytest.approx(26e3)
    assert data.info.notes == ()


def test_passes_of_too_many_kinds_are_unplaced_and_noted(monkeypatch):
    model = nn.ModuleList(Slow(1) for _ in range(11))
    timings, data = train_in_turns(monkeypatch, model, lambda x: (one(x) for one in model))
    assert timings["backward_ms"].tolist() == pytest.approx([1e3] * 8 + [0] * 3)
    assert (data.steps[2].backward_ms, data.steps[2].unplaced_ms) == pytest.approx((11e3, 3e3))
    assert [note.split(" leave out")[0] for note in data.info.notes] == [
        "Kernel timings",
        "Layer timings",
    ]
    assert not any(parameter.unused for parameter in data.model.parameters)


@pytest.mark.parametrize(
    ("limit", "said", "timed"),
    [
        ("profiler.kernels.kernel_step.MOST_NODES", "Kernel timings leave out", True),
        ("attach.graph.structure_step.MOST_NODES", "has over 15 operations", False),
        ("attach.graph.calls.MOST_CALLS", "module calls", False),
    ],
)
def test_a_step_that_is_too_large_is_not_traced(limit, said, timed, monkeypatch):
    monkeypatch.setattr(f"gradsift.{limit}", 15)
    data = accumulate(2)
    [note] = data.info.notes
    assert said in note
    assert (bool(data.kernels), data.graph is not None) == (False, timed)
    assert data.series["grad_norm"].measured.all()


class Tower(nn.Module):
    """Its branches are strong, so that no small k comes close to the true gradient."""

    def __init__(self, width=8):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(14))

    def forward(self, x):
        x = x.requires_grad_()
        for block in self.blocks:
            x = x + 3 * block(x.sin())
        return x


def probed(build, shape, *, watched=True, steps=4, **options):
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    run = gradsift.profile(model, optimizer, steps=steps, **options) if watched else None
    for _ in range(steps):
        optimizer.zero_grad()
        output = model(torch.randn(shape))
        (output[0] if isinstance(output, tuple) else output).square().mean().backward()
        optimizer.step()
    return everything(model, optimizer), run and read_run(locate(None))


@pytest.mark.parametrize("limit", ["_MOST_SECONDS", "_MOST_BYTES"])
def test_a_probe_at_its_limit_makes_few_passes_and_says_so(limit, monkeypatch):
    passes = counting(monkeypatch, torch.autograd, "grad")
    [whole] = probed(Tower, (3, 8))[1].probes
    assert len(passes) > 12
    passes.clear()
    monkeypatch.setattr(f"gradsift.profiler.probes.sweeps.{limit}", 0)
    data = probed(Tower, (3, 8))[1]
    [cut] = data.probes
    assert len(passes) == 8  # It would be one more with a tied weight.
    rows = [whole.levels.index(level) for level in cut.levels]
    np.testing.assert_array_equal(cut.cosine, whole.cosine[rows])
    assert any("stopped at k = 3" in note for note in data.info.notes)
    [full] = probed(Tower, (3, 8), detail="full")[1].probes
    assert max(level.k for level in full.levels) > 8


def test_a_probe_through_time_has_the_same_limit(monkeypatch):
    monkeypatch.setattr("gradsift.profiler.probes.sweeps._MOST_SECONDS", 0)
    [probe] = probed(lambda: nn.GRU(4, 4), (6, 2, 4))[1].probes
    assert max(level.k for level in probe.levels) == 3


def test_every_probe_of_a_profile_has_the_first_ones_limit(monkeypatch):
    monkeypatch.setattr("gradsift.profiler.probes.sweeps.time", clock := type("Clock", (), {}))
    clock.perf_counter = itertools.count(step=2).__next__  # Four levels in 2 s, so six in 3 s.
    probes = probed(Tower, (3, 8), steps=30)[1].probes
    assert [max(level.k for level in probe.levels) for probe in probes] == [5, 5, 5]


def test_a_probe_holds_one_whole_gradient_at_a_time_and_measures_the_same(monkeypatch):
    monkeypatch.setattr("gradsift.highway.agreement.COMPARED", 1)
    select, whole, most = gradsift.attach.device.tensors.Sampler.select, [], [0]

    def watching(sampler, tensor):
        if tensor.shape == (80, 80) and torch._C._current_graph_task_id() != -1:
            whole.append(weakref.ref(tensor))
            most[0] = max(most[0], sum(one() is not None for one in whole))
        return select(sampler, tensor)

    monkeypatch.setattr("gradsift.attach.device.tensors.Sampler.select", watching)
    state, data = probed(lambda: Tower(80), (3, 80))
    assert most == [1]
    assert state == probed(lambda: Tower(80), (3, 80), watched=False)[0]
    monkeypatch.setattr("gradsift.profiler.probes.sweeps.SampledPasses", lambda passes, _: passes)
    [kept_whole] = probed(lambda: Tower(80), (3, 80))[1].probes
    np.testing.assert_array_equal(data.probes[0].relative_error, kept_whole.relative_error)
