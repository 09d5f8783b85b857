import pytest
import torch
from torch import nn

import gradsift
from gradsift.attach.graph import residuals
from gradsift.store import locate, read_run
from tests import zoo
from tests.zoo import ZOO, ModelCase


def traced_model(case):
    model = case.new()
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 1)
    return read_run(locate(None)).model


@pytest.mark.parametrize("name", ZOO)
def test_every_branch_is_found_and_no_other(name):
    assert tuple(branch.name for branch in traced_model(ZOO[name]).branches) == ZOO[name].branches


def test_layers_are_in_execution_order():
    layers = traced_model(ZOO["resnet"]).layers
    assert (layers[0], layers[-2:]) == ("stem", ("blocks.1.down", "head"))
    first_block = [f"encoder.layers.0.{n}" for n in ("self_attn", "self_attn.out_proj", "norm1")]
    assert list(traced_model(ZOO["post_ln"]).layers[:5]) == ["embed", "", *first_block]
    layers = traced_model(ZOO["gpt2"]).layers
    assert (layers[0], layers[-1]) == ("transformer.wte", "lm_head")


def test_a_branch_owns_the_parameters_that_only_it_reaches():
    model = traced_model(ZOO["pre_ln"])
    owned = {model.parameters[number].layer for number in model.branches[0].parameters}
    assert owned == {"blocks.0.norm1", "blocks.0.attn.qkv", "blocks.0.attn.proj"}


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(8, 8), nn.Linear(8, 2), nn.Linear(2, 8)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def _add_in_place(net, x):
    out = net.b(net.a(x))
    out += x
    return out


def _gate_in_place(net, x):
    out = net.b(net.a(x))
    out *= x
    return out


def _shared_twice(net, x):
    x = x + net.a(x)
    return x + net.a(x)


WIRINGS = {
    "in place on a view": (_add_in_place, ["b"]),
    "gated in place": (_gate_in_place, []),
    "scaled by a parameter": (lambda net, x: x + net.gain * net.b(net.a(x)).relu(), ["b"]),
    "two equal paths": (lambda net, x: net.a(x) + net.b(x), []),
    "an activation by hand": (lambda net, x: x + 0.04 * x**3, []),
    "an adapter at the end": (lambda net, x: x + net.lora(net.a(x)), ["lora"]),
    "one module ends two": (_shared_twice, ["a"]),
    "its module is used elsewhere": (lambda net, x: net.a(x + net.a(x)), []),
    "its output is used elsewhere": (lambda net, x: (x + (y := net.a(x))) * y, []),
}


@pytest.mark.parametrize("wiring", WIRINGS)
def test_only_branches_that_can_be_dropped_cleanly_count(wiring):
    wire, expected = WIRINGS[wiring]

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(zoo.VOCABULARY, 8), nn.Linear(8, zoo.VOCABULARY)
            self.a, self.b, self.lora = nn.Linear(8, 8), nn.Linear(8, 8), Lora()
            self.gain = nn.Parameter(torch.ones(8))

        def forward(self, ids):
            return self.head(wire(self, self.embed(ids)))

    assert [branch.name for branch in traced_model(ModelCase(Net, zoo.tokens)).branches] == expected


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_search_for_branches_stays_linear_in_a_long_recurrent_loop(by_hand, monkeypatch):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.mix = nn.Linear(4, 4), nn.Linear(4, 4)
            self.rnn, self.cell = nn.GRU(4, 4), nn.GRUCell(4, 4)

        def forward(self, x):
            x = self.stem(x)
            x, state = x + self.mix(x), None
            if not by_hand:
                return self.rnn(x)[0]
            for row in x:
                state = self.cell(row, state)
            return state

    real, visited = residuals._fork, []

    def counted(ops, join):
        fork, reached = real(ops, join)
        visited.append(len(reached) / len(ops))
        return fork, reached

    monkeypatch.setattr(residuals, "_fork", counted)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        model(torch.randn(200, 1, 4)).sum().backward()
        optimizer.step()
    assert 0 < sum(visited) <= 11
    if not by_hand:
        assert [branch.name for branch in read_run(locate(None)).model.branches] == ["mix"]
