import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradsift import GradsiftError, Policy
from gradsift.policy import Schedule, StepPlan
from gradsift.policy.names import covers, shortest
from tests.policy.toy_run import LAYERS, MODEL, simulate


@pytest.mark.parametrize(
    ("pattern", "covered"),
    [
        ("blocks.1", LAYERS[1:3]),
        ("blocks.1*", LAYERS[1:5]),
        ("blocks.*.up", LAYERS[1:4:2]),
        ("*", LAYERS),
        ("*.up", ()),
        ("ste", ()),
        ("st.m", ()),
    ],
)
def test_a_star_stays_in_its_segment_and_a_name_covers_all_below_it(pattern, covered):
    assert tuple(layer for layer in LAYERS if covers([pattern], [layer])) == covered


@given(st.sets(st.sampled_from(LAYERS)))
def test_the_shortest_names_cover_exactly_the_chosen(chosen):
    names = shortest(sorted(chosen), set(LAYERS) - chosen)
    assert {layer for layer in LAYERS if covers(names, [layer])} == chosen
    assert ("blocks" in names) == chosen.issuperset(LAYERS[1:5])


@given(warmup=st.integers(0, 99), total=st.integers(1, 300))
def test_nothing_is_skipped_before_the_warmup_and_all_is_after_it(warmup, total):
    rules = [{"kind": "freeze", "layers": "stem"}, {"kind": "branch_drop", "rate": 1}]
    policy = Policy(format=1, rules=rules, guards={"warmup": f"{warmup}%", "ramp": 0})
    schedule = Schedule(policy, MODEL, total)
    idle = [schedule.at(step) == StepPlan(held_by=frozenset(["warmup"])) for step in range(total)]
    assert idle == sorted(idle, reverse=True)
    assert abs(sum(idle) - warmup * total / 100) <= 0.5


def test_rates_rise_over_the_ramp_and_the_last_matching_rule_wins(policy):
    chosen = policy(
        {"kind": "branch_drop", "rate": 0.8},
        {"kind": "branch_drop", "rate": 0.2, "layers": "blocks.10"},
        warmup="20%",
        ramp="40%",
    )
    schedule = Schedule(chosen, MODEL, 10_000)
    for branch, rate in (("blocks.1.down", 0.8), ("blocks.10.down", 0.2)):
        spans = [range(start, start + 2000) for start in range(0, 10_000, 2000)]
        rates = [sum(branch in schedule.at(step).dropped for step in span) / 2000 for span in spans]
        assert rates == pytest.approx([0, rate / 4, 3 * rate / 4, rate, rate], abs=0.03)


def test_the_seed_fixes_the_draws(policy):
    def draws(seed):
        schedule = Schedule(policy({"kind": "branch_drop", "rate": 0.5}, seed=seed), MODEL, 40)
        return [schedule.at(step) for step in range(40)]

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize(
    ("rules", "caution"),
    [
        ([{"after": 5}], "warmup guard holds rule 1 back until step 10"),
        ([{"after": 500}], "Rule 1 never acts"),
        ([{"after": 20}, {"after": 30}], "Rule 1 does nothing"),
    ],
)
def test_a_rule_that_does_less_than_it_says_is_pointed_out(rules, caution, policy):
    chosen = policy(*({"kind": "freeze", "layers": "stem"} | r for r in rules), warmup="10%")
    [found] = Schedule(chosen, MODEL, 100).resolved.cautions()
    assert caution in found


def steps_of(plans, number):
    return [step for step, plan in enumerate(plans) if number in plan.skipped]


def test_periodic_skips_one_step_in_each_period_and_max_skipped_keeps_the_first_layers(policy):
    plans = simulate(
        policy({"kind": "periodic", "skip_every": 4}, max_skipped=0.4), np.ones((12, 6))
    )
    assert [steps_of(plans, number) for number in (0, 1, 2)] == [[3, 7, 11], [3, 7, 11], []]
    assert [plan.held_by for plan in plans[2:4]] == [set(), {"max_skipped"}]


@pytest.mark.parametrize(
    ("min_gap", "expected"), [(1, [6, 7, 8, 9, 11, 12, 13, 14]), (3, [6, 9, 12])]
)
def test_magnitude_skips_a_quiet_layer_and_measures_it_again(min_gap, expected, policy):
    norms = np.ones((20, 6))
    norms[5:13, 1] = 0.1
    plans = simulate(policy({"kind": "magnitude", "threshold": 0.5}, min_gap=min_gap), norms)
    assert steps_of(plans, 1) == expected
    assert {number for plan in plans for number in plan.skipped} == {1}
    assert any("min_gap" in plan.held_by for plan in plans) == (min_gap == 3)


@pytest.mark.parametrize("broken", [math.nan, math.inf])
def test_a_norm_that_is_not_finite_is_not_a_small_one(broken, policy):
    norms = np.ones((8, 6))
    norms[3] = broken
    assert not any(
        p.skipped for p in simulate(policy({"kind": "magnitude", "threshold": 0.5}), norms)
    )


def test_fisher_skips_the_layers_with_least_information_for_each_element(policy):
    sizes = [4, 400, 4, 4, 4, 4]
    parameters = [
        dataclasses.replace(p, size=n) for p, n in zip(MODEL.parameters, sizes, strict=True)
    ]
    norms = np.tile([3.0, 5.0, 3.0, 1.0, 3.0, 3.0], (150, 1))
    norms[30:, 3] = 9.0
    norms[30:, 4] = 0.1
    chosen = policy({"kind": "fisher", "fraction": 0.34, "update_every": 3}, min_gap=3)
    plans = simulate(chosen, norms, dataclasses.replace(MODEL, parameters=tuple(parameters)))
    assert [plan.skipped for plan in plans[:4]] == [set(), {1, 3}, {1, 3}, set()]
    assert plans[-1].skipped == {1, 4}


def test_fill_gives_way_to_freeze_to_a_dropped_branch_and_to_a_rule_without_it(policy):
    chosen = policy(
        {"kind": "periodic", "skip_every": 2, "fill": "stale", "exclude": "head"},
        {"kind": "freeze", "layers": "stem"},
        {"kind": "branch_drop", "layers": "blocks.1", "rate": 1},
        {"kind": "fisher", "layers": "blocks.10.up", "fraction": 1, "update_every": 2},
    )
    plan = simulate(chosen, np.ones((2, 6)))[1]
    assert (plan.skipped, plan.stale) == ({0, 1, 2, 3, 4}, {4})


def test_the_ramp_thins_intermittent_skips_and_says_so(policy):
    chosen = policy({"kind": "periodic", "layers": "stem", "skip_every": 2}, ramp="100%")
    plans = simulate(chosen, np.ones((4000, 6)))
    halves = [len(steps_of(plans[start : start + 2000], 0)) / 1000 for start in (0, 2000)]
    assert halves == pytest.approx([0.25, 0.75], abs=0.04)
    assert all(bool(plan.skipped) != ("ramp" in plan.held_by) for plan in plans[1::2])


def test_a_layer_that_the_loss_does_not_reach_does_not_count_as_training(policy):
    unused = dataclasses.replace(MODEL.parameters[-1], unused=True)
    model = dataclasses.replace(MODEL, parameters=(*MODEL.parameters[:-1], unused))
    with pytest.raises(GradsiftError, match="nothing would train"):
        Schedule(policy({"kind": "freeze", "exclude": "head"}), model, 2)
    assert 4 not in Schedule(policy({"kind": "periodic", "skip_every": 2}), model, 2).at(1).skipped


@settings(max_examples=15)
@given(points=st.lists(st.integers(2, 30), min_size=6, max_size=6), rate=st.sampled_from([0.5, 1]))
def test_a_reused_plan_is_the_one_that_a_new_schedule_gives(points, rate):
    warmup, ramp, start, length, later, span = points
    rules = [
        {"kind": "freeze", "layers": "stem", "until": warmup + length},
        {
            "kind": "branch_drop",
            "rate": rate,
            "after": warmup + start,
            "until": warmup + start + span,
        },
        {"kind": "freeze", "layers": "blocks.1", "after": warmup + later},
    ]
    policy = Policy(format=1, rules=rules, guards={"warmup": warmup, "ramp": ramp})
    schedule = Schedule(policy, MODEL, 100)
    for step in (*range(95), 3):
        assert schedule.at(step) == Schedule(policy, MODEL, 100).at(step)
