"""A compiled model gets the timings, branches and effects that it has uncompiled."""

import functools
import json
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsift
from gradsift.advisor.analysis.structure import Structure
from tests.command import cli
from tests.compiled import setups
from tests.compiled.setups import Net, profiled, stored, train

BLOCKS = ("blocks.0", "blocks.1")


def uncompiled(way=setups.plain, **options):
    class Nothing(setups.Compiler):
        def __call__(self, what, **_):
            return what

    train(lambda model, optimizer, _: way(model, optimizer, Nothing()), gradsift.profile, **options)
    return stored()


def first_traced(data):
    """Compiled code that is not part of the given model shows only in the first step."""
    return next(step.step for step in data.steps if step.traced)


def assert_alike(data, plain):
    assert (data.model.layers, data.model.branches) == (plain.model.layers, plain.model.branches)
    assert data.graph.effects == pytest.approx(plain.graph.effects, rel=1e-4)
    found, expected = (Structure(one.model, one.graph) for one in (data, plain))
    assert found.objectives() == expected.objectives()
    assert found.output_parameters() == expected.output_parameters()


@pytest.mark.parametrize("way", setups.WAYS)
def test_each_way_of_compiling_before_the_profile(way):
    data = profiled(way, steps=6, before=2)
    assert data.model.compiled == (BLOCKS if "blocks" in way.__name__ else ("",))
    assert [branch.name for branch in data.model.branches] == ["blocks.0.down", "blocks.1.down"]
    assert data.graph.eager and data.series["backward_ms"].measured.any(axis=0).sum() >= 7
    assert all(step.data_ms is not None for step in data.steps[2:])
    assert_alike(data, uncompiled(steps=6, before=2 + first_traced(data)))


@pytest.mark.parametrize("way", [setups.wrapped, setups.blocks_in_place, setups.step_function])
def test_one_backward_node_for_each_graph_compiled_during_the_profile(way):
    data = profiled(way, fused=True)
    assert_alike(data, uncompiled(before=first_traced(data)))
    assert 0 < data.graph.compile_ms < sum(step.wall_ms for step in data.steps)
    assert data.graph.recompilations == 4


def test_times_add_up_to_the_real_steps_and_the_extra_pass_is_overhead(monkeypatch):
    """The clock moves only where this test moves it."""

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, seconds):
            ctx.seconds = seconds
            wait(seconds)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            wait(2 * ctx.seconds)
            return gradient, None

    # An extra pass would put a variable of this test back as it was.
    monkeypatch.setattr(time, "gradsift_test", 0.0, raising=False)
    monkeypatch.setattr(time, "perf_counter", lambda: time.gradsift_test)

    def wait(seconds):
        time.gradsift_test += seconds

    class Layer(nn.Linear):
        def forward(self, x):
            eager = 0 if torch.compiler.is_compiling() else self.out_features
            return Slow.apply(super().forward(x), eager) if eager else super().forward(x)

    def backend(graph, inputs):
        return lambda *args: [Slow.apply(one, 2) for one in graph(*args)]

    torch.compiler.reset()
    model = nn.Sequential(Layer(2, 3), Layer(3, 1))
    fast, optimizer = torch.compile(model, backend=backend), torch.optim.SGD(model.parameters())
    with gradsift.profile(fast, optimizer):
        for _ in range(3):
            for _ in range(2):
                Slow.apply(fast(torch.ones(4, 2)), 0.5).sum().backward()
            optimizer.step()
    data = stored()
    step = data.steps[2]
    assert (step.wall_ms, step.overhead_ms) == (15e3 + 12e3, 12e3)
    assert (step.backward_ms, step.unplaced_ms) == (10e3, 2e3)
    assert data.series["forward_ms"].values.tolist() == [[0, 3e3, 1e3]]
    assert data.series["backward_ms"].values.tolist() == [[0, 6e3, 2e3]]
    assert (data.graph.step_ms, sum(node.ms for node in data.graph.nodes)) == (15e3, 10e3)


class TwoHeads(Net):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(8, 3)

    def forward(self, x, *, scale):
        features = self.features(x)
        return {"other": self.other(features), "main": self.head(features), "features": features}


LOSSES = {
    "one output": (lambda out, y: F.cross_entropy(out["main"], y) + out["main"].mean(), 1),
    "two outputs": (lambda out, y: F.cross_entropy(out["main"], y) + out["other"].mean(), 2),
}


@pytest.mark.parametrize("name", LOSSES)
def test_it_sees_which_outputs_have_a_loss(name):
    loss, objectives = LOSSES[name]

    def way(model, optimizer, compiler):
        return setups.stepping(compiler(model), optimizer, loss)

    data = profiled(way, new=TwoHeads, fused=True)
    assert len(Structure(data.model, data.graph).objectives()) == objectives
    assert not any(parameter.unused for parameter in data.model.parameters)
    plain = uncompiled(way, new=TwoHeads, before=1)
    assert data.graph.effects == pytest.approx(plain.graph.effects, rel=1e-4)


def test_calls_that_the_loop_chains_itself():
    def way(model, optimizer, compiler):
        first, second = map(compiler, model.blocks)

        def forward(x, scale):
            x = second(first(model.stem(x)).relu() * model.norm.weight)
            return model.head(x) + model.head(x * 2)

        return setups.stepping(forward, optimizer)

    data = profiled(way, steps=5)
    assert data.model.compiled == BLOCKS
    assert_alike(data, uncompiled(way, steps=5, before=1))


def test_a_loss_on_a_value_that_the_model_keeps_gets_no_advice():
    class Keeping(Net):
        def forward(self, x, *, scale):
            features = self.features(x)
            self.penalty = features.square().mean()
            return self.head(features)

    def way(model, optimizer, compiler):
        return setups.stepping(compiler(model), optimizer, lambda out, y: out.sum() + model.penalty)

    data = profiled(way, new=Keeping)
    assert data.graph is None
    assert "the loss uses a value that the compiled call does not return" in data.info.notes[0]


def test_a_compiled_loss_alone_needs_no_extra_pass():
    def way(model, optimizer, compiler):
        return setups.stepping(model, optimizer, compiler(lambda out, y: F.cross_entropy(out, y)))

    data = profiled(way)
    assert (data.model.compiled, data.graph.eager, len(data.model.branches)) == ((), False, 2)


@pytest.mark.parametrize("options", [{"probes": False}, {"detail": "light"}])
def test_it_can_be_turned_off(options, monkeypatch):
    monkeypatch.delattr("gradsift.profiler.compiled.extra_pass.ExtraPasses.run")
    train(setups.wrapped, functools.partial(gradsift.profile, **options))
    assert stored().graph is None and "probes=False" in stored().info.notes[0]


def test_few_steps_have_an_extra_pass_and_the_timings_are_labelled(tmp_path):
    train(setups.wrapped, gradsift.profile, steps=60)
    assert [step.step for step in stored().steps if step.traced] == [0, 2, 7, 17, 37]
    assert json.loads(cli("report", "--json"))["time"]["layers_timed_eagerly"]
    printed = " ".join(cli("report").split())
    assert "first (timed eagerly)" in printed and "timed in extra eager passes" in printed
    cli("report", "--html", "report.html")
    assert "module tree, timed eagerly" in (tmp_path / "report.html").read_text()
