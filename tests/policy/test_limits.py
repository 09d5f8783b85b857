"""Each limit lets the largest real policy through, and stops a larger one wherever it comes in."""

import json
from pathlib import Path

import pytest

from gradsift import GradsiftError, Policy
from gradsift.policy import Schedule
from gradsift.policy.names import covers
from gradsift.records import Model, Parameter
from tests.command import cli


def freezing(*lists):
    return {"format": 1, "rules": [{"kind": "freeze", "layers": names} for names in lists]}


def numbered(pattern, count):
    return [pattern.format(number) for number in range(count)]


def chained(first, later, count):
    """Each anchor is made of the one before."""
    lines = (f"a{n}: &a{n} {later.replace('@', f'*a{n - 1}')}" for n in range(1, count))
    return "\n".join([f"a0: &a0 {first}", *lines])


@pytest.mark.parametrize("name", ["p.yaml", "p.json"])
def test_a_policy_that_names_every_tensor_of_a_huge_model_loads(name):
    names = numbered("model.language_model.layers.{}.mlp.experts.gate_proj.weight", 10_000)
    Policy(**freezing(*(names[start::300] for start in range(300)))).save(name)
    assert {layer for rule in Policy.load(name).rules for layer in rule.layers} == set(names)


@pytest.mark.parametrize(
    ("make", "most", "message"),
    [
        (lambda n: freezing(*numbered("{}", n)), 1000, "over 1000 rules"),
        (lambda n: freezing(numbered("{}", n - 1), "head"), 20_000, "over 20000 layer names"),
        (lambda n: freezing(numbered("*.{}", n - 1), "*"), 1000, r"over 1000 names with a \*"),
        (lambda n: freezing("x" * n), 500, "over 500 characters"),
    ],
)
def test_the_limits_on_rules_and_names_hold_in_files_and_in_python(make, most, message):
    Path("p.json").write_text(json.dumps(make(most)))
    assert Policy.load("p.json") == Policy(**make(most))
    Path("p.json").write_text(json.dumps(make(most + 1)))
    for read in (lambda: Policy.load("p.json"), lambda: Policy(**make(most + 1))):
        with pytest.raises(GradsiftError, match=message):
            read()


OVER_A_LIMIT = {
    "large.yaml": ("#" * 1_000_001, "over 1 MB"),
    "deep.yaml": ("rules: " + "[" * 20 + "]" * 20, "over 20 levels"),
    "deep.json": ('{"rules": ' + "[" * 20 + "]" * 20 + "}", "over 20 levels"),
    "endless.yaml": ("[" * 900_000, "over 20 levels"),
    "endless.json": ("[" * 900_000, "over 20 levels"),
    "dashes.yaml": ("- " * 400_000, "over 20 levels"),
    "lists.yaml": (chained("x", "[@, @, @, @, @, @, @, @, @, @]", 15), "aliases written out"),
    "merges.yaml": (chained("{a: b}", "{<<: [@, @, @, @, @, @, @, @]}", 9), "aliases written out"),
    "texts.yaml": (chained("x" * 400_000, "[@, @]", 2), "aliases written out"),
    "chain.yaml": (chained("x", "[@]", 900), "over 20 levels"),
    "loop.yaml": ("rules: &rules [*rules]", "needs an anchor before it"),
    "alias.yaml": ("rules: *" + "x" * 900_000, "needs an anchor before it"),
    "keys.json": (json.dumps(dict.fromkeys(numbered("k{}", 50_000))), "and more"),
    "long.yaml": ("format: 1\nrules: [{kind: " + "x" * 900_000 + "}]", "unknown kind"),
    "digits.yaml": (f"format: {'9' * 9000}\nrules: []\nguards: {{ramp: {'9' * 9000}}}", "usable"),
}


@pytest.mark.parametrize("name", OVER_A_LIMIT)
def test_a_file_over_a_limit_gets_a_short_message(name):
    text, message = OVER_A_LIMIT[name]
    Path(name).write_text(text)
    said = cli("check", name, fails=True)
    assert name in said and message in said and len(said) < 2000


def test_a_policy_that_could_not_be_loaded_is_not_saved():
    with pytest.raises(GradsiftError, match="over 1 MB"):
        Policy(format=1, rules=(), reason="x" * 1_000_000).save("p.json")
    assert not Path("p.json").exists()


def test_many_stars_in_one_name_are_matched():
    # A matcher that backtracks would not finish this in years.
    assert not covers(["*a" * 100 + "*b"], ["a" * 400])
    assert covers(["*a" * 100 + "*b"], ["a" * 400 + "b"])


def test_a_policy_for_another_model_lists_only_its_first_unknown_layers():
    layers = tuple(numbered("blocks.{}", 100))
    parameters = tuple(Parameter(f"{layer}.weight", 4, trainable=True) for layer in layers)
    model = Model(name="Net", parameters=parameters, modules=("", *layers), layers=layers)
    with pytest.raises(GradsiftError, match="and more") as caught:
        Schedule(Policy(**freezing(numbered("h.{}", 20_000))), model, 100)
    assert str(caught.value).count("no layer is named") == 10
