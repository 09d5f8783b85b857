from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gradsift import GradsiftError, Policy


def load(text, name="policy.yaml", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return Policy.load(name)


def rule(text):
    return load(f"format: 1\nguards: {{warmup: 0}}\nrules: [{{{text}}}]").rules[0]


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("after: 500", "after", 500),
        ("after: 1e3", "after", 1000),
        ("after: 40%", "after", 0.4),
        ("after: 0.4", "after", 0.4),
        ("until: 1.0", "until", 1.0),
        ("until: 1%", "until", 0.01),
        ("layers: stem", "layers", ("stem",)),
        ("layers: [0, 1.10, on]", "layers", ("0", "1.10", "on")),
        ("reason: why", "layers", ("*",)),
    ],
)
def test_values_mean_what_was_typed(text, key, expected):
    found = getattr(rule(f"kind: Freeze, {text}"), key)
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize("rate", ["0.01", "1e-2", '"0.01"', "1%", "1 %", ".01"])
def test_a_rate_can_be_spelt_in_many_ways(rate):
    assert rule(f"kind: branch_drop, rate: {rate}").rate == 0.01


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["p.yaml", "p.JSON"])
def test_files_saved_on_windows_load(name, encoding):
    text = '{"format": 1,\r\n "rules": [{"kind": "freeze", "layers": ["tête"]}]}\r\n'
    assert load(text, name, encoding).rules[0].layers == ("tête",)


def _with_rule(text):
    return f"format: 1\nrules: [{{{text}}}]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a policy"),
        ("rules: []", "format: is missing"),
        ("```yaml\nformat: 1\n```", "Remove the ``` lines"),
        ("format:\xa01\nrules: []", "no-break spaces"),
        ("format: 1", "rules: is missing"),
        ("format: 1\nrules:", r"write \[\] for none"),
        ("format: 2\nnew: 1", "newer gradsift"),
        ("format: 1\nrules: []\nrules: []", "line 3.*given twice"),
        ("format: 1\nrules: [\n", "line 3.*not valid YAML"),
        ("format: 1\nrules: !!python/object/apply:os.getcwd []", "line 2.*not valid YAML"),
        ("format: 1\nrule: []", "did you mean 'rules'"),
        ("format: 1\nrules: [freeze]", "rule 1: needs a kind"),
        ("[" * 5000, "nested too deeply"),
        ("#" * 1_000_001, "too large"),
        (_with_rule("kind: freze"), "did you mean 'freeze'"),
        (_with_rule("kind: prune"), "knows freeze, periodic"),
        (_with_rule("kind: periodic"), "skip_every: is missing"),
        (_with_rule("kind: periodic, skip_every: 1"), "2 or more"),
        (_with_rule("kind: periodic, skip_every: 3.5"), "whole number"),
        (_with_rule("kind: periodic, skip_every: 2"), "min_gap guard of 3"),
        (_with_rule("kind: periodic, skip_every: 3, fill: zero"), "must be none or stale"),
        (_with_rule("kind: freeze, fill: stale"), "unknown key 'fill'"),
        (_with_rule("kind: magnitude, threshold: 0"), "not above 0"),
        (_with_rule("kind: fisher, fraction: 20, update_every: 3"), "write 20%"),
        (_with_rule("kind: periodic, skip_every: 2, after: 5%"), "(?s)warmup guard.*min_gap guard"),
        (_with_rule("kind: magnitude, threshold: 1") + "\nguards: {max_skipped: 0}", "max_skipped"),
        ("format: 1\nrules: []\nguards: {backoff: maybe}", "must be true or false"),
        (_with_rule("kind: freeze, layers: [*.norm]"), "in quotes"),
        (_with_rule("kind: freeze, layers: []"), "layers is empty"),
        (_with_rule("kind: freeze, after: 1"), "rule 1, after: 1 could be step 1 or the whole run"),
        (_with_rule("kind: freeze, after: 2.5"), "is it 2.5%"),
        (_with_rule("kind: freeze, after: -3"), "negative"),
        (_with_rule("kind: freeze, after: 5%"), "inside the warmup guard"),
        (_with_rule("kind: freeze, after: 50%, until: 20%"), "never acts"),
        (_with_rule("kind: branch_drop"), "rule 1, rate: is missing"),
        (_with_rule("kind: branch_drop, rate: 30"), "write 30%"),
        (_with_rule("kind: branch_drop, rate: '0,3'"), "not a comma"),
        (_with_rule("kind: branch_drop, rate: nan"), "not a usable number"),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_file_names_itself_the_cause_and_the_fix(text, message):
    with pytest.raises(GradsiftError, match=message) as caught:
        load(text)
    assert str(caught.value).startswith("policy.yaml")


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 1,\n}', "line 2"), ('{"a": 1, "a": 1}', "given twice")]
)
def test_malformed_json(text, message):
    with pytest.raises(GradsiftError, match=message):
        load(text, "policy.json")


names = st.text(st.characters(exclude_categories=["C", "Z"]), min_size=1, max_size=12)
points = st.integers(2, 10**9) | st.floats(0.0, 1.0)
common = {"layers": st.lists(names, min_size=1, max_size=5), "exclude": st.lists(names, max_size=2)}
optional = {"after": points, "reason": st.text(st.characters(codec="utf-8"), max_size=80)}
rules = st.fixed_dictionaries({"kind": st.just("freeze"), **common}, optional=optional) | (
    st.fixed_dictionaries({"kind": st.just("branch_drop"), "rate": st.floats(0, 1), **common})
)
fill = {"fill": st.sampled_from(["none", "stale"])}
for kind, keys in {
    "periodic": {"skip_every": st.integers(3, 999)},
    "magnitude": {"threshold": st.floats(1e-12, 1e3)},
    "fisher": {"fraction": st.floats(0, 1), "update_every": st.integers(2, 999)},
}.items():
    rules |= st.fixed_dictionaries({"kind": st.just(kind), **common, **keys}, optional=fill)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rules=st.lists(rules, max_size=3), ramp=points, name=st.sampled_from(["p.yaml", "p.json"]))
def test_a_saved_policy_loads_as_it_was(rules, ramp, name):
    policy = Policy(format=1, rules=rules, guards={"warmup": 0.0, "ramp": ramp, "backoff": False})
    policy.save(name)
    assert repr(Policy.load(name)) == repr(policy)


@pytest.mark.parametrize(
    ("name", "message"), [("runs.db", "ends in .yaml"), ("no/p.yaml", "folder")]
)
def test_saving_to_a_wrong_place_writes_nothing(name, message, tmp_path, policy):
    with pytest.raises(GradsiftError, match=message):
        policy().save(name)
    assert list(tmp_path.iterdir()) == []
