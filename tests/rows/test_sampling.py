"""With `variance`, the weight gradient is sampled: without bias, and within its budget."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gradsift
from gradsift.perforate.mechanisms.rows.sampling import probabilities
from tests import zoo
from tests.rows.cases import CASES, REAL, gradients, products_run

SHARE = 0.3


def sampled(**guards):
    return gradsift.Policy(format=1, rules=[{"kind": "rows", "variance": SHARE}], guards=guards)


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=30), st.floats(0, 1e4))
def test_the_probabilities_spend_the_budget_and_follow_the_sizes(sizes, variance):
    sizes = np.array(sizes)
    chances = probabilities(sizes, variance)
    assert (1 / chances - 1) @ sizes**2 == pytest.approx(variance, rel=1e-6, abs=1e-8)
    ratios = (chances / sizes)[chances < 1]
    assert np.allclose(ratios, ratios[:1])


@pytest.mark.parametrize("alike", ["nothing", "an example's rows", "all rows"])
def test_no_bias_and_the_share_of_the_minibatchs_variance(alike):
    def batch():
        shape = {"nothing": (8, 8), "an example's rows": (8, 1), "all rows": ()}[alike]
        common = 2 * torch.randn(*shape, 12) if shape else torch.full((12,), 2.0)
        x, seed = (common + torch.randn(8, 8, 12)).double().split(6, -1)
        return x.requires_grad_(), seed * (torch.rand(8, 8, 1) < 0.7)

    torch.manual_seed(0)
    layer, exact, found = nn.Linear(6, 6).double(), [], []
    optimizer = torch.optim.SGD(layer.parameters(), 0.0)
    with gradsift.apply(layer, optimizer, sampled(warmup=0)):
        for _ in range(250):
            x, seed = batch()
            layer.zero_grad()
            layer(x).backward(seed)
            exact.append(torch.einsum("btm,btk->mk", seed, x.detach()))
            found.append(layer.weight.grad.clone())
        torch.testing.assert_close(x.grad, seed @ layer.weight)
        torch.testing.assert_close(layer.bias.grad, seed.sum((0, 1)))
    errors = torch.stack(found) - torch.stack(exact)
    added, own = errors.square().mean(0).sum(), torch.stack(exact).var(0).sum()
    assert added / own == pytest.approx(SHARE, rel=0.3)
    # Along the true gradient, where leaving rows out without reweighting would show.
    along = (errors * torch.stack(exact)).sum((1, 2))
    assert along.mean().abs() < 3.5 * along.std() / len(along) ** 0.5


def test_the_guards_hold_back_the_sampling_but_not_the_zero_rows():
    case = CASES["pre_ln"]
    model, twin, flops, equal = case.new(), case.new(), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with gradsift.apply(model, optimizer, sampled(warmup=2)):
        for _ in range(3):
            for one in (twin, model):
                torch.manual_seed(1)
                one.zero_grad()
                loss = case.loss(one)
                state = torch.get_rng_state()
                with products_run() as products:
                    loss.backward()
                assert torch.equal(state, torch.get_rng_state())
                flops.append(products.flops)
            optimizer.step()
            name = "blocks.0.mlp.up.weight"
            equal.append(torch.allclose(gradients(model)[name], gradients(twin)[name], atol=1e-7))
    assert equal == [True, True, False]
    assert flops[1] / flops[0] < 0.55


def test_a_product_of_two_activations_is_never_sampled():
    class Similarity(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(64, 4))

        def forward(self, x):
            return x @ self.table.tanh().T

    torch.manual_seed(0)
    model, x, seed = Similarity(), torch.randn(64, 4), torch.randn(64, 64) * REAL.reshape(-1, 1)
    [expected] = torch.autograd.grad(model(x), model.table, seed)
    with gradsift.apply(model, torch.optim.SGD(model.parameters()), sampled(warmup=0)):
        model(x).backward(seed)
    torch.testing.assert_close(model.table.grad, expected)


@pytest.mark.parametrize("variance", [0, SHARE])
def test_it_resumes_bit_for_bit(variance, policy):
    case, rule = CASES["pre_ln"], {"kind": "rows", "variance": variance}

    def train(steps, saved=None, seed=0):
        model = case.new()
        optimizer = torch.optim.AdamW(model.parameters())
        with gradsift.apply(model, optimizer, policy(rule, seed=seed)) as run:
            if saved:
                *states, random = torch.load(io.BytesIO(saved), weights_only=True)
                for part, state in zip((model, optimizer, run), states, strict=True):
                    part.load_state_dict(state)
                torch.set_rng_state(random)
            zoo.train(case, model, optimizer, steps)
            states = [part.state_dict() for part in (model, optimizer, run)]
            torch.save([*states, torch.get_rng_state()], file := io.BytesIO())
        return model.head.weight, file.getvalue()

    whole, _ = train(7)
    assert torch.equal(train(3, train(4)[1])[0], whole)
    assert torch.equal(train(7, seed=1)[0], whole) == (not variance)
