"""The runs that get no rules or only exact ones, each beside a twin that does get rules."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsift
from gradsift import advisor
from gradsift.advisor.analysis.loss_trend import losses, not_falling
from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.recommendation.limits import why_no_skipping
from gradsift.records import LOSS, Series
from gradsift.store import locate, read_run
from tests import zoo
from tests.timings import as_a_real_run


def mlp(*sizes):
    pairs = itertools.pairwise(sizes)
    return nn.Sequential(*(part for pair in pairs for part in (nn.Tanh(), nn.Linear(*pair))))


def parts():
    torch.manual_seed(0)
    return nn.ModuleDict(
        {
            "trunk": mlp(6, 9, 7),
            "left": mlp(7, 5, 3),
            "right": mlp(7, 5, 3),
            "cell": nn.Linear(7, 7),
        }
    )


def one_loss(m, x, step):
    return m.left(m.trunk(x)).square().mean()


def two_terms_on_one_output(m, x, step):
    logits = m.left(m.trunk(x))
    smoothed = F.cross_entropy(logits, x[:, :3].argmax(1), label_smoothing=0.1)
    return smoothed + logits.logsumexp(1).square().mean()


def weight_penalty(m, x, step):
    return one_loss(m, x, step) + sum(layer.weight.square().sum() for layer in m.trunk[1::2])


def siamese(m, x, step):
    return F.cosine_similarity(m.left(m.trunk(x)), m.left(m.trunk(x + 1))).mean()


def two_heads(m, x, step):
    features = m.trunk(x)
    return m.left(features).square().mean() + 100 * m.right(features).abs().mean()


def summed_for_each_example(m, x, step):
    features = m.trunk(x)
    return (m.left(features).square().sum(1) + m.right(features).abs().sum(1)).mean()


def loss_on_the_features(m, x, step):
    features = m.trunk(x)
    return (m.left(features).square().sum(1) + features.square().sum(1)).mean()


def detached_probe(m, x, step):
    features = m.trunk(x)
    return m.left(features).square().mean() + m.right(features.detach()).square().mean()


def two_passes(m, x, step):
    m.right(m.trunk(x)).square().mean().backward()
    return one_loss(m, x, step)


def heads_in_turns(m, x, step):
    return (m.right if step % 3 == 2 else m.left)(m.trunk(x)).square().mean()


def derivative_in_the_loss(m, x, step):
    y = m.left(m.trunk(x.requires_grad_()))
    [slope] = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y.square().mean() + (slope - 1).square().mean()


def hand_written_recurrence(m, x, step):
    state = m.trunk(x)
    for _ in range(11):
        state = m.cell(state).tanh()
    return m.left(state).square().mean()


def profiled(model, loss, optimizers=None):
    optimizers = optimizers or [torch.optim.SGD(model.parameters(), 0.01)]
    with gradsift.profile(model, optimizers, probes=False):
        for step in range(20):
            model.zero_grad()
            loss(model, torch.randn(16, 6), step).backward()
            for optimizer in optimizers:
                optimizer.step()
    return read_run(locate(None))


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        (one_loss, None),
        (two_terms_on_one_output, None),
        (weight_penalty, None),
        (siamese, None),
        (two_heads, "several outputs (those of left.3, right.3)"),
        (summed_for_each_example, "several outputs (those of left.3, right.3)"),
        (loss_on_the_features, "several outputs (those of trunk.3, left.3)"),
        (detached_probe, "several outputs (those of left.3, right.3)"),
        (two_passes, "several outputs (those of left.3, right.3)"),
        (heads_in_turns, "Only some of this run's steps train right.1, right.3"),
        (derivative_in_the_loss, "several outputs"),
        (hand_written_recurrence, "recurrent (cell)"),
    ],
)
def test_where_its_evidence_does_not_apply_it_says_so_and_skips_nothing(loss, said):
    data = profiled(parts(), loss)
    limit = why_no_skipping(data, Estimates(data))
    assert limit is None if said is None else said in limit
    if said is not None:
        advice = advisor.recommend(data, 200, "fast")
        assert (advice.policy.rules, advice.weighed) == ((), ())


class LossInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = parts()

    def forward(self, x):
        return two_heads(self.parts, x, 0)


def test_losses_that_the_model_computes_itself_are_told_apart():
    data = profiled(LossInside(), lambda model, x, step: model(x))
    assert "those of parts.left.3, parts.right.3" in advisor.recommend(data).verdict


def test_a_second_optimizer_is_another_objective():
    model = parts()
    optimizers = [torch.optim.SGD(model[name].parameters(), 0.01) for name in ("trunk", "left")]
    policy = advisor.recommend(profiled(model, one_loss, optimizers)).policy
    assert policy.rules == () and "This run has 2 optimizers." in policy.reason


def test_the_pass_of_a_model_that_is_not_watched_is_another_objective():
    critic = mlp(3, 4, 1)

    def generator_loss(m, x, step):
        made = m.left(m.trunk(x))
        (critic(x[:, :3]) - critic(made.detach())).mean().backward()
        return critic(made).mean()

    data = profiled(parts(), generator_loss)
    assert "another model, left.3" in advisor.recommend(data).verdict


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(6, 8, 8, 2), mlp(6, 8, 1)

    def forward(self, x):
        return torch.cat([self.first(x), self.second(x)], 1)


def test_no_prefix_holds_the_whole_path_to_a_part_of_the_output():
    data = profiled(Joined(), lambda model, x, step: model(x).square().mean())
    layers = [{data.model.parameters[n].layer for n in one} for one in Estimates(data).prefixes]
    assert layers == [set(), {"first.1"}, {"first.1", "first.3"}]


def test_adapters_beside_a_frozen_head_are_one_objective():
    from peft import LoraConfig, inject_adapter_in_model

    case = zoo.ZOO["llama"]
    model = inject_adapter_in_model(LoraConfig(target_modules=["q_proj", "v_proj"]), case.new())
    data = profiled(model, lambda model, x, step: case.loss(model))
    estimates = Estimates(data)
    assert why_no_skipping(data, estimates) is None
    assert max(map(len, estimates.prefixes)) == 4  # The first block's.


def test_the_profile_keeps_the_loss_that_the_loop_never_logged():
    seen = []

    def remembered(*args):
        seen.append((loss := one_loss(*args)).item())
        return loss

    assert losses(profiled(parts(), remembered)).tolist() == seen


STEPS = np.arange(300)
CURVES = {
    "falling": (3 - STEPS / 600, None),
    "falling ever more slowly": (1 + 4 / (1 + STEPS / 20), None),
    "negative": (-STEPS / 600, None),
    "flat": (np.full(300, 2.3), "not clearly falling"),
    "rising": (2 + STEPS / 600, "not clearly falling"),
    "back from a blow-up": (np.r_[2.3, 2.3, 2.3, 2.35 + 90 * 0.9 ** STEPS[3:]], "not clearly"),
    "stalled": (2.3 + 3 * 0.8**STEPS, "stopped falling"),
    "turned around": (np.where(STEPS < 200, 5 - STEPS / 70, 3.4), "stopped falling"),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_falling_loss_is_told_from_the_others_through_noise(name):
    curve, said = CURVES[name]
    noises = np.random.default_rng(0).normal(0, 0.03, (100, len(curve)))
    found = [not_falling(curve + noise) for noise in noises]
    assert sum(one is None if said is None else said in (one or "") for one in found) >= 93


def test_a_loss_that_does_not_fall_stops_every_rule(runs_db):
    data = as_a_real_run(read_run(runs_db, 1))
    assert advisor.recommend(data).policy.rules
    flat = dataclasses.replace(data.series[LOSS], values=np.full((data.info.steps, 1), 2.0))
    logged = [metric._replace(value=2.0) for metric in data.metrics]
    for series, metrics in ((flat, ()), (Series.empty(1), logged)):
        changed = dataclasses.replace(data, series={**data.series, LOSS: series}, metrics=metrics)
        policy = advisor.recommend(changed).policy
        assert policy.rules == () and policy.reason.startswith("The loss is not clearly falling")


def test_a_network_that_has_died_is_told_to_mend_that():
    case, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 8)
        nn.init.constant_(model[0].bias, -100)
        zoo.train(case, model, optimizer, 22)
    policy = advisor.recommend(as_a_real_run(read_run(locate(None)))).policy
    assert policy.rules == ()
    assert 'From step 8, it has the finding "All-zero gradients"' in policy.reason
