import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradsift import Policy
from gradsift.policy import Schedule, Skipped
from gradsift.policy.names import covers, shortest
from gradsift.records import Branch, Model, Parameter

LAYERS = ("stem", "blocks.1.up", "blocks.1.down", "blocks.10.up", "blocks.10.down", "head")
MODEL = Model(
    name="Net",
    parameters=tuple(Parameter(f"{layer}.weight", 4, trainable=True) for layer in LAYERS),
    modules=("", "blocks", "blocks.1", "blocks.10", *LAYERS),
    layers=LAYERS,
    branches=(Branch("blocks.1.down", (1, 2)), Branch("blocks.10.down", (3, 4))),
)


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
    idle = [schedule.at(step) == Skipped() for step in range(total)]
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
    [found] = Schedule(chosen, MODEL, 100).cautions()
    assert caution in found
