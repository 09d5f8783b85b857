"""How often a run waits for the simulated device, and copies from it."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import gradsift
from gradsift.attach.device import copies
from gradsift.demo.gpt import GPT
from gradsift.policy.guards import READ_EVERY
from gradsift.store import locate, read_run
from tests import zoo
from tests.devices import simulated
from tests.reference import Reference, by_step_and_parameter

PROBED = 3


def gpt(depth):
    return zoo.ModelCase(lambda: GPT(zoo.VOCABULARY, zoo.LENGTH, 16, depth), zoo.tokens)


def counts(sim, case, attach, steps, overflows=()):
    """Each step's waits and copies, in a loop that has none of its own."""
    model = case.new()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler, found = torch.amp.GradScaler("sim"), []
    with attach(model, optimizer) as run:
        for step in range(steps):
            before = np.array([sim.waits, sim.copies])
            optimizer.zero_grad()
            loss = case.loss(model) * (float("inf") if step in overflows else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if run is not None:
                run.log(loss=loss)
            found.append([sim.waits, sim.copies] - before)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    return np.array(found).T.tolist()


def test_the_loop_itself_neither_waits_nor_copies(sim, moved):
    assert counts(sim, moved(gpt(1)), lambda *_: contextlib.nullcontext(), 2) == [[0, 0], [0, 0]]
    sim.waits = sim.copies = 0
    torch.ones(1, device="sim").item()
    assert (sim.waits, sim.copies) == (1, 1)


def test_a_profile_waits_only_at_the_start_and_in_a_probe(sim, moved):
    (waits, few), (_, many) = (counts(sim, moved(gpt(n)), gradsift.profile, 14) for n in (1, 3))
    assert waits[0] <= 2 and waits[PROBED] <= 8
    assert sum(waits) == waits[0] + waits[PROBED]
    assert few[PROBED + 1 :] == many[PROBED + 1 :] and max(many[PROBED + 1 :]) <= 2
    assert gradsift.load().frame("steps")["backward_ms"].count() == 3


@pytest.mark.parametrize(("name", "most"), [("resnet", 8), ("gru", 10)])
def test_a_probe_waits_about_once_for_each_level(name, most, sim, moved):
    waits, _ = counts(sim, moved(zoo.ZOO[name]), gradsift.profile, 8)
    assert gradsift.load().frame("highway").k.nunique() > 2, read_run(locate(None)).info.notes
    assert 0 < waits[PROBED] <= most and not any(waits[PROBED + 1 :])


@pytest.mark.parametrize(
    "rule", [{"kind": "freeze", "layers": ["tokens"]}, {"kind": "branch_drop", "rate": 0.5}]
)
def test_an_applied_step_waits_only_when_a_guard_reads(rule, sim, moved, policy):
    def attach(*pair):
        return gradsift.apply(*pair, policy(rule), total_steps=100)

    waits, _ = counts(sim, moved(gpt(1)), attach, READ_EVERY + 3, overflows=[4])
    assert [step for step, count in enumerate(waits) if count] == [0, READ_EVERY]
    assert max(waits) <= 3
    # The overflow's infinite loss did not stop the skipping.
    assert gradsift.load().frame("steps")["held_by"].isna().all()


def test_an_overflow_never_becomes_a_stale_gradient(sim, moved, policy):
    rule = {"kind": "periodic", "layers": ["0"], "skip_every": 2, "fill": "stale"}

    def attach(*pair):
        return gradsift.apply(*pair, policy(rule), total_steps=100)

    counts(sim, moved(zoo.ZOO["mlp"]), attach, 9, overflows=[2, 5, 6])
    assert len(gradsift.load().frame("skips"))


def test_a_full_profile_pins_no_more_than_the_limit(sim, moved, monkeypatch):
    monkeypatch.setattr(copies, "BATCH_BYTES", 20_000)
    monkeypatch.setattr(copies, "PINNED_BYTES", 50_000)
    counts(sim, moved(zoo.DEEP), lambda *pair: gradsift.profile(*pair, detail="full"), 6)
    assert 20_000 < sim.largest_pinned <= 50_000 < sum(p.nbytes for p in zoo.deep().parameters())
    assert gradsift.load().frame("gradients")["weight_norm"].count() == 6 * 28


def test_a_model_that_is_partly_on_the_cpu_is_timed_on_the_device(sim):
    model = nn.ModuleList([nn.Linear(8, 64), nn.Linear(64, 64).to("sim")])
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradsift.profile(model, optimizer):
        for _ in range(4):
            optimizer.zero_grad()
            model[1](model[0](torch.ones(64, 8)).to("sim")).mean().backward()
            optimizer.step()
    ms = gradsift.load().frame("timings").groupby("layer").forward_ms.median()
    assert ms["1"] == pytest.approx(1e3 * sim.work_s * (2 * 64 * 64 + 64), rel=0.02)


def captured_step(sim, case, model, optimizer):
    sim.capturing = True
    try:
        zoo.train(case, model, optimizer, 1)
    finally:
        sim.capturing = False


@pytest.mark.parametrize("warm_up", range(5))
def test_a_profile_stands_aside_while_a_graph_is_captured(warm_up, sim, moved):
    case = moved(gpt(1))
    model = case.new()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, warm_up)
        captured_step(sim, case, model, optimizer)
    assert gradsift.load().steps == warm_up
    assert sum("CUDA graph" in note for note in read_run(locate(None)).info.notes) == 1


def test_a_policy_refuses_to_be_captured(sim, moved, policy):
    case = moved(gpt(1))
    model = case.new()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradsift.apply(model, optimizer, policy({"kind": "branch_drop", "rate": 0.5})):
        zoo.train(case, model, optimizer, 2)
        with pytest.raises(gradsift.GradsiftError, match="each replay would repeat"):
            captured_step(sim, case, model, optimizer)


@pytest.fixture
def like_mps(sim, monkeypatch):
    """With no events that we may use, and no float64."""
    monkeypatch.delattr(simulated.Module, "Event")
    sim.has_fp64 = False
    return sim


@pytest.mark.parametrize("detail", ["standard", "full"])
def test_without_events_there_are_statistics_but_no_prediction(detail, like_mps, moved):
    case = moved(zoo.ZOO["mlp"])
    model = case.new()
    optimizer, seen = torch.optim.Adam(model.parameters()), Reference(model)
    with gradsift.profile(model, optimizer, detail=detail):
        for _ in range(22):
            optimizer.zero_grad()
            case.loss(model).backward()
            seen.gradients()
            optimizer.step()
            seen.updated()
    stored = gradsift.load()
    norms = by_step_and_parameter(stored)["grad_norm"]
    np.testing.assert_allclose(norms, seen.frame()["grad_norm"], rtol=1e-5)
    assert stored.frame("timings").empty and stored.frame("kernels").empty
    assert any("only the launch" in note for note in read_run(locate(None)).info.notes)
    with pytest.raises(gradsift.GradsiftError, match=r"cannot be timed on this device \(sim\)"):
        gradsift.recommend()


def test_without_events_a_steps_time_includes_the_devices(like_mps, moved, policy):
    case = moved(zoo.ZOO["mlp"])
    waits, _ = counts(like_mps, case, gradsift.profile, 14)
    last = read_run(locate(None)).steps[-1]
    assert waits[-1] <= 3 and last.overhead_ms < last.wall_ms / 20
    freeze = policy({"kind": "freeze", "layers": ["0"]})
    waits, _ = counts(like_mps, case, lambda *pair: gradsift.apply(*pair, freeze), 6)
    assert set(gradsift.load().frame("skips")["layer"]) == {"0"}
