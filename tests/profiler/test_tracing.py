import dataclasses
import gc
import time
import weakref

import pytest
import torch
from torch import nn
from torch.profiler import profile, schedule
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gradsift
from gradsift.advisor.analysis.kernels import summarize_kernels
from gradsift.attach.compat import node_names
from gradsift.profiler.timing import products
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
    loss = Slow(clock, 0, 2, inner=nn.Identity())
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        for _ in range(4):
            clock.now += 0.007
            with torch.no_grad():  # Evaluation, which is not training time.
                model(torch.ones(4))
                clock.now += 0.5
                model(torch.ones(4))
            for _ in range(2):
                loss(model(torch.ones(4))).sum().backward()
                clock.now += 0.003  # After the first micro-batch, this is a wait for the second.
            optimizer.step()
    stored = gradsift.load()
    times = stored.frame("timings").set_index("layer")[["forward_ms", "backward_ms"]].round(6)
    assert times.loc[["0", "1", "1.inner"]].values.tolist() == [[2, 40], [6, 80], [10, 120]]
    assert times.sum().tolist() == [18, 240]
    steps = stored.frame("steps").round(6)
    assert steps.loc[1:, ["wall_ms", "data_ms", "eval_ms"]].values.tolist() == [[275, 10, 518]] * 3
    assert steps.loc[2, ["backward_ms", "unplaced_ms"]].tolist() == [244, 4]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_booked_to_the_modules_that_run_again(clock, reentrant):
    model = nn.Sequential(Slow(clock, 1, 20), Slow(clock, 3, 40))
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        for _ in range(3):
            x = torch.ones(4, requires_grad=True)
            checkpoint(model, x, use_reentrant=reentrant).sum().backward()
            optimizer.step()
    stored = gradsift.load()
    times = stored.frame("timings").set_index("layer")[["forward_ms", "backward_ms"]].round(6)
    assert times.loc[["0", "1"]].values.tolist() == [[1, 21], [3, 43]]
    assert stored.frame("steps")["eval_ms"].isna().all()


def test_a_frozen_backbone_under_no_grad_is_training_time(clock):
    model = {"backbone": Slow(clock, 30, 0).requires_grad_(False), "head": Slow(clock, 1, 2)}
    optimizer = torch.optim.SGD(model["head"].parameters())
    with gradsift.profile(model, optimizer):
        for _ in range(2):
            with torch.no_grad():
                features = model["backbone"](torch.ones(4))
            model["head"](features).sum().backward()
            optimizer.step()
    assert gradsift.load().frame("steps").loc[1, ["wall_ms", "data_ms"]].tolist() == pytest.approx(
        [33, 0]
    )


def test_backward_and_optimizer_time_are_divided():
    case, model, optimizer = zoo.start("pre_ln")
    model.blocks[0].mlp.up.requires_grad_(False)
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 3)
    stored = gradsift.load()
    times = stored.frame("timings").set_index("layer")
    parts = times["input_grad_ms"] + times["weight_grad_ms"]
    assert parts.tolist() == pytest.approx(times["backward_ms"].tolist())
    has = times[["input_grad_ms", "weight_grad_ms", "optimizer_ms"]] > 1e-9
    assert has.loc["tokens"].tolist() == [False, True, True]
    assert has.loc["blocks.0.mlp.up"].tolist() == [True, False, False]
    assert has.loc["blocks.0.attn"].tolist() == [True, False, False]
    assert has.loc["blocks.0.mlp.down"].all()
    assert times["optimizer_ms"].sum() == pytest.approx(stored.frame("steps")["optimizer_ms"][2])


@pytest.mark.parametrize("probes", [False, True])
def test_only_a_probe_times_a_convolutions_two_gradients_apart(probes, monkeypatch):
    real, timed = products.time_convolution, []

    def spy(*arguments):
        timed.append([read() for read in real(*arguments)])
        return (lambda: 3.0, lambda: 1.0) if timed[-1] else ()

    monkeypatch.setattr(products, "time_convolution", spy)
    case, model, optimizer = zoo.start("resnet")
    with gradsift.profile(model, optimizer, probes=probes):
        zoo.train(case, model, optimizer, 3)
    shares = {node.shares[:2] for node in read_run(locate(None)).graph.nodes}
    assert ((0.75, 0.25) in shares, (0.5, 0.5) in shares) == (probes, not probes)
    # Four kinds of convolution need both gradients; the stem's input needs none.
    assert sum(len(pair) == 2 and min(pair) > 0 for pair in timed) == 4 * probes


@pytest.mark.parametrize(
    ("product", "batch"),
    [(torch.mm, ()), (torch.bmm, (2,)), (torch.addmm, ()), (torch.baddbmm, (2,))],
)
def test_products_compute_their_gradients_in_the_order_that_we_assume(product, batch):
    sizes = [(3, 7), (3, 5), (5, 7)][product in (torch.mm, torch.bmm) :]
    arguments = [torch.ones(*batch, *size, requires_grad=True) for size in sizes]
    result = product(*arguments)
    with profile(record_shapes=True) as traced:
        result.sum().backward()
    shapes = [e.input_shapes for e in traced.events() if e.name in ("aten::mm", "aten::bmm")]
    made = [(left[-2], right[-1]) for left, right in shapes]
    assert made == [sizes[slot] for slot in node_names.PRODUCT_SLOTS[result.grad_fn.name()]]


@pytest.mark.parametrize("name", ["mlp", "resnet", "pre_ln"])
def test_flops_equal_torchs_own_count(name):
    case, model, optimizer = zoo.start(name)
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 2)
    loss = case.loss(model)
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    theirs = {
        str(op).replace(".", "::"): n for op, n in counter.get_flop_counts()["Global"].items()
    }
    ours = gradsift.load().frame("kernels").groupby("kernel")["flops"].sum()
    assert "aten::mm" in theirs
    assert ours[list(theirs)].to_dict() == theirs


def test_a_layer_reads_as_bound_by_compute_or_by_bandwidth():
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        for _ in range(2):
            model(torch.ones(512, 256)).square().sum().backward()
            optimizer.step()
    data = read_run(locate(None))
    [product] = [k for k in data.kernels if (k.layer, k.kernel) == ("2", "aten::mm")]
    assert product.bytes == 2 * 4 * (2 * 512 * 256 + 256 * 256)
    even = [k._replace(total_ms=1.0) for k in data.kernels if k.flops and k.kernel != "aten::sum"]
    found = summarize_kernels(dataclasses.replace(data, kernels=even))
    assert {k.layer: k.bound for k in found if k.layer in ("1", "2")} == {
        "1": "bandwidth",
        "2": "compute",
    }


def test_the_seed_which_bears_the_start_of_the_trace_is_no_kernel():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        for _ in range(2):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
    names = {kernel.kernel for kernel in read_run(locate(None)).kernels}
    assert {"aten::expand", "aten::mm"} <= names
    assert not names & {"aten::ones_like", "aten::empty_like"}


@pytest.mark.parametrize("name", zoo.ZOO)
def test_layers_have_timings_and_kernels(name):
    case, model, optimizer = zoo.start(name)
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 5)
    stored = gradsift.load()
    kinds = (nn.Linear, nn.Conv2d, nn.RNNBase)
    # MultiheadAttention uses its out_proj without calling it.
    costly = {n for n, m in model.named_modules() if isinstance(m, kinds) and "out_proj" not in n}
    timings, kernels = stored.frame("timings"), stored.frame("kernels")
    assert costly <= set(timings.query("forward_ms > 0 and backward_ms > 0")["layer"])
    assert costly <= set(kernels[kernels["kernel"].str.contains("mm|convolution|rnn")]["layer"])


def test_kernel_calls_equal_those_that_torch_reports():
    case, model, optimizer = zoo.start("pre_ln")
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 5)
    optimizer.zero_grad()
    loss = case.loss(model)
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
    case, model, optimizer = zoo.start("mlp")
    theirs = profile(schedule=schedule(wait=wait, warmup=2, active=2, repeat=1))
    run = None if theirs_first else gradsift.profile(model, optimizer)
    with theirs, run or gradsift.profile(model, optimizer):
        for _ in range(11):
            zoo.train(case, model, optimizer, 1)
            theirs.step()
    assert _products(theirs) == 2 * 5
    assert "another torch.profiler" in read_run(locate(None)).info.notes[0]


def test_a_profiler_that_the_user_has_prepared_by_hand_is_left_whole():
    case, model, optimizer = zoo.start("mlp")
    theirs = profile()
    with theirs:  # Used once, it no longer shows in torch's step tracker.
        pass
    with gradsift.profile(model, optimizer):
        theirs.prepare_trace()
        zoo.train(case, model, optimizer, 3)
        theirs.start_trace()
        zoo.train(case, model, optimizer, 1)
        theirs.stop_trace()
    assert _products(theirs) == 5
    assert gradsift.load().frame("kernels").empty


def test_a_profiler_of_the_users_around_any_one_step_is_left_whole():
    case, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer):
        for _ in range(7):
            with torch.autograd.profiler.profile() as theirs:
                zoo.train(case, model, optimizer, 1)
            assert _products(theirs) == 5


@pytest.mark.filterwarnings("error:Using `torch.compile")
def test_a_compiled_teacher_beside_the_model_is_compiled_once():
    torch.compiler.reset()
    graphs = []
    case, model, optimizer = zoo.start("mlp")
    teacher = torch.compile(
        zoo.PostNorm().eval(),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    with gradsift.profile(model, optimizer, steps=12):
        for _ in range(14):
            with torch.no_grad():
                teacher(zoo.tokens()[0])
            zoo.train(case, model, optimizer, 1)
    assert len(graphs) == 1
    assert len(gradsift.load().frame("timings"))


def test_a_scripted_model_gets_statistics_and_a_note():
    case, model, optimizer = zoo.start("mlp")
    scripted = torch.jit.script(model)
    with gradsift.profile(scripted, optimizer):
        zoo.train(case, scripted, optimizer, 5)
    data = read_run(locate(None))
    assert data.series["grad_norm"].measured.sum() == 5 * 6
    assert "scripted" in data.info.notes[0]


def test_tracing_keeps_no_graph_alive():
    class Marker:
        pass

    case, model, optimizer = zoo.start("resnet")
    with gradsift.profile(model, optimizer):
        for step in range(8):
            loss, marker = case.loss(model), Marker()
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
