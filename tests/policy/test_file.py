import json
import re
from pathlib import Path

import pytest
import yaml

from gradsift import GradsiftError, Policy
from tests.command import cli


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


TYPED = {
    "p.yaml": """\
format: 1
rules:
  - kind: Freeze
    layers: 1.10
  - {kind: Branch-Drop, layers: [0, tête], rate: 30%}
  - kind: magnitude
    threshold: 1e-2
""",
    "p.JSON": """\
{"format": "1", "rules": [
  {"kind": "Freeze", "layers": 1.10},
  {"kind": "branch drop", "layers": [0, "tête"], "rate": "30%"},
  {"kind": "magnitude", "threshold": "0.01"}
]}
""",
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\t\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", TYPED)
def test_check_understands_a_file_however_it_was_saved(name, encoding, line_end):
    Path(name).write_bytes(TYPED[name].replace("\n", line_end).encode(encoding))
    assert json.loads(cli("check", name, "--json"))["rules"] == [
        {"kind": "freeze", "layers": ["1.10"]},
        {"kind": "branch_drop", "layers": ["0", "tête"], "rate": 0.3},
        {"kind": "magnitude", "layers": ["*"], "fill": "none", "threshold": 0.01},
    ]


def test_anchors_and_merges_mean_what_yaml_says():
    text = """---
format: !!int 1
rules:
  - &first {kind: branch_drop, layers: &late [a, !!str null], rate: 0.5}
  - &second {<<: *first, rate: 0.25, exclude: *late}
  - {layers: [b], <<: [*second, *first]}
---
"""
    assert load(text) == Policy(**next(yaml.safe_load_all(text)))


def test_the_first_merged_mapping_wins_and_an_anchor_can_be_defined_again():
    text = """format: 1
rules:
  - &a {kind: branch_drop, layers: &names [a], rate: 0.5}
  - &b {<<: *a, layers: &names [b], rate: 0.25}
  - {<<: [*a, *b], layers: *names}
"""
    last = load(text).rules[2]
    assert (last.rate, last.layers) == (0.5, ("b",))


def test_a_saved_policy_has_one_value_to_a_line_and_keeps_odd_text():
    rules = [{"kind": "freeze", "layers": ["1.10", "null", "*.tête"], "reason": "a\x85b: #c"}]
    saved = Policy(format=1, rules=rules)
    saved.save("p.yaml")
    assert Policy.load("p.yaml") == saved
    layers = "- kind: freeze\n  layers:\n  - '1.10'\n  - 'null'\n  - '*.tête'\n"
    assert layers in Path("p.yaml").read_text("utf-8")


@pytest.mark.parametrize(
    "tagged",
    [
        "!!python/object/apply:os.mkdir [made]",
        "!!python/name:os.getcwd ''",
        "!!binary eA==",
        "!!set {a}",
        "!!timestamp 2020-01-02",
        "!head",
    ],
)
def test_yaml_builds_no_object(tagged):
    with pytest.raises(
        GradsiftError, match=f"line 3: the tag '{tagged.split()[0]}' is not allowed"
    ):
        load(f"format: 1\nrules: []\nreason: {tagged}")
    assert not Path("made").exists()


MISTAKES = [
    ("rate: 0,3", "rule 2, rate: '0,3' is not a number; a point, not a comma, marks decimals"),
    ("rate: 2,5%", "so write 2.5%"),
    ("rate: 0, 3", "so write 0.3"),
    ("rate: 30", "rule 2, rate: 30 is not between 0 and 1 .* write 30%"),
    ("rate: .nan", "rule 2, rate: '.nan' is not a number; write it like 0.3"),
    ("rate: NaN", "rule 2, rate: 'NaN' is not a usable number; write it like 0.3"),
    ("rate: ", "rule 2, rate: must be a number"),
    ("rat: 0.3", r"rule 2: unknown key 'rat' \(did you mean 'rate'\?\)"),
    ("layers: b", "the key 'layers' is given twice; keep one"),
    ("after: 1,000,000", "rule 2, after: .* as in 1000000"),
    ("exclude: 0,1", "rule 2, exclude: .* in brackets"),
]


@pytest.mark.parametrize(
    "rule", ["{kind: branch_drop, layers: a,\n   @}", "kind: branch_drop\n  layers: a\n  @"]
)
@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_check_gives_the_line_of_a_mistake_and_its_fix(rule, mistake, message):
    text = f"format: 1\nrules:\n- kind: freeze\n- {rule.replace('@', mistake)}"
    Path("p.yaml").write_text(text)
    said = cli("check", "p.yaml", fails=True)
    assert re.search(rf"(?s)^gradsift: p.yaml.*line {len(text.splitlines())}\b.*({message})", said)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ('"rate": 0,3', "line 2: .* marks decimals"),
        ('"rate": 30%', 'line 2: .* "30%"'),
        ("“rate”: 0.3", "line 2: .* curly quotes"),
        ('"rate": 0.3,', "line 2: .* Check the commas"),
        ('"rate": 30', "rule 1, rate: .* write 30%"),
        ('"rate": NaN', "rule 1, rate: 'NaN' is not a usable number"),
        ('"rate": true', "rule 1, rate: must be a number"),
        ('"rat": 0.3', "rule 1: .*did you mean 'rate'"),
        ('"rate": 0.3, "rate": 0.4', "rule 1: the key 'rate' is given twice"),
        ('"rate": 0.3, "layers": true', "rule 1, layers: must be a list of layer names"),
        (r'"rate": 0.3, "reason": "\ud83d"', "rule 1, reason: has half of"),
        (r'"rate": 0.3, "layers": "\ud83d"', "rule 1, layers: has half of"),
    ],
)
def test_check_places_a_mistake_in_json(mistake, message):
    text = f'{{"format": 1, "rules": [\n{{"kind": "branch_drop", {mistake}}}]}}'
    Path("p.json").write_bytes(text.encode())
    assert re.search(f"(?s)^gradsift: p.json.*{message}", cli("check", "p.json", fails=True))


def test_another_encoding_is_not_guessed():
    with pytest.raises(GradsiftError, match=r"policy\.yaml, line 5: .*Save it as UTF-8"):
        load(TYPED["p.yaml"], encoding="cp1252")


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
        ("format: 1\nrules: []\nreason: a: b", "line 3.*text that has a colon in quotes"),
        ("format: 1\nrules:\n\t- kind: freeze", "line 3.*not tabs"),
        ("format: 1\nreason: é\x1b[0m\nrules: []", "line 2.*control character U.001B"),
        ("format: 1\nrules: []\n---\nformat: 1", "line 4.*second document"),
        ("format: 1\nrules: [{{kind: freeze}}]", "line 2.*check the braces"),
        (_with_rule("<<: freeze"), "alias of a mapping"),
        (_with_rule("knid: freeze"), "did you mean 'kind'"),
        (_with_rule("kind: branch_drop, rate:0.3"), "space after the colon"),
        (_with_rule("kind: freeze, layers: [*norm]"), "in quotes"),
        (
            "format: 1\nrules:\n- {kind: highway, k: 1}\n- {kind: branch_drop, rate: 1}",
            "line 4: rules 1 and 2",
        ),
        ("format: 1\nrule: []", "did you mean 'rules'"),
        ("format: 1\nrules: [freeze]", "rule 1: needs a kind"),
        (_with_rule("kind: freze"), "did you mean 'freeze'"),
        (_with_rule("kind: prune"), "knows rows, freeze, branch_drop"),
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
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_file_names_itself_the_cause_and_the_fix(text, message):
    with pytest.raises(GradsiftError, match=message) as caught:
        load(text)
    assert str(caught.value).startswith("policy.yaml")


def test_a_policy_made_in_python_is_refused_in_the_same_words():
    with pytest.raises(GradsiftError, match=r"rule 1, rate: .* write 30%"):
        Policy(format=1, rules=[{"kind": "branch_drop", "rate": 30}])
    with pytest.raises(GradsiftError, match="not a path"):
        Policy.load(None)


def test_saving_keeps_a_files_link_and_its_mode(policy):
    Path("real.yaml").touch(0o600)
    Path("link.yaml").symlink_to("real.yaml")
    policy().save("link.yaml")
    assert Policy.load("real.yaml") == policy()
    assert Path("real.yaml").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "message"), [("runs.db", "ends in .yaml"), ("no/p.yaml", "folder")]
)
def test_saving_to_a_wrong_place_writes_nothing(name, message, tmp_path, policy):
    with pytest.raises(GradsiftError, match=message):
        policy().save(name)
    assert list(tmp_path.iterdir()) == []
