"""What a profile leaves out to stay within its time. The clock moves only when a test says so."""

import gc
import time

import pytest
import torch
from torch import nn

import gradsift
from gradsift.attach.graph.garbage import collector_paused
from gradsift.profiler.plan import Depth, Plan, Tracing
from gradsift.profiler.timing.timed_step import TimedStep
from gradsift.records import Step
from gradsift.store import locate, read_run


class Clock:
    now = 0.0

    def slow_down(self, monkeypatch, owner, name, seconds):
        original = getattr(owner, name)

        def slow(*args, **kwargs):
            self.now += seconds
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, slow)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    fake = Clock()
    monkeypatch.setattr(time, "perf_counter", lambda: fake.now)
    monkeypatch.setattr("gradsift.profiler.budget._UNNOTICED_MS", 100.0)
    return fake


class Residual(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(4, 4) for _ in range(8))

    def forward(self, x):
        x = x.requires_grad_()
        for block in self:
            x = x + 0.5 * block(x.sin())
        return x


def train(clock, build, length, step_s, **options):
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with gradsift.profile(model, optimizer, **options):
        for _ in range(length):
            clock.now += step_s
            optimizer.zero_grad()
            output = model(torch.randn(3, 4))
            (output[0] if isinstance(output, tuple) else output).square().mean().backward()
            optimizer.step()
    return read_run(locate(None))


def best_by_k(probe):
    ks = sorted({level.k for level in probe.levels})
    rows = [[n for n, level in enumerate(probe.levels) if level.k == k] for k in ks]
    return [probe.cosine[found, :2].min(axis=1).max() for found in rows]


def test_a_costly_probe_through_depth_ends_at_its_answer_and_is_not_repeated(clock, monkeypatch):
    clock.slow_down(monkeypatch, torch.autograd, "grad", 1.0)
    [probe] = train(clock, Residual, 30, 1.0, steps=30).probes
    *earlier, last = best_by_k(probe)
    assert max(earlier) < 0.99 <= last

    cheap = train(clock, Residual, 30, 100.0, steps=30).probes
    assert [one.step for one in cheap] == [3, 6, 29]
    assert len(best_by_k(cheap[0])) > len(earlier) + 1
    assert len(train(clock, Residual, 30, 1.0, steps=30, detail="full").probes) == 3


def test_a_recurrent_layer_keeps_every_probe_and_is_timed_again_if_that_fits(clock, monkeypatch):
    clock.slow_down(monkeypatch, torch.autograd, "grad", 1.0)
    for step_s, timed in ((1.0, [1, 0, 0]), (100.0, [1, 1, 1])):
        probes = train(clock, lambda: nn.GRU(4, 4), 30, step_s, steps=30).probes
        assert [len(probe.races) for probe in probes] == timed


@pytest.mark.parametrize(("step_s", "timed"), [(1.0, 8), (100.0, 10)])
def test_eight_steps_are_timed_whatever_that_costs(step_s, timed, clock, monkeypatch):
    clock.slow_down(monkeypatch, TimedStep, "on_backward", 5.0)
    data = train(clock, lambda: nn.Linear(4, 4), 48, step_s, steps=48)
    assert len(data.series["backward_ms"].steps) == timed


@pytest.mark.parametrize(
    ("length", "steps", "traced"),
    [(3, 1000, {1}), (5, 5, {1, 4}), (8, 8, {6}), (107, 1000, {1, 6})],
)
def test_kernels_come_from_a_warm_step_where_there_is_one(length, steps, traced, clock):
    data = train(clock, lambda: nn.Linear(4, 4), length, 1.0, steps=steps)
    assert {kernel.step for kernel in data.kernels} == traced


@pytest.mark.parametrize(("steps", "traced"), [(8, set()), (1000, {6})])
def test_a_costly_kernel_trace_needs_a_profile_that_is_long_enough(
    steps, traced, clock, monkeypatch
):
    monkeypatch.setattr("gradsift.profiler.kernels.kernel_step._MS_FOR_A_NODE", 2e3)
    data = train(clock, lambda: nn.Linear(4, 4), 8, 1.0, steps=steps)
    assert {kernel.step for kernel in data.kernels} == traced
    assert ["Profile more steps" in note for note in data.info.notes] == [True] * (not traced)


@pytest.mark.parametrize(
    ("overhead_ms", "may_thin", "readings", "timed"),
    [(1.0, True, [20, 60], 27), (9.0, True, [10, 15], 8), (9.0, False, [20, 60], 27)],
)
def test_a_profile_over_its_budget_reads_less_often_later(overhead_ms, may_thin, readings, timed):
    plan, depths, tracings, activations = Plan("standard", 1000, may_thin=may_thin), [], [], 0
    for step in range(1000):
        depths.append(plan.depth(step))
        tracings.append(plan.tracing(step))
        activations += plan.reads_activations(step)
        assert plan.observe(Step(step, 100 + overhead_ms, overhead_ms, 0.0)) is None
    read = [depth >= Depth.STATISTICS for depth in depths]
    assert [sum(read[200:400]), sum(read[400:])] == readings
    assert all(depths[step - 1] is Depth.KEEP for step in range(20, 1000) if read[step])
    assert tracings[200:].count(Tracing.TIMINGS) == timed
    assert activations >= 11


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(KeyError), collector_paused():
            assert not gc.isenabled()
            raise KeyError
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
