"""Findings and predictions on the simulated device, against the time on its made-up clock."""

import dataclasses

import pytest
import torch

import gradsift
from gradsift import advisor
from gradsift.advisor.cost.pricing import predict, priceable
from gradsift.store import locate, read_run
from tests import zoo

STEPS = 23
SLOW_DEVICE, FAST_DEVICE = 1e-7, 1e-12


def seconds(sim, case, attach, reads=None):
    """`reads` says where the loop reads the loss, and so waits for the device."""
    model = case.new()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)
    with attach(model, optimizer):
        for step in range(STEPS):
            if step == 1:
                started = max(sim.now, sim.done_at)
            optimizer.zero_grad()
            loss = case.loss(model)
            loss.backward()
            if reads == "before the update":
                loss.item()
            optimizer.step()
            if reads == "after the update":
                loss.item()
        return max(sim.now, sim.done_at) - started


@pytest.mark.parametrize("reads", [None, "before the update", "after the update"])
@pytest.mark.parametrize("work_s", [SLOW_DEVICE, FAST_DEVICE])
def test_the_host_is_named_only_when_it_is_the_limit(work_s, reads, sim, moved):
    sim.work_s = work_s
    seconds(sim, moved(zoo.DEEP), gradsift.profile, reads)
    kinds = [finding.kind for finding in advisor.report(read_run(locate(None))).findings]
    assert ("host_bound" in kinds) == (work_s == FAST_DEVICE)


@pytest.mark.parametrize("work_s", [SLOW_DEVICE, FAST_DEVICE])
def test_the_prediction_follows_whichever_is_the_limit(work_s, sim, moved, policy):
    sim.work_s, case = work_s, moved(zoo.DEEP)
    seconds(sim, case, gradsift.profile)
    data = read_run(locate(None))
    plain = seconds(sim, case, lambda *pair: gradsift.apply(*pair, policy()))
    for layers in (range(11), (4, 10, 16)):
        names = [str(n) for n in layers if str(n) in data.model.layers]
        freeze = policy({"kind": "freeze", "layers": names})
        taken = seconds(sim, case, lambda *pair, freeze=freeze: gradsift.apply(*pair, freeze))
        assert predict(freeze, data, STEPS) == pytest.approx(1 - taken / plain, abs=0.05)


def test_launch_times_that_an_earlier_release_stored_are_not_priced(runs_db):
    data = read_run(runs_db, 1)
    on_xpu = dataclasses.replace(data, info=dataclasses.replace(data.info, device="xpu"))
    assert priceable(data) and not priceable(on_xpu)
    assert advisor.recommend(on_xpu).policy is None
