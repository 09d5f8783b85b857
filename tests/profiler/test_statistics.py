"""Clipping, histograms, heads and thinning. `test_loops.py` has the statistics of parameters."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_

import gradsift
from gradsift import advisor
from gradsift.profiler.plan import Depth, Plan
from gradsift.records import Step
from gradsift.store import locate, read_run
from tests import zoo


@pytest.mark.parametrize("by_norm", [True, False])
def test_how_often_clipping_changes_the_gradients_is_recorded_and_said(by_norm):
    case, model, optimizer = zoo.start("mlp")
    changed, norms = [], []
    with gradsift.profile(model, optimizer):
        for step in range(12):
            optimizer.zero_grad()
            (case.loss(model) * (100 if step % 3 == 0 else 0.01)).backward()
            before = torch.cat([p.grad.flatten() for p in model.parameters()]).double()
            # One imported by name before the profile began, and both given a generator.
            (clip_grad_norm_ if by_norm else nn.utils.clip_grad_value_)(model.parameters(), 1.0)
            after = torch.cat([p.grad.flatten() for p in model.parameters()]).double()
            changed.append(not before.equal(after))
            norms.append(before.norm().item() if by_norm else np.nan)
            optimizer.step()
    steps = gradsift.load().frame("steps")
    assert steps["clipped"].tolist() == changed == [True, False, False] * 4
    np.testing.assert_allclose(steps["norm_before_clip"], norms, rtol=1e-5)
    notes = advisor.report(read_run(locate(None))).notes
    assert notes == ("Gradient values are after clipping, which changed 4 of 12 steps.",)


@pytest.mark.parametrize("fused", [False, True])
def test_clipping_of_an_overflow_or_of_another_model_does_not_count(fused):
    case, model, _ = zoo.start("mlp")
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler, other = torch.amp.GradScaler("cpu"), nn.Linear(1, 1)
    with gradsift.profile(model, optimizer):
        for factor in (1, 1e36, 1):
            optimizer.zero_grad()
            scaler.scale(case.loss(model) * factor).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 100.0)
            other.weight.grad = torch.ones(1, 1)
            clip_grad_norm_(other.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
    assert gradsift.load().frame("steps")["clipped"].tolist() == [0, 0]


def test_the_histogram_counts_magnitudes():
    model = nn.Linear(8, 1, bias=False).double()
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        model.weight.grad = torch.tensor(
            [[0, 0, 1e-30, -0.002, 0.003, 0.01, 5, 1e9]], dtype=torch.float64
        )
        optimizer.step()
    assert gradsift.load().frame("histograms")[["low", "high", "share"]].values.tolist() == [
        [0, 0, 2 / 8],
        [0, 1e-20, 1 / 8],
        [1e-3, 1e-2, 3 / 8],
        [1, 10, 1 / 8],
        [1e6, np.inf, 1 / 8],
    ]


def test_the_learning_rate_is_recorded_also_when_it_is_a_tensor():
    case, model, _ = zoo.start("mlp")
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.5))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    with gradsift.profile(model, optimizer):
        for _ in range(3):
            zoo.train(case, model, optimizer, 1)
            schedule.step()
    assert gradsift.load().frame("steps")["lr"].tolist() == [0.5, 0.25, 0.125]


def neox():
    options = {"vocab_size": zoo.VOCABULARY, "intermediate_size": 32}
    return zoo._transformers("GPTNeoXForCausalLM", "GPTNeoXConfig", **options)


# The first attention layer, and its query weights' gradient with a row for each output.
QUERIES = {
    "pre_ln": ("blocks.0.attn", 4, lambda a: a.qkv.weight.grad[:16]),
    "post_ln": ("encoder.layers.0.self_attn", 2, lambda a: a.in_proj_weight.grad[:16]),
    "gpt2": ("transformer.h.0.attn", 2, lambda a: a.c_attn.weight.grad.T[:16]),
    "llama": ("model.layers.0.self_attn", 2, lambda a: a.q_proj.weight.grad),
    "bert": ("bert.encoder.layer.0.attention.self", 2, lambda a: a.query.weight.grad),
    "vit": ("vit.encoder.layer.0.attention.attention", 2, lambda a: a.query.weight.grad)
    if zoo.TRANSFORMERS_4
    else ("vit.layers.0.attention", 2, lambda a: a.q_proj.weight.grad),
    "neox": (
        "gpt_neox.layers.0.attention",
        2,
        lambda a: a.query_key_value.weight.grad[[*range(8), *range(24, 32)]],
    ),
}


@pytest.mark.parametrize("name", QUERIES)
def test_heads_are_compared_in_every_layout(name):
    layer, count, queries = QUERIES[name]
    case = zoo.ZOO.get(name, zoo.ModelCase(neox, zoo.tokens))
    model = case.new()
    optimizer = torch.optim.Adam(model.parameters())
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 1)
    heads = [part.flatten().double() for part in queries(model.get_submodule(layer)).chunk(count)]
    cosines = [
        F.cosine_similarity(*pair, 0, 1e-30).item() for pair in itertools.combinations(heads, 2)
    ]
    found = gradsift.load().frame("heads").set_index("layer")
    assert len(found) == 2
    expected = [np.mean(cosines), max(cosines)]
    assert found.loc[layer, ["mean_cosine", "max_cosine"]].tolist() == pytest.approx(expected)


def test_the_sampled_cosine_is_near_the_exact_one():
    case = zoo.ModelCase(lambda: zoo.GPT(zoo.VOCABULARY, zoo.LENGTH, 96, 2), zoo.tokens)
    model = case.new()
    optimizer = torch.optim.Adam(model.parameters())
    with gradsift.profile(model, optimizer), gradsift.profile(model, optimizer, detail="full"):
        zoo.train(case, model, optimizer, 41)
    sampled, exact = (gradsift.load(run=run).frame("gradients") for run in (1, 2))
    large = [name for name, parameter in model.named_parameters() if parameter.numel() > 4096]
    errors = (sampled["cosine"] - exact["cosine"])[sampled["parameter"].isin(large)].abs().dropna()
    assert len(errors) == 13 * 8
    assert 0 < errors.quantile(0.95) < 0.05


@pytest.mark.parametrize(("step_ms", "every"), [(100.0, 10), (6.0, 40), (0.1, 100)])
def test_short_steps_thin_the_costly_statistics_and_say_so(step_ms, every):
    plan = Plan("standard", 1000)
    notes = []
    for step in range(50):
        overhead = 0.1 + 10 * (plan.depth(step) >= Depth.STATISTICS) + 500 * (step == 31)
        notes.append(plan.observe(Step(step, step_ms + overhead, overhead, 0.0)))
    read = [step for step in range(400, 600) if plan.depth(step) >= Depth.STATISTICS]
    assert read == list(range(400, 600, every))
    assert all(plan.depth(step - 1) is Depth.KEEP for step in read)
    assert notes[:-1] == [None] * 49
    assert notes[-1] is None if every == 10 else f"one pair of steps in {every}" in notes[-1]
