import dataclasses
import itertools
import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from transformers import get_scheduler

import gradsift
from gradsift import advisor
from gradsift.advisor.analysis.layers import by_layer
from gradsift.advisor.analysis.outlook import Outlook
from gradsift.advisor.cost import estimates
from gradsift.advisor.cost.estimates import Estimates
from gradsift.advisor.cost.pricing import predict, saved_ms
from gradsift.advisor.cost.replay import simulate
from gradsift.advisor.recommendation.candidates import GOALS, Candidates
from gradsift.advisor.recommendation.search import Search
from gradsift.attach.model.target import Target
from gradsift.policy import Schedule, StepPlan
from gradsift.policy.names import in_words
from gradsift.store import locate, read_run
from tests import zoo
from tests.timings import as_a_real_run
from tests.zoo import DEEP, ZOO

TENTH = Outlook(profiled=0.1, anneals=True)


def profiled(model_case, model, optimizer, steps=30, **options):
    with gradsift.profile(model, optimizer, **options):
        zoo.train(model_case, model, optimizer, steps)
    return read_run(locate(None))


@pytest.fixture(scope="module")
def pretrained():
    # In float32, or with more steps, rounding would lead each processor to other weights.
    model = DEEP.new().double()
    zoo.train(DEEP, model, torch.optim.Adam(model.parameters(), 3e-2), 80)
    return model.state_dict()


def fine_tuning(state, lr):
    model = DEEP.new()
    model.load_state_dict(state)
    return DEEP, model, torch.optim.Adam(model.parameters(), lr)


def first_frozen(data):
    """The share of the run that has passed when the first layer is frozen."""
    policy = advisor.recommend(as_a_real_run(data), 300).policy
    rules = Schedule(policy, data.model, 300).resolved.rules
    return min(one.start for one in rules if one.rule.kind == "freeze") / 300


def test_fine_tuning_gets_an_early_growing_prefix_that_apply_accepts(pretrained):
    data = as_a_real_run(profiled(*fine_tuning(pretrained, 1e-5)))
    policy = advisor.recommend(data, 100).policy
    assert policy.guards.warmup == 0.03 and "pretrained" in policy.guards.reason
    assert all(rule.kind == "freeze" and rule.reason for rule in policy.rules)
    frozen = [layer for rule in policy.rules for layer in rule.layers]
    assert frozen == list(data.model.layers[: len(frozen)]) and "19" not in frozen
    assert "unverified" in policy.reason and "magnitude rule) would not pay" in policy.reason
    model_case, model, optimizer = fine_tuning(pretrained, 1e-5)
    with gradsift.apply(model, optimizer, policy, total_steps=100):
        zoo.train(model_case, model, optimizer, 100)
    skips = gradsift.load().frame("skips")
    assert (set(skips["layer"]), skips["step"].min()) == (set(frozen), 3)


@pytest.mark.parametrize("case", ["fast-moving", "fresh", "warming up"])
def test_only_settled_layers_are_frozen_within_the_usual_warm_up(case, pretrained):
    state = DEEP.new().state_dict() if case == "fresh" else pretrained
    data = profiled(*fine_tuning(state, 1e-2 if case == "fast-moving" else 1e-5))
    if case == "warming up":
        rising = [step._replace(lr=1e-5 * (step.step + 1)) for step in data.steps]
        data = dataclasses.replace(data, steps=rising)
    assert first_frozen(data) >= 0.1


def test_a_branch_is_dropped_while_it_is_quiet_and_kept_when_it_is_loud(runs_db):
    data = as_a_real_run(read_run(runs_db, 1))
    last = ZOO["pre_ln"].branches[-1]

    def rates(effect):
        graph = dataclasses.replace(data.graph, effects=data.graph.effects | {last: effect})
        rules = advisor.recommend(dataclasses.replace(data, graph=graph)).policy.rules
        return [rule.rate for rule in rules if rule.kind == "branch_drop" and last in rule.layers]

    assert (rates(0.01), rates(0.95)) == ([0.9], [])


@pytest.mark.parametrize("name", [name for name in ZOO if name not in ("gru", "lstm")])
def test_a_bolder_goal_saves_no_less_and_every_policy_applies(name):
    if name == "vit" and zoo.TRANSFORMERS_4:
        pytest.skip("The recorded timings have the module names of Transformers 5.")
    data = as_a_real_run(profiled(*zoo.start(name), probes=False))
    advice = [advisor.recommend(data, 300, goal) for goal in GOALS]
    saved = [one.policy.predicted.time_saved for one in advice]
    assert saved[0] <= saved[1] <= saved[2] and saved[0] < saved[2]
    for one, goal in zip(advice, GOALS.values(), strict=True):
        if not one.policy.rules:
            continue
        assert one.policy.predicted.time_saved >= 0.05
        [chosen] = [w for w in one.weighed if w.chosen]
        assert 0 < chosen.harm_against_control <= goal.limit
        assert {"magnitude", "fisher"} <= {w.rules for w in one.weighed}
    model_case, model, optimizer = zoo.start(name)
    with gradsift.apply(model, optimizer, advice[-1].policy, total_steps=20):
        zoo.train(model_case, model, optimizer, 20)
    skips = gradsift.load().frame("skips")
    assert set(skips["rule"]) == {rule.kind for rule in advice[-1].policy.rules}


def test_the_search_finds_what_brute_force_finds():
    data = as_a_real_run(profiled(*zoo.start("mlp")))
    shared = Estimates(data)
    harm, sets = shared.harm, shared.prefixes
    savings = (
        saved_ms([StepPlan.skipping(one) for one in sets], data.model, data.graph)
        / data.graph.step_ms
    )
    harms = harm.of_freezing(sets, TENTH)
    spans = list(itertools.pairwise([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 1]))

    def worth(depths):
        """A depth for each stretch after the warm-up. Learning falls off linearly."""
        return sum(
            2 * savings[depth] * (end - start) - ((1 - start) ** 2 - (1 - end) ** 2) * harms[depth]
            for depth, (start, end) in zip(depths, spans, strict=True)
        )

    every = itertools.combinations_with_replacement(range(len(sets)), len(spans))
    best = max(map(worth, every))
    found = Search(data.model, data.graph, shared, TENTH).best(2.0)
    assert 2 * found.saving - found.harm == pytest.approx(best) and best > 0


def drops_and_freezes(policy, data, steps):
    """For each step: the parameters inside the dropped branches, and the frozen ones."""
    inside = {branch.name: set(branch.parameters) for branch in data.model.branches}
    schedule = Schedule(policy, data.model, steps)
    plans = map(schedule.at, range(steps))
    return [([inside[name] for name in plan.dropped], plan.skipped) for plan in plans]


def test_the_less_of_a_run_is_profiled_the_fewer_branches_are_dropped(runs_db):
    data = read_run(runs_db, 1)
    dropped = []
    for total in (400, 4_000, 4_000_000):
        steps = drops_and_freezes(advisor.recommend(data, total).policy, data, 200)
        dropped.append(sum(len(branches) for branches, _ in steps))
        assert not any(branches for branches, _ in steps[120:])
    assert dropped[0] > dropped[1] > dropped[2] == 0
    unknown = advisor.recommend(data)
    assert unknown.policy.rules == advisor.recommend(data, 400).policy.rules
    assert "assumes that the profile covers 10% of the run" in unknown.verdict


def test_pretraining_counts_for_less_in_a_run_that_is_far_longer_than_its_profile(pretrained):
    data = as_a_real_run(profiled(*fine_tuning(pretrained, 1e-5)))
    near, far = (advisor.recommend(data, n).policy.predicted.time_saved for n in (300, 300_000))
    assert near > far + 0.1


def test_fresh_layers_are_frozen_late_only_if_the_rate_decays():
    decaying = as_a_real_run(
        profiled(DEEP, model := DEEP.new(), torch.optim.Adam(model.parameters()))
    )
    constant = dataclasses.replace(decaying, steps=[s._replace(lr=1e-3) for s in decaying.steps])
    late, never = (advisor.recommend(data, 300).policy for data in (decaying, constant))
    assert "cosine decay to zero" in late.rules[-1].reason and "every layer but 19" in late.reason
    assert "every layer but" not in never.reason


SCHEDULERS = {
    "cosine": (lambda o: lr_scheduler.CosineAnnealingLR(o, 900), True),
    "warm-up, then cosine": (lambda o: get_scheduler("cosine", o, 45, 900), True),
    "cosine to a tenth": (lambda o: lr_scheduler.CosineAnnealingLR(o, 900, 0.1), False),
    "a longer cosine": (lambda o: lr_scheduler.CosineAnnealingLR(o, 1200), False),
    "restarts": (lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 450), False),
    "linear": (lambda o: get_scheduler("linear", o, 45, 900), False),
    "inverse square root": (lambda o: get_scheduler("inverse_sqrt", o, 45, 900), False),
    "steps": (lambda o: lr_scheduler.StepLR(o, 40, 0.5), False),
    "constant": (lambda o: get_scheduler("constant_with_warmup", o, 45), False),
}


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_only_a_cosine_that_reaches_zero_at_the_end_is_taken_to_anneal(name, runs_db):
    build, expected = SCHEDULERS[name]
    scheduler, steps = build(torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)), []
    data = read_run(runs_db, 1)
    for step in range(900):
        steps.append(data.steps[0]._replace(step=step, lr=scheduler.get_last_lr()[0]))
        scheduler.step()
    for count in (90, 360, 900):
        assert Outlook.of(dataclasses.replace(data, steps=steps[:count]), 900).anneals == expected


def test_no_branch_is_dropped_once_it_is_frozen(runs_db):
    data = read_run(runs_db, 1)
    quiet = dataclasses.replace(data.graph, effects=dict.fromkeys(data.graph.effects, 0.05))
    trained = tuple(dataclasses.replace(p, trained=True) for p in data.model.parameters)
    slow = dataclasses.replace(ratios := data.series["update_ratio"], values=ratios.values / 1e3)
    data = dataclasses.replace(
        data,
        graph=quiet,
        model=dataclasses.replace(data.model, parameters=trained),
        series={**data.series, "update_ratio": slow},
    )
    steps = drops_and_freezes(advisor.recommend(data, 400, "fast").policy, data, 400)
    assert any(branches and frozen for branches, frozen in steps)
    assert not any(branch <= frozen for branches, frozen in steps for branch in branches)


@pytest.mark.parametrize(
    ("layers", "said"),
    [
        (1, "the first 1 of 14 layers"),
        (11, "the first 11 of 14 layers"),
        (12, "every layer but 17 and 19"),
        (13, "every layer but 19"),
    ],
)
def test_a_summary_says_how_much_is_frozen(layers, said):
    model = DEEP.new()
    described = Target(model, torch.optim.SGD(model.parameters())).describe()
    assert in_words(described, frozenset(range(2 * layers))) == said


def test_a_policy_that_its_own_cost_puts_over_the_limit_is_scaled_back_rather_than_dropped():
    data = as_a_real_run(profiled(*zoo.start("resnet")))
    free = advisor.recommend(data, 300, "fast")
    cost_ms = data.graph.reading_ms + 0.04 * data.graph.step_ms
    costly = dataclasses.replace(data, steps=[s._replace(overhead_ms=cost_ms) for s in data.steps])
    scaled = advisor.recommend(costly, 300, "fast")
    before, after = free.weighed[0], scaled.weighed[0]
    harm = before.harm_against_control * -math.log(1 - before.time_saved)
    assert harm > -math.log(1 - predict(free.policy, costly, 300))
    assert all(one.chosen and one.harm_against_control <= 1 for one in (before, after))
    assert 0.05 < after.time_saved < before.time_saved - 0.04


def test_when_nothing_pays_it_says_what_would_help_instead():
    data = as_a_real_run(profiled(*zoo.start("mlp")), backward_share=0.02)
    times = {"wall_ms": 100.0, "data_ms": 80.0, "backward_ms": 2.0, "optimizer_ms": 1.0}
    waiting = [step._replace(**times) for step in data.steps]
    policy = advisor.recommend(dataclasses.replace(data, steps=waiting)).policy
    assert (policy.rules, policy.predicted.time_saved) == ((), 0)
    assert "backward operations take 2% of a step" in policy.reason
    assert '"Waiting for data" (up to 80%)' in policy.reason


def test_thresholds_come_from_the_runs_own_norms():
    data = profiled(*zoo.start("pre_ln"), steps=41)
    frame = gradsift.load().frame("gradients").query("step >= 20")
    squares = (frame.set_index(["step", "layer"])[["grad_norm", "grad_norm_ema"]] ** 2).groupby(
        level=[0, 1]
    )
    ratios = squares.sum().eval("grad_norm / grad_norm_ema") ** 0.5
    found = advisor.report(data).thresholds
    assert [one.skips for one in found] == [(ratios < one.threshold).mean() for one in found]
    assert [one.skips for one in found] == pytest.approx([0.1, 0.2, 0.3, 0], abs=0.03)
    assert found[-1].threshold == 0.01


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda step: {}, None),
        (lambda step: {"page_faults": 40_000, "system_share": 0.3}, "40,000 page faults"),
        (lambda step: {"backward_ms": 20.0 + step.step % 2 * 60}, "from 20% to 80% of a step"),
    ],
)
def test_page_faults_and_noise_make_the_prediction_unreliable(change, expected, runs_db):
    data = as_a_real_run(read_run(runs_db, 1))
    calm = {"wall_ms": 100.0, "overhead_ms": 0.0, "page_faults": 0, "backward_ms": 60.0}
    steps = [step._replace(**calm | change(step)) for step in data.steps]
    cautions = advisor.recommend(dataclasses.replace(data, steps=steps)).cautions
    assert [expected in caution for caution in cautions] == [True] * bool(expected)


def test_an_unknown_goal(runs_db):
    with pytest.raises(gradsift.GradsiftError, match="'careful', 'balanced' or 'fast'"):
        gradsift.recommend(runs_db, goal="quick")


@pytest.mark.parametrize(
    ("options", "message"), [({"steps": 5}, "Too few steps"), ({"detail": "light"}, "no timings")]
)
def test_a_profile_that_cannot_support_a_policy_says_why(options, message):
    profiled(*zoo.start("mlp"), **options)
    with pytest.raises(gradsift.GradsiftError, match=message):
        gradsift.recommend()


def test_a_nan_gradient_is_stored_found_and_stops_any_rule():
    model_case, model, optimizer = zoo.start("pre_ln")
    with gradsift.profile(model, optimizer):
        zoo.train(model_case, model, optimizer, 3)
        model.tokens.weight.register_hook(lambda gradient: gradient * math.nan)
        zoo.train(model_case, model, optimizer, 22)
    norms = gradsift.load().frame("gradients").query("layer == 'tokens'")["grad_norm"]
    assert np.isnan(norms).tolist() == [False] * 3 + [True] * 22
    report = advisor.report(read_run(locate(None)))
    found = report.findings[0]
    assert (found.kind, found.severity, found.first_step) == ("nonfinite", "error", 3)
    assert found.layers == ("tokens",)
    assert report.policy.rules == ()


def test_a_layers_statistics_are_those_of_its_parameters_as_one_vector():
    model_case, model, optimizer = zoo.start("mlp")
    flat = nn.utils.parameters_to_vector
    with gradsift.profile(model, optimizer, detail="full"):
        before = flat(model[0].parameters()).double()
        zoo.train(model_case, model, optimizer, 1)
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
    model_case, model, _ = zoo.start("mlp")
    groups = [{"params": model[0].parameters()}, {"params": model[2:].parameters(), "lr": 0}]
    report = advisor.report(profiled(model_case, model, torch.optim.SGD(groups, 0.1)))
    assert [(s.progress, s.redundancy) for s in report.layers if s.elements] == [
        (1, 0),
        (0, 1),
        (0, 1),
    ]


def test_a_steps_parts_do_not_exceed_it_when_the_timed_steps_were_slow(runs_db):
    data = read_run(runs_db, 1)
    slow = {"wall_ms": 300.0, "backward_ms": 180.0, "unplaced_ms": 30.0}
    steps = [
        s._replace(overhead_ms=0.0, **(slow if s.backward_ms else {"wall_ms": 100.0}))
        for s in data.steps
    ]
    time = advisor.report(dataclasses.replace(data, steps=steps)).time
    assert (time.step_ms, time.backward_ms, time.unplaced_ms) == pytest.approx((100, 60, 10))


def test_a_report_works_out_the_harm_and_the_prefixes_once(runs_db, monkeypatch):
    built, listed = Mock(wraps=estimates.Harm), Mock(wraps=estimates.prefixes)
    monkeypatch.setattr(estimates, "Harm", built)
    monkeypatch.setattr(estimates, "prefixes", listed)
    assert advisor.report(read_run(runs_db, 1)).policy.rules
    assert (built.call_count, listed.call_count) == (1, 1)


def test_the_harm_of_a_simulated_run_is_the_one_that_the_search_went_by(runs_db):
    data = read_run(runs_db, 1)
    shared = Estimates(data)
    found = Candidates(data, data.graph, shared, 400).scheduled(GOALS["fast"])
    assert "branch_drop" in found.kinds
    simulated = simulate(found.policy, data, 400)
    assert shared.harm.of_run(simulated, TENTH) == pytest.approx(found.harm, rel=0.05)
    unknown = gradsift.Policy(format=1, rules=[{"kind": "highway", "k": 1}])
    assert shared.harm.of_run(simulate(unknown, data, 100), TENTH) == math.inf
