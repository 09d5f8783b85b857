"""The `rows` rule on the simulated device, where each count of rows is a wait."""

import pytest
import torch
from torch import nn

import gradsift
from gradsift.attach.graph import zero_rows
from gradsift.store import locate, read_run
from tests.rows.cases import CASES, gradients

CASE = CASES["pre_ln"]
#: The head, and the input of each block's attention. There are nine linear layers.
COUNTS = 3


@pytest.fixture
def large_layers(monkeypatch):
    monkeypatch.setattr(zero_rows, "WAIT_FLOPS", 1)


def second_step(sim, case, rules, prepare=lambda model: None):
    model = case.new()
    prepare(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradsift.apply(model, optimizer, gradsift.Policy(format=1, rules=rules)):
        for _ in range(2):
            optimizer.zero_grad()
            before = sim.waits
            case.loss(model).backward()
            waits = sim.waits - before
            optimizer.step()
    return waits, {name: one.cpu() for name, one in gradients(model).items()}


def test_most_layers_take_their_rows_from_the_layers_after_them(sim, moved, large_layers):
    waits, found = second_step(sim, moved(CASE), [{"kind": "rows"}])
    assert (waits, gradsift.load().frame("skips").layer.nunique()) == (COUNTS, 9)
    torch.testing.assert_close(found, second_step(sim, CASE, [])[1])


def test_a_layer_that_is_too_small_is_never_waited_for(sim, moved):
    assert second_step(sim, moved(CASE), [{"kind": "rows"}])[0] == 0
    assert gradsift.load().frame("skips").empty


@pytest.mark.parametrize("on", ["tensor", "node"])
def test_a_hook_that_fills_the_zero_rows_is_not_overlooked(on, sim, moved, large_layers):
    def add_hook(module, args, output):
        if on == "tensor":
            output.register_hook(lambda gradient: gradient + 1e-3)
        else:
            output.grad_fn.register_prehook(lambda got: (got[0] + 1e-3,))

    def prepare(model):
        model.blocks[1].mlp.up.register_forward_hook(add_hook)

    _, found = second_step(sim, moved(CASE), [{"kind": "rows"}], prepare)
    torch.testing.assert_close(found, second_step(sim, CASE, [], prepare)[1])


def test_a_nan_that_arises_in_a_row_that_is_not_read_still_spreads(sim, large_layers):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to("sim")
    real = torch.arange(8)[:, None].lt(4).to("sim")
    factor = torch.ones(8, 1).index_fill(0, torch.tensor(7), torch.inf).to("sim")
    policy = gradsift.Policy(format=1, rules=[{"kind": "rows"}])
    with gradsift.apply(model, torch.optim.SGD(model.parameters()), policy):
        loss = model[1](model[0](torch.ones(8, 4, device="sim")) * factor).mul(real).sum()
        before = sim.waits
        loss.backward()
        assert sim.waits - before == 1
    assert model[0].weight.grad.isnan().all()


def test_the_prediction_charges_for_those_waits_alone(sim, moved, large_layers, monkeypatch):
    monkeypatch.setattr(zero_rows, "WAIT_MS", 1e6)
    model = moved(CASE).new()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradsift.profile(model, optimizer, probes=False):
        for _ in range(4):
            moved(CASE).loss(model).backward()
            optimizer.step()
    nodes = [node for node in read_run(locate(None)).graph.nodes if node.zero_rows]
    assert (len(nodes), sum(node.rows_ms >= 1e6 for node in nodes)) == (9, COUNTS)
