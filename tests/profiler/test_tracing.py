import gc
import time
import weakref

import pytest
import torch
from torch import nn
from torch.profiler import profile, schedule

import gradsift
from gradsift.store import locate, read_run
from tests import zoo


class Clock:
    """Time that passes only when a test says so."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    fake = Clock()
    monkeypatch.setattr(time, "perf_counter", fake)
    return fake


class Slow(nn.Module):
    def __init__(self, clock, forward_ms, backward_ms, inner=None):
        super().__init__()
        self.inner = inner or nn.Linear(4, 4)

        class Wait(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                clock.now += forward_ms / 1e3
                ctx.save_for_backward(x)
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                (_,) = ctx.saved_tensors
                clock.now += backward_ms / 1e3
                return gradient

        self.wait = Wait.apply

    def forward(self, x):
        return self.wait(self.inner(x))


def test_each_module_is_booked_its_own_time(clock):
    model = nn.Sequential(Slow(clock, 1, 20), Slow(clock, 3, 40, inner=Slow(clock, 5, 60)))
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        for _ in range(3):
            clock.now += 0.007
            for _ in range(2):
                model(torch.ones(4)).sum().backward()
            optimizer.step()
    stored = gradsift.load()
    times = stored.frame("timings").set_index("layer")[["forward_ms", "backward_ms"]].round(6)
    assert times.loc[["0", "1", "1.inner"]].values.tolist() == [[2, 40], [6, 80], [10, 120]]
    assert times.sum().tolist() == [18, 240]
    step = stored.frame("steps").iloc[2]
    assert (step["wall_ms"], step["data_ms"]) == pytest.approx((265, 7))


@pytest.mark.parametrize("name", zoo.ZOO)
def test_layers_have_timings_and_kernels(name):
    animal, model, optimizer = zoo.start(name)
    with gradsift.profile(model, optimizer):
        zoo.train(animal, model, optimizer, 5)
    stored = gradsift.load()
    kinds = (nn.Linear, nn.Conv2d, nn.RNNBase)
    # MultiheadAttention uses its out_proj without calling it.
    costly = {n for n, m in model.named_modules() if isinstance(m, kinds) and "out_proj" not in n}
    timings, kernels = stored.frame("timings"), stored.frame("kernels")
    assert costly <= set(timings.query("forward_ms > 0 and backward_ms > 0")["layer"])
    assert costly <= set(kernels[kernels["kernel"].str.contains("mm|convolution|rnn")]["layer"])


def test_kernel_calls_equal_those_that_torch_reports():
    animal, model, optimizer = zoo.start("pre_ln")
    with gradsift.profile(model, optimizer):
        zoo.train(animal, model, optimizer, 5)
    optimizer.zero_grad()
    loss = animal.loss(model)
    with profile() as theirs:
        loss.backward()
    expected = {event.key: event.count for event in theirs.key_averages()}
    ours = gradsift.load().frame("kernels").groupby("kernel")["calls"].sum()
    for kernel in ("aten::mm", "aten::gelu_backward", "aten::native_layer_norm_backward"):
        assert ours[kernel] == expected[kernel]


def _products(profiler):
    return sum(event.count for event in profiler.key_averages() if event.key == "aten::mm")


@pytest.mark.parametrize("wait", range(7))
@pytest.mark.parametrize("theirs_first", [True, False])
def test_a_scheduled_profiler_of_the_users_is_left_whole(wait, theirs_first):
    animal, model, optimizer = zoo.start("mlp")
    theirs = profile(schedule=schedule(wait=wait, warmup=2, active=2, repeat=1))
    run = None if theirs_first else gradsift.profile(model, optimizer)
    with theirs, run or gradsift.profile(model, optimizer):
        for _ in range(11):
            zoo.train(animal, model, optimizer, 1)
            theirs.step()
    assert _products(theirs) == 2 * 5
    assert "another torch.profiler" in read_run(locate(None)).info.notes[0]


def test_a_profiler_of_the_users_around_any_one_step_is_left_whole():
    animal, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer):
        for _ in range(7):
            with torch.autograd.profiler.profile() as theirs:
                zoo.train(animal, model, optimizer, 1)
            assert _products(theirs) == 5


@pytest.mark.parametrize("given", ["wrapper", "original", "function"])
def test_a_compiled_model_gets_statistics_and_a_note(given):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    animal, model, optimizer = zoo.start("mlp")
    source = (lambda x: model(x)) if given == "function" else model
    compiled = torch.compile(source, backend=backend, fullgraph=True)
    with gradsift.profile(compiled if given == "wrapper" else model, optimizer):
        for _ in range(8):
            compiled(animal.batch()[0]).sum().backward()
            optimizer.step()
    data = read_run(locate(None))
    assert data.series["grad_norm"].measured.all()
    assert (data.info.steps, data.model.parameters[0].name) == (8, "0.weight")
    assert "no layer timings" in data.info.notes[0]
    # A compiled function cannot be seen coming, so the first step's hooks may cost one more graph.
    assert len(graphs) <= (2 if given == "function" else 1)


def test_a_scripted_model_gets_statistics_and_a_note():
    animal, model, optimizer = zoo.start("mlp")
    scripted = torch.jit.script(model)
    with gradsift.profile(scripted, optimizer):
        zoo.train(animal, scripted, optimizer, 5)
    data = read_run(locate(None))
    assert data.series["grad_norm"].measured.sum() == 5 * 6
    assert "scripted" in data.info.notes[0]


def test_tracing_keeps_no_graph_alive():
    class Marker:
        pass

    animal, model, optimizer = zoo.start("resnet")
    with gradsift.profile(model, optimizer):
        for step in range(8):
            loss, marker = animal.loss(model), Marker()
            loss.grad_fn.metadata["marker"] = marker
            alive = weakref.ref(marker)
            loss.backward()
            del loss, marker
            gc.collect()
            assert alive() is None, step
            optimizer.step()


@pytest.mark.parametrize("gain", [0.1, 2.0])
def test_a_branchs_effect_is_its_share_of_the_gradient(gain):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.branch = nn.Linear(4, 4), nn.Linear(4, 4)
            self.branch.weight.data = gain * torch.eye(4)

        def forward(self, x):
            x = self.stem(x)
            return x + self.branch(x)

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with gradsift.profile(model, optimizer):
        for _ in range(3):
            model(torch.randn(2, 4)).square().sum().backward()
            optimizer.step()
    assert read_run(locate(None)).graph.effects == {"branch": pytest.approx(gain / (1 + gain))}
