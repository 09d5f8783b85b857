"""What must hold on any accelerator. It runs on the simulated one, and on a real one if present."""

import contextlib
import functools

import pytest
import torch

import gradsift
from gradsift.store import locate, read_run
from tests import zoo
from tests.profiler import test_loops
from tests.reference import Reference, assert_matches, everything, seed_everything


@pytest.fixture(autouse=True)
def short_loops(monkeypatch):
    monkeypatch.setattr(test_loops, "STEPS", 5)


@pytest.mark.parametrize(
    "name", ["resnet", "pre_ln", "clipping", "two_optimizers", "channels_last", "evaluation"]
)
def test_values_are_right_and_the_run_is_unchanged(name, moved):
    case, make_optimizers, loop = test_loops.LOOPS[name]
    case = moved(case)

    def go(attach):
        seed_everything()
        model = case.new()
        optimizers, seen = make_optimizers(model), Reference(model)
        with attach(model, optimizers):
            loop(case, model, optimizers, seen)
        return seen, everything(model, *optimizers)

    reference, state = go(lambda *_: contextlib.nullcontext())
    assert go(functools.partial(gradsift.profile, detail="full"))[1] == state
    assert_matches(gradsift.load(), reference)
    assert gradsift.load().frame("timings")["backward_ms"].sum() > 0


def test_an_update_that_the_scaler_cancels_is_no_step(device, moved):
    case = moved(zoo.ZOO["mlp"])
    model = case.new()
    halves = model[:2], model[2:]
    optimizers = [torch.optim.Adam(half.parameters(), fused=True) for half in halves]
    scaler = torch.amp.GradScaler(device)
    with gradsift.profile(model, optimizers, steps=12) as run:
        for attempt in range(14):
            model.zero_grad()
            overflows = attempt in (5, 9)
            scaler.scale(case.loss(model) * (1e36 if overflows else 1)).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            if not overflows:
                run.log(attempt=torch.full((), attempt, device=device))
    stored = gradsift.load()
    assert stored.frame("gradients")["grad_norm"].lt(100).sum() == 12 * 6
    attempts = [attempt for attempt in range(14) if attempt not in (5, 9)]
    assert stored.frame("metrics")[["step", "value"]].values.tolist() == [
        *map(list, enumerate(attempts))
    ]


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint_reentrant"])
def test_a_checkpoint_is_read_as_on_the_cpu(name, moved):
    def profiled(case):
        model = case.new()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with gradsift.profile(model, optimizer, probes=False):
            zoo.train(case, model, optimizer, 4)
        timed = gradsift.load().frame("timings").groupby("layer")
        weights = timed["weight_grad_ms"].sum().loc[lambda ms: ms > 0]
        return read_run(locate(None)).model, {one for one in weights.index if "conv" in one}

    case = test_loops.LOOPS[name][0]
    (expected, layers), (found, timed) = profiled(case), profiled(moved(case))
    assert (found.branches, found.layers) == (expected.branches, expected.layers)
    assert timed == layers and len(layers) == 4


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("checkpoint", {"kind": "freeze", "layers": ["stem", "blocks.0"]}),
        ("checkpoint_reentrant", {"kind": "freeze", "layers": ["blocks.0"]}),
        ("checkpoint", {"kind": "branch_drop", "rate": 0.5}),
        ("checkpoint_reentrant", {"kind": "branch_drop", "rate": 0.5}),
        ("mlp", {"kind": "fisher", "fraction": 0.5, "update_every": 2, "fill": "stale"}),
    ],
)
def test_a_policy_trains_as_on_the_cpu(name, rule, moved, policy):
    def trained(case):
        model = case.new()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with gradsift.apply(model, optimizer, policy(rule), total_steps=5):
            zoo.train(case, model, optimizer, 5)
        skips = gradsift.load().frame("skips")[["step", "layer"]].values.tolist()
        return skips, [parameter.cpu() for parameter in model.parameters()]

    case = test_loops.LOOPS[name][0]
    (skips, weights), found = trained(case), trained(moved(case))
    assert skips and found[0] == skips
    torch.testing.assert_close(found[1], weights, rtol=1e-3, atol=1e-5)


def test_the_probe_finds_what_it_finds_on_the_cpu(moved):
    def cosines(case):
        model = case.new()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with gradsift.profile(model, optimizer, steps=4):
            zoo.train(case, model, optimizer, 4)
        return gradsift.load().frame("highway").query("scope == 'model'").cosine.tolist()

    expected = cosines(zoo.ZOO["resnet"])
    assert min(expected) < 0.99
    assert cosines(moved(zoo.ZOO["resnet"])) == pytest.approx(expected, abs=1e-4)
