import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import nn

import gradsift
from gradsift import advisor
from gradsift.advisor.layers import by_layer
from gradsift.records import Metric, Step
from gradsift.store import locate, read_run
from tests import zoo
from tests.zoo import ZOO, Animal


def profiled(animal, model, optimizer, steps=30, **options):
    with gradsift.profile(model, optimizer, **options):
        zoo.train(animal, model, optimizer, steps)
    return read_run(locate(None))


def deep():
    layers = [part for _ in range(6) for part in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())]
    return nn.Sequential(nn.Linear(12, 64), *layers, nn.Linear(64, 4))


DEEP = Animal(deep, zoo.vectors)


@pytest.fixture(scope="module")
def pretrained():
    model = DEEP.new()
    zoo.train(DEEP, model, torch.optim.Adam(model.parameters(), 2e-2), 300)
    return model.state_dict()


def fine_tuning(state, lr):
    model = DEEP.new()
    model.load_state_dict(state)
    return DEEP, model, torch.optim.Adam(model.parameters(), lr)


def test_fine_tuning_gets_a_frozen_prefix_that_apply_accepts(pretrained):
    profiled(*fine_tuning(pretrained, 1e-5))
    policy = gradsift.recommend(total_steps=10)
    [rule] = policy.rules
    assert (rule.kind, rule.layers[:2]) == ("freeze", ("0", "1"))
    assert "19" not in rule.layers
    animal, model, optimizer = fine_tuning(pretrained, 1e-5)
    with gradsift.apply(model, optimizer, policy, total_steps=10):
        zoo.train(animal, model, optimizer, 10)
    assert set(gradsift.load().frame("skips")["layer"]) == set(rule.layers)


def test_trained_layers_that_move_fast_are_not_frozen(pretrained):
    profiled(*fine_tuning(pretrained, 1e-2))
    assert "too much to freeze" in gradsift.recommend().reason


def test_fresh_layers_are_not_frozen_however_slowly_they_move():
    profiled(*fine_tuning(DEEP.new().state_dict(), 1e-5))
    policy = gradsift.recommend()
    assert (policy.rules, policy.predicted.time_saved) == ((), 0)
    assert "do not look pretrained" in policy.reason


def test_nothing_is_frozen_on_the_evidence_of_a_warm_up(pretrained):
    data = profiled(*fine_tuning(pretrained, 1e-5))
    rising = [step._replace(lr=1e-5 * (step.step + 1)) for step in data.steps]
    assert "still rising" in advisor.recommend(dataclasses.replace(data, steps=rising)).verdict


def test_quiet_branches_are_dropped_and_loud_ones_kept(runs_db):
    data = read_run(runs_db, 1)
    branches = ZOO["pre_ln"].branches
    effects = dict(zip(branches, [0.9, 0.2, 0.05, 0.1], strict=True))
    data = dataclasses.replace(data, graph=dataclasses.replace(data.graph, effects=effects))
    rules = advisor.recommend(data).policy.rules
    assert {rule.rate: rule.layers for rule in rules} == {0.75: branches[2:], 0.5: branches[1:2]}


@pytest.mark.parametrize(
    ("options", "message"), [({"steps": 5}, "Too few steps"), ({"detail": "light"}, "no timings")]
)
def test_a_profile_that_cannot_support_a_policy_says_why(options, message):
    profiled(*zoo.start("mlp"), **options)
    with pytest.raises(gradsift.GradsiftError, match=message):
        gradsift.recommend()


def test_a_nan_gradient_is_stored_found_and_stops_any_rule():
    animal, model, optimizer = zoo.start("pre_ln")
    with gradsift.profile(model, optimizer):
        zoo.train(animal, model, optimizer, 3)
        model.tokens.weight.register_hook(lambda gradient: gradient * math.nan)
        zoo.train(animal, model, optimizer, 22)
    norms = gradsift.load().frame("gradients").query("layer == 'tokens'")["grad_norm"]
    assert np.isnan(norms).tolist() == [False] * 3 + [True] * 22
    report = advisor.report(read_run(locate(None)))
    found = report.findings[0]
    assert (found.kind, found.severity, found.first_step) == ("nonfinite", "error", 3)
    assert found.layers == ("tokens",)
    assert report.policy.rules == ()


def test_a_layers_statistics_are_those_of_its_parameters_as_one_vector():
    animal, model, optimizer = zoo.start("mlp")
    flat = nn.utils.parameters_to_vector
    with gradsift.profile(model, optimizer, detail="full"):
        before = flat(model[0].parameters()).double()
        zoo.train(animal, model, optimizer, 1)
    gradient = flat(p.grad for p in model[0].parameters()).double()
    change = flat(model[0].parameters()).double() - before
    data = read_run(locate(None))
    expected = {
        "grad_norm": gradient.norm(),
        "update_ratio": change.norm() / before.norm(),
        "density": gradient.ne(0).double().mean(),
        "loss_decrease": -gradient @ change,
    }
    for name, value in expected.items():
        assert by_layer(data, name).values[0, 0] == pytest.approx(value.item(), rel=1e-5)


def test_a_layer_that_earns_nothing_is_wholly_redundant():
    animal, model, _ = zoo.start("mlp")
    groups = [{"params": model[0].parameters()}, {"params": model[2:].parameters(), "lr": 0}]
    report = advisor.report(profiled(animal, model, torch.optim.SGD(groups, 0.1)))
    assert [(s.progress, s.redundancy) for s in report.layers] == [(1, 0), (0, 1), (0, 1)]


def timed(data, wall_ms, overhead_ms, traced=()):
    steps = [
        Step(n, 999.0 if n == 0 or n in traced else wall_ms, overhead_ms, 1.0, traced=n in traced)
        for n in range(40)
    ]
    return dataclasses.replace(data, steps=steps, metrics=[Metric(n, "loss", n) for n in range(40)])


def test_the_profilers_cost_does_not_flatter_a_policy_but_the_policys_own_counts(runs_db):
    watched = timed(read_run(runs_db, 1), 120.0, 20.0, traced=(2, 7))
    faster = timed(read_run(runs_db, 3), 75.0, 5.0)
    found = advisor.compare(watched, faster)
    assert found.measured_saving == pytest.approx(0.25)
    assert found.predicted_saving == gradsift.recommend(runs_db).predicted.time_saved
    assert found.b.metrics == {"loss": 29.5}


def test_a_policy_written_by_hand_is_priced_on_the_profile(runs_db):
    by_hand = '{"format": 1, "rules": [{"kind": "branch_drop", "rate": 0.5}]}'
    faster = dataclasses.replace(read_run(runs_db, 3), policy=by_hand)
    assert 0 < advisor.compare(read_run(runs_db, 1), faster).predicted_saving < 0.5
    assert advisor.compare(read_run(runs_db, 2), faster).predicted_saving is None


def test_a_steps_parts_do_not_exceed_it_when_the_timed_steps_were_slow(runs_db):
    data = read_run(runs_db, 1)
    slow = {"wall_ms": 300.0, "backward_ms": 180.0, "unplaced_ms": 30.0}
    steps = [
        s._replace(overhead_ms=0.0, **(slow if s.backward_ms else {"wall_ms": 100.0}))
        for s in data.steps
    ]
    time = advisor.report(dataclasses.replace(data, steps=steps)).time
    assert (time.step_ms, time.backward_ms, time.unplaced_ms) == pytest.approx((100, 60, 10))
