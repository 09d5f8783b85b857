"""Each fault is planted in a real run, and healthy runs have no warning."""

import dataclasses
import functools
import mmap
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsift
from gradsift import advisor
from gradsift.store import locate, read_run
from tests import zoo
from tests.profiler import test_loops
from tests.profiler.test_tracing import Clock, Slow
from tests.timings import with_recorded_timings
from tests.zoo import ZOO, ModelCase


def findings():
    return advisor.report(read_run(locate(None))).findings


def profile(case, model, optimizer, steps=31, before=lambda step: None):
    with gradsift.profile(model, optimizer):
        for step in range(steps):
            before(step)
            zoo.train(case, model, optimizer, 1)


def only_finding(kind):
    [found] = [finding for finding in findings() if finding.kind == kind]
    assert found.evidence and found.advice
    return found.severity, found.layers, found.first_step


def warnings_and_errors():
    return [finding for finding in findings() if finding.severity != "info"]


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("recipe", ["adam", "sgd", "warm-up"])
def test_healthy_runs_have_no_warning_or_error(name, recipe, monkeypatch):
    # Or the machine's speed would decide which of the later steps are measured.
    monkeypatch.setattr("gradsift.profiler.plan._BUDGET", float("inf"))
    case, model, optimizer = zoo.start(name, lr=3e-3)
    if recipe == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), 0.002, momentum=0.9)

    def warm_up(step):
        if recipe == "warm-up":
            optimizer.param_groups[0]["lr"] = 1e-3 * step / 500

    profile(case, model, optimizer, 61, warm_up)
    assert warnings_and_errors() == []


@pytest.mark.parametrize("name", ["resnet", "pre_ln"])
def test_branches_that_start_at_zero_are_normal(name):
    case, model, optimizer = zoo.start(name)
    for branch in case.branches:
        for parameter in model.get_submodule(branch).parameters():
            nn.init.zeros_(parameter)
    profile(
        case,
        model,
        optimizer,
        before=lambda n: optimizer.param_groups[0].update(lr=1e-4 * min(n, 10)),
    )
    assert warnings_and_errors() == []


def test_a_key_bias_with_no_true_gradient_is_normal():
    case, model, _ = zoo.start("bert")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    profile(case, model, torch.optim.Adam(p for p in model.parameters() if p.requires_grad))
    assert warnings_and_errors() == []


@pytest.mark.parametrize("name", ["scaler", "scaler_fused"])
def test_a_scalers_overflow_is_normal(name):
    test_loops.go(name, "standard")
    assert warnings_and_errors() == []


@pytest.mark.parametrize("clip", [False, True])
def test_exploding(clip):
    case, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer):
        for step in range(20):
            if step == 12:
                model[2].weight.register_hook(lambda gradient: gradient * 1e4)
            optimizer.zero_grad()
            case.loss(model).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert only_finding("exploding") == ("warning", ("2",), 12)


def test_vanishing():
    def sigmoids():
        layers = [part for _ in range(12) for part in (nn.Linear(12, 12), nn.Sigmoid())]
        return nn.Sequential(*layers, nn.Linear(12, 4))

    case = ModelCase(sigmoids, zoo.vectors)
    model = case.new()
    profile(case, model, torch.optim.SGD(model.parameters(), 0.01))
    severity, layers, first_step = only_finding("vanishing")
    assert (severity, layers[:3], first_step) == ("warning", ("0", "2", "4"), 0)
    assert "20" not in layers


def test_dead():
    case, model, optimizer = zoo.start("resnet")
    kill = model.blocks[1].bn1.bias.data.fill_
    profile(case, model, optimizer, before=lambda step: step == 7 and kill(-100))
    assert only_finding("dead") == (
        "warning",
        ("blocks.1.conv1", "blocks.1.bn1", "blocks.1.conv2"),
        7,
    )


def test_no_gradient():
    case, model, optimizer = zoo.start("mlp")
    model[1].register_forward_hook(lambda module, args, output: output.detach())
    profile(case, model, optimizer)
    assert only_finding("no_gradient") == ("warning", ("0",), 0)


def test_not_in_optimizer_but_not_for_layers_that_are_frozen_or_added_later():
    case, model, _ = zoo.start("resnet")
    model.blocks[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model.blocks.parameters())
    late = {"params": model.stem.parameters()}
    profile(
        case, model, optimizer, before=lambda step: step == 5 and optimizer.add_param_group(late)
    )
    assert only_finding("not_in_optimizer") == ("warning", ("head",), 0)
    assert len(warnings_and_errors()) == 1


def profile_with_middle_layer_rate(lr):
    case, model, _ = zoo.start("mlp")
    others = [*model[0].parameters(), *model[4].parameters()]
    groups = [{"params": others}, {"params": model[2].parameters(), "lr": lr}]
    profile(case, model, torch.optim.Adam(groups))


def test_not_updating_but_not_at_the_low_rate_of_a_fine_tune():
    profile_with_middle_layer_rate(0.0)
    assert only_finding("not_updating") == ("warning", ("2",), 0)
    profile_with_middle_layer_rate(1e-6)
    assert "not_updating" not in [finding.kind for finding in findings()]


def test_not_updating_because_bfloat16_rounds_the_updates_away():
    model = ZOO["mlp"].new().bfloat16()
    profile(ZOO["mlp"], model, torch.optim.AdamW(model.parameters(), 1e-5))
    assert only_finding("not_updating") == ("warning", ("0", "2", "4"), 0)
    assert "rounded away" in warnings_and_errors()[0].evidence


def test_update_too_large():
    profile_with_middle_layer_rate(0.5)
    assert only_finding("update_too_large") == ("warning", ("2",), 0)


@pytest.mark.parametrize(
    ("lr", "kind", "severity"), [(0.01, "redundant", "info"), (1.99, "oscillating", "warning")]
)
def test_full_batch_descent_repeats_itself_or_overshoots(lr, kind, severity):
    model = nn.Sequential(nn.Linear(4, 1, bias=False))
    nn.init.constant_(model[0].weight, 1.01)  # Near the optimum, so that no update is large.
    optimizer = torch.optim.SGD(model.parameters(), lr)
    with gradsift.profile(model, optimizer):
        for _ in range(31):
            optimizer.zero_grad()
            (model(torch.eye(4)) - 1).square().sum().div(2).backward()
            optimizer.step()
    assert only_finding(kind) == (severity, ("0",), 1)
    assert len({"redundant", "oscillating"} & {finding.kind for finding in findings()}) == 1


@pytest.mark.parametrize("lr", [0.01, 1.99])
def test_a_seldom_used_layer_is_not_judged_by_its_one_reading(lr):
    model = nn.ModuleList(nn.Linear(4, 1, bias=False) for _ in range(2))
    for layer in model:
        nn.init.constant_(layer.weight, 1.01)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    with gradsift.profile(model, optimizer):
        for step in range(49):
            optimizer.zero_grad()
            used = model if step in (39, 40) else model[:1]
            sum((layer(torch.eye(4)) - 1).square().sum() for layer in used).div(2).backward()
            optimizer.step()
    judged = [one.layers for one in findings() if one.kind in ("redundant", "oscillating")]
    assert judged == [("0",)]


def test_similar_heads():
    case, model, optimizer = zoo.start("pre_ln")
    attention = model.blocks[1].attn
    inward, outward = (
        attention.qkv.weight.data.view(3, 4, 4, 16),
        attention.proj.weight.data.view(16, 4, 4),
    )
    inward[:, 1], outward[:, 1] = inward[:, 0], outward[:, 0]
    profile(case, model, optimizer)
    assert only_finding("similar_heads") == ("info", ("blocks.1.attn",), 0)


def test_sparse_but_not_for_an_embedding():
    class Lookups(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(2000, zoo.VOCABULARY)
            self.linear = nn.Linear(2000, zoo.VOCABULARY)

        def forward(self, ids):
            return self.table(ids) + self.linear(nn.functional.one_hot(ids, 2000).float())

    case = ModelCase(Lookups, zoo.tokens)
    model = case.new()
    profile(case, model, torch.optim.Adam(model.parameters()))
    assert only_finding("sparse") == ("info", ("linear",), 0)


@pytest.mark.parametrize("waiting_ms", [0, 100])
def test_costly_backward_and_input_bound(waiting_ms, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", clock)
    model = nn.Sequential(Slow(clock, 10, 2), Slow(clock, 10, 40))
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        for step in range(20):
            clock.now += waiting_ms / 1e3 * (step >= 4)
            F.mse_loss(model(torch.randn(4)), torch.ones(4)).backward()
            optimizer.step()
    assert only_finding("costly_backward") == ("info", ("1",), 2)
    if waiting_ms:
        assert only_finding("input_bound") == ("info", (), 4)
    else:
        assert "input_bound" not in [finding.kind for finding in findings()]


def findings_with_steps(**columns):
    data = read_run(locate(None))
    steps = [step._replace(wall_ms=100.0, overhead_ms=0.0, **columns) for step in data.steps]
    return advisor.report(dataclasses.replace(data, steps=steps)).findings


@pytest.mark.parametrize(
    ("make", "slow"),
    [
        (torch.optim.AdamW, True),
        (functools.partial(torch.optim.AdamW, fused=True), False),
        (torch.optim.RMSprop, False),
    ],
)
def test_slow_optimizer_needs_a_fused_form_that_is_not_in_use(make, slow):
    case, model, _ = zoo.start("mlp")
    profile(case, model, make(model.parameters(), 1e-3))
    stakes = [
        f.time_at_stake
        for f in findings_with_steps(optimizer_ms=30.0)
        if f.kind == "slow_optimizer"
    ]
    assert stakes == pytest.approx([0.3] * slow)


def test_info_findings_are_ordered_by_the_time_at_stake():
    profile(*zoo.start("mlp"))
    found = findings_with_steps(optimizer_ms=10.0, data_ms=35.0, page_faults=9000, system_share=0.2)
    assert [(f.kind, f.severity, round(f.time_at_stake, 3)) for f in found[:3]] == [
        ("input_bound", "info", 0.35),
        ("page_faults", "info", 0.2),
        ("slow_optimizer", "info", 0.1),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's page faults")
def test_page_faults_are_counted():
    def touch_fresh_pages(step):
        with mmap.mmap(-1, 3000 * mmap.PAGESIZE) as pages:
            pages.madvise(mmap.MADV_NOHUGEPAGE)
            pages[:: mmap.PAGESIZE] = bytes(3000 * [1])

    profile(*zoo.start("mlp"), before=touch_fresh_pages)
    assert 3000 <= gradsift.load().frame("steps")["page_faults"].median() < 4000


def test_idle_branches():
    case, model, _ = zoo.start("pre_ln")
    idle = list(model.blocks[1].parameters())
    for branch in case.branches[2:]:
        model.get_submodule(branch).weight.data *= 0.01
    others = [p for p in model.parameters() if all(p is not other for other in idle)]
    profile(case, model, torch.optim.Adam([{"params": others}, {"params": idle, "lr": 1e-6}], 1e-2))
    data = with_recorded_timings(read_run(locate(None)))
    [found] = [f for f in advisor.report(data).findings if f.kind == "idle_branches"]
    assert (found.severity, found.layers) == ("info", case.branches[2:])
    assert 0.2 < found.time_at_stake < 0.5
