"""Highway-BP through residual joins: the probe and the rule, against listing every path."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsift
from gradsift.store import locate, read_run
from tests import zoo
from tests.highway import paths

STYLES = [*paths.STYLES, "pre_ln_in_place", "relu_in_place"]
SHAPES = [
    *({"style": style} for style in STYLES),
    {"style": "pre_ln", "tied": True},
    {"style": "post_ln", "exits": True},
]
SLOWER = "makes training slower"


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters()}


def applied(model, chosen, loss=None):
    model.zero_grad()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with pytest.warns(match=SLOWER), gradsift.apply(model, optimizer, chosen):
        (loss or model)().backward()
        optimizer.step()
    return gradients(model)


def probed(model, loss=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with gradsift.profile(model, optimizer, steps=1, **options):
        (loss or model)().backward()
        optimizer.step()
    return gradsift.load().frame("highway")


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("k", "gamma"), [(0, 0), (1, 0), (1, 0.2), (2, 0.8), (1, 1), (2, 1)])
def test_the_rule_gives_the_sum_over_paths(policy, shape, k, gamma):
    model = paths.Stack(**shape)
    found = applied(model, policy({"kind": "highway", "k": k, "gamma": gamma}))
    torch.testing.assert_close(found, paths.through_depth(model, k, gamma), rtol=0, atol=1e-12)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_probe_compares_the_sum_over_paths_with_the_true_gradient(shape):
    model = paths.Stack(**shape)
    table = probed(model)
    true = gradients(model)
    assert set(table.k) == {0, 1, 2, 3}
    assert set(table.gamma) == ({0, 0.2} if "exits" in shape else {0, 0.2, 0.5, 0.8, 1})
    pre = shape["style"].startswith("pre")
    for (k, gamma), rows in table.groupby(["k", "gamma"]):
        expected = paths.through_depth(model, k, gamma)
        assert len(rows) == 2 + len({name.rpartition(".")[0] for name in true})
        for row in rows.itertuples():
            names = {
                "model": list(true),
                "branches": [name for name in true if "branch" in name or (pre and "norm" in name)],
                "layer": [name for name in true if name.rpartition(".")[0] == row.layer],
            }[row.scope]
            reference = paths.agreement([expected[n] for n in names], [true[n] for n in names])
            assert (row.cosine, row.relative_error) == pytest.approx(reference, abs=1e-12)


def test_gamma_one_is_the_fixed_point_iteration(policy):
    """After k rounds that each hand every block's gradient one block down, k blocks are exact."""
    model = paths.Stack("pre_ln", depth=4)
    model().backward()
    true = gradients(model)
    found = applied(model, policy({"kind": "highway", "k": 2, "gamma": 1}))
    for name, gradient in found.items():
        reached = not name.startswith(("embed", "blocks.0"))
        torch.testing.assert_close(gradient, true[name] * reached, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", zoo.RESIDUAL)
def test_every_join_is_found_and_the_probe_agrees_with_the_rule(policy, name):
    case = zoo.ZOO[name]
    model = case.new().double()

    def loss():
        torch.manual_seed(1)
        return case.loss(model)

    table = probed(model, loss, detail="full").query("scope == 'model'").set_index(["k", "gamma"])
    true, length = gradients(model), len(case.branches)
    data = read_run(locate(None))
    assert (data.model.joins, data.probes[0].length) == (case.branches, length)
    assert table.relative_error[length].max() < 1e-12 < table.relative_error[length - 1].min()

    found = applied(model, policy({"kind": "highway", "k": 1, "gamma": 0.5}), loss)
    assert tuple(table.loc[1, 0.5][["cosine", "relative_error"]]) == pytest.approx(
        paths.agreement(found.values(), true.values()), abs=1e-10
    )
    assert set(gradsift.load().frame("skips").layer) == set(case.branches)
    found = applied(model, policy({"kind": "highway", "k": 1000, "gamma": 0.3}), loss)
    torch.testing.assert_close(found, true, rtol=0, atol=1e-12)


def test_joins_outside_the_rules_layers_stay_exact(policy):
    model = paths.Stack("relu")
    model().backward()
    true = gradients(model)
    found = applied(model, policy({"kind": "highway", "k": 0, "layers": ["blocks.1"]}))
    model.zero_grad()
    model.blocks[1].factors = (1, 0)
    model().backward()
    for name, skipped in gradients(model).items():
        expected = skipped if name.startswith(("embed", "blocks.0")) else true[name]
        torch.testing.assert_close(found[name], expected, rtol=0, atol=1e-12)


class FalseJoins(nn.Module):
    """A gate that multiplies in place, and a LoRA layer, then one real join."""

    def __init__(self):
        super().__init__()
        for name in ("first", "gate", "base", "a", "b", "branch"):
            self.add_module(name, nn.Linear(4, 4))

    def forward(self):
        x = self.first(torch.randn(2, 3, 4))
        gated = self.gate(x)
        gated *= x
        x = self.base(gated) + self.b(self.a(gated)) * 0.5
        return (x + self.branch(x.tanh())).square().mean()


def test_products_and_adapters_are_not_joins(policy):
    model = FalseJoins()
    probed(model)
    data = read_run(locate(None))
    assert (data.model.joins, data.probes[0].length) == (("branch",), 1)
    applied(model, policy({"kind": "highway", "k": 0}))
    assert list(gradsift.load().frame("skips").layer) == ["branch"]


def test_sampled_gradients_give_nearly_the_exact_figures(monkeypatch):
    monkeypatch.setattr("gradsift.highway.agreement.COMPARED", 1)
    model = zoo.GPT(zoo.VOCABULARY, zoo.LENGTH, 128, 2)

    def errors(detail):
        torch.manual_seed(0)
        table = probed(model, lambda: zoo.ZOO["pre_ln"].loss(model), detail=detail)
        return table.query("scope != 'layer' and k < 3").relative_error.tolist()

    sampled, exact = errors("standard"), errors("full")
    assert sampled != exact
    assert sampled == pytest.approx(exact, rel=0.05)


def test_the_rule_under_checkpointing_counts_batch_statistics_as_plain_training_does(policy):
    model = zoo.ZOO["resnet"].new()
    plain, whole = copy.deepcopy(model), copy.deepcopy(model)
    x = zoo.images()[0]

    def loss(net, reentrant=False):
        y = net.stem(x)
        for block in net.blocks:
            y = block(y) if net is whole else checkpoint(block, y, use_reentrant=reentrant)
        return net.head(y.mean((2, 3))).square().mean()

    chosen = policy({"kind": "highway", "k": 1})
    found = applied(model, chosen, lambda: loss(model))
    torch.testing.assert_close(found, applied(whole, chosen, lambda: loss(whole)))
    loss(plain).backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with pytest.raises(gradsift.GradsiftError, match="use_reentrant=False"):
        gradsift.apply(model, optimizer, chosen)
        loss(model, reentrant=True).backward()


def test_micro_batches_add_up_and_a_parameters_hook_fires_once_for_each(policy):
    model, fired = paths.Stack("pre_ln"), []
    model.embed.weight.register_hook(fired.append)

    def loss():
        model().backward(torch.tensor(0.25, dtype=torch.float64))
        return 0.75 * model()

    found = applied(model, policy({"kind": "highway", "k": 1}), loss)
    assert len(fired) == 2
    torch.testing.assert_close(found, paths.through_depth(model, 1, 0), rtol=0, atol=1e-12)
