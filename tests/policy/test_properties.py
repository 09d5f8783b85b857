"""What must hold for any policy: it survives its file, and its schedule keeps to its guards."""

import fnmatch
import itertools

import numpy as np
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from gradsift import GradsiftError, Policy
from gradsift.policy import Schedule, SkipParameters
from gradsift.policy.names import covers
from tests.policy.toy_run import LAYERS, MODEL, simulate

shares = st.floats(0, 1)
fills = st.sampled_from(["none", "stale"])
KEYS = {
    "freeze": {},
    "periodic": {"skip_every": st.integers(4, 6), "fill": fills},
    "magnitude": {"threshold": st.floats(1e-12, 3) | st.just(2.0), "fill": fills},
    "fisher": {"fraction": shares, "update_every": st.integers(2, 5), "fill": fills},
    "branch_drop": {"rate": shares},
    "highway": {"k": st.integers(0, 32) | st.just("exact"), "gamma": shares},
}


def rules(kinds, **optional):
    def of_kind(kind):
        return st.fixed_dictionaries({"kind": st.just(kind), **KEYS[kind]}, optional=optional)

    return st.one_of(map(of_kind, kinds))


# What YAML would otherwise read as a number, a date, nothing, or its own syntax.
AWKWARD = ["0", "1.10", "007", "1e3", "0x1F", "1_0", "1:30", "2020-01-02", "on", "No", "null", "~"]
AWKWARD += ["*", "*.a", "&a", "!a", "<<", "=", "a: b", "a #b", "a,b", "[a]", "{a}", "- a", "?", "'"]
texts = st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8"), max_size=60)
names = st.lists(texts.filter(str.strip), min_size=1, max_size=5)
points = st.integers(2, 10**9) | shares


@st.composite
def policies(draw):
    common = {"layers": names, "exclude": names, "after": points, "until": points, "reason": texts}
    chosen = draw(st.lists(rules(KEYS, **common), max_size=4))
    for rule in chosen:
        if rule["kind"] == "highway" and draw(st.booleans()):
            rule |= {"min_cosine": draw(shares), "max_k": draw(st.none() | st.integers(32, 99))}
    guards = {"ramp": points, "min_gap": st.integers(1, 4), "min_density": shares, "reason": texts}
    guards |= {"max_skipped": st.floats(0.01, 1), "backoff": st.booleans()}
    rest = {
        "seed": st.integers(),
        "reason": texts,
        "guards": st.fixed_dictionaries({"warmup": st.sampled_from([0, 0.0])}, optional=guards),
        "predicted": st.fixed_dictionaries({"time_saved": shares}),
        "source": st.fixed_dictionaries({}, optional={"run": st.integers(1), "model": texts}),
    }
    try:
        return Policy(format=1, rules=chosen, **draw(st.fixed_dictionaries({}, optional=rest)))
    except GradsiftError:  # Such as an `until` before its `after`.
        assume(False)


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(policies())
@example(Policy(format=1, rules=[{"kind": "freeze", "layers": AWKWARD}], guards={"ramp": 5e-324}))
@example(Policy(format=1, rules=(), reason="a\x85b"))
def test_a_saved_policy_loads_as_it_was(policy):
    for name in ("p.yaml", "p.json"):
        policy.save(name)
        assert repr(Policy.load(name)) == repr(policy)  # `==` takes step 0 for a share of 0.0.


def dotted(letters):
    return st.lists(st.text(letters, min_size=1, max_size=5), min_size=1, max_size=3)


@settings(max_examples=300)
@given(st.lists(dotted("ab**"), max_size=2), dotted("ab"))
def test_names_match_as_a_shell_would_match_each_segment(patterns, name):
    expected = any(
        len(pattern) <= len(name) and all(map(fnmatch.fnmatchcase, name, pattern))
        for pattern in patterns
    )
    assert covers(map(".".join, patterns), [".".join(name)]) == expected


STEPS = 60
some_layers = st.lists(st.sampled_from(["*", "blocks", "blocks.1", "blocks.*.down"]), min_size=1)
skipping = st.lists(
    rules(
        [kind for kind in KEYS if kind != "highway"],
        layers=some_layers,
        exclude=st.lists(st.sampled_from(LAYERS), max_size=2),
        after=st.integers(2, 30),
        until=st.integers(31, STEPS),
    ),
    min_size=1,
    max_size=5,
)


@settings(max_examples=150)
@given(
    chosen=skipping,
    warmup=st.integers(0, 40),
    ramp=st.integers(0, 50),
    min_gap=st.integers(1, 4),
    most=st.floats(0.01, 1),
    seed=st.integers(0, 99),
)
def test_no_mix_of_rules_breaks_a_guard(chosen, warmup, ramp, min_gap, most, seed):
    # A rule's start is a step and the warm-up a share, so only the schedule can keep them apart.
    guards = {"warmup": f"{warmup}%", "ramp": f"{ramp}%", "min_gap": min_gap, "max_skipped": most}
    chosen = [rule | {"exclude": "head"} if rule["kind"] == "freeze" else rule for rule in chosen]
    policy = Policy(format=1, rules=chosen, guards=guards, seed=seed)
    plans = simulate(policy, np.random.default_rng(seed).lognormal(size=(STEPS, len(LAYERS))))

    def skipped(plan, *kinds):
        return {n for one in plan.of(SkipParameters) if one.kind in kinds for n in one.parameters}

    sizes = [parameter.size for parameter in MODEL.parameters]
    for step, plan in enumerate(plans):
        assert step + 1 > STEPS * warmup / 100 or not (plan.skipped or plan.dropped)
        limited = plan.skipped - skipped(plan, "freeze")
        assert sum(sizes[number] for number in limited) <= most * sum(sizes) + 1e-9
        gone = plan.skipped.union(*(b.parameters for b in MODEL.branches if b.name in plan.dropped))
        assert len(gone) < len(sizes)
        assert step < STEPS * (warmup + ramp) / 100 + 1 or "ramp" not in plan.held_by
    for number in range(len(sizes)):
        steps = [n for n, p in enumerate(plans) if number in skipped(p, "periodic", "magnitude")]
        assert all(later - earlier >= min_gap for earlier, later in itertools.pairwise(steps))


@settings(max_examples=15)
@given(rate=st.floats(0.3, 1), warmup=st.integers(2, 30), ramp=st.integers(2, 30))
def test_over_many_seeds_a_skip_is_as_likely_as_the_ramp_says(rate, warmup, ramp):
    chosen = [
        {"kind": "branch_drop", "rate": rate},
        {"kind": "periodic", "layers": "stem", "skip_every": 3},
    ]
    guards = {"warmup": warmup, "ramp": ramp}
    schedules = [
        Schedule(Policy(format=1, rules=chosen, guards=guards, seed=seed), MODEL, 100)
        for seed in range(150)
    ]
    for step in range(2, warmup + ramp + 6, 6):
        plans = [schedule.at(step) for schedule in schedules]
        chance = np.clip((step + 1 - warmup) / ramp, 0, 1)
        # Four standard errors of 150 draws.
        assert abs(np.mean([bool(plan.skipped) for plan in plans]) - chance) < 0.17
        assert abs(np.mean([len(plan.dropped) / 2 for plan in plans]) - chance * rate) < 0.17
