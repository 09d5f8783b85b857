"""The `highway` rule in a policy: its keys, the guards, and a k that rises."""

import io
import warnings

import pytest
import torch

import gradsift
from gradsift.policy.schema import from_text, to_text
from tests import zoo


def read(rule, more=""):
    return from_text(f"format: 1\nrules:\n- {{kind: highway, {rule}}}\n{more}", "yaml", "p.yaml")


def highway_steps():
    return gradsift.load().frame("skips").query("rule == 'highway'").step.unique().tolist()


@pytest.mark.parametrize(("text", "k"), [("k: Exact", "exact"), ("k: '4'", 4), ("k: 0", 0)])
def test_k_as_people_type_it(text, k):
    policy = read(f"{text}, gamma: 20%")
    assert (policy.rules[0].k, policy.rules[0].gamma) == (k, 0.2)
    for syntax in ("yaml", "json"):
        assert from_text(to_text(policy, syntax), syntax, "again") == policy


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("gamma: 0", "", "k: is missing"),
        ("k: -1", "", "or exact"),
        ("k: 2.5", "", "or exact"),
        ("k: true", "", "or exact"),
        ("k: 2, gamma: 1.5", "", "between 0 and 1"),
        ("k: 2, max_k: 8", "", "needs min_cosine"),
        ("k: 4, min_cosine: 0.9, max_k: 2", "", "max_k is under k"),
        ("k: 2, after: 5%", "", "warmup guard"),
        ("k: 2", "- {kind: branch_drop, layers: [blocks.1], rate: 0.5}", "same layers"),
    ],
)
def test_mistakes_in_the_file(text, more, message):
    with pytest.raises(gradsift.GradsiftError, match=message):
        read(text, more)


@pytest.mark.parametrize(
    ("name", "rules", "message"),
    [
        ("mlp", [{"k": 2}], "none was found"),
        ("gru", [{"k": 2, "layers": "head"}], "the nearest are rnn"),
        ("pre_ln", [{"k": 2, "layers": "blocks.0"}, {"k": 3, "layers": "blocks.1"}], "one rule"),
        (
            "pre_ln",
            [{"k": 2, "exclude": "blocks.0"}, {"kind": "branch_drop", "rate": 0.5}],
            "same layers",
        ),
    ],
)
def test_a_rule_that_does_not_fit_is_refused_before_any_update(policy, name, rules, message):
    case, model, optimizer = zoo.start(name)
    chosen = policy(*({"kind": "highway"} | rule for rule in rules))
    with pytest.raises(gradsift.GradsiftError, match=message):
        gradsift.apply(model, optimizer, chosen)
        zoo.train(case, model, optimizer, 1)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("rule", "total_steps", "steps"),
    [("k: 2, until: 50%", 10, [1, 2, 3, 4]), ("k: exact", None, [0, 1, 2, 3, 4, 5])],
)
def test_the_warmup_holds_a_truncated_gradient_back_and_not_an_exact_one(rule, total_steps, steps):
    case, model, optimizer = zoo.start("gru")
    with gradsift.apply(model, optimizer, read(rule), total_steps=total_steps):
        zoo.train(case, model, optimizer, 6)
    assert highway_steps() == steps


def test_backoff_ends_a_truncated_gradient_and_not_an_exact_one(policy):
    def train(k):
        case, model, optimizer = zoo.start("gru")
        with gradsift.apply(model, optimizer, policy({"kind": "highway", "k": k})):
            for step in range(13):
                optimizer.zero_grad()
                (case.loss(model) * 1000 ** (step == 10)).backward()
                optimizer.step()
        return len(highway_steps())

    assert train("exact") == 13
    with pytest.warns(gradsift.GradsiftWarning, match="backoff"):
        assert train(1) == 11


def test_it_works_beside_a_frozen_prefix(policy):
    def weights(*more):
        case, model, optimizer = zoo.start("gru")
        with gradsift.apply(model, optimizer, policy({"kind": "freeze", "layers": "embed"}, *more)):
            zoo.train(case, model.double(), optimizer, 4)
        return model.state_dict()

    torch.testing.assert_close(weights({"kind": "highway", "k": 8}), weights(), rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["gru", "resnet"])
class TestMinCosine:
    @pytest.fixture(autouse=True)
    def slower_is_expected(self, tidy):
        warnings.filterwarnings("ignore", ".*makes training slower")

    def first_gradient(self, name, chosen):
        case, model, optimizer = zoo.start(name)
        with gradsift.apply(model, optimizer, chosen):
            zoo.train(case, model, optimizer, 1)
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    def test_k_rises_to_the_first_that_holds_it(self, policy, name):
        rule = {"kind": "highway", "k": 0}
        found = self.first_gradient(name, policy(rule | {"min_cosine": 0.9999}))
        lowest = gradsift.load().frame("highway").groupby("k").cosine.min()
        k = len(lowest) - 1
        assert k > 0
        assert lowest.iloc[:-1].max() < 0.9999 <= lowest[k]
        assert torch.equal(found, self.first_gradient(name, policy(rule | {"k": k})))
        true = self.first_gradient(name, policy())
        assert torch.cosine_similarity(found, true, 0) >= 0.9999

    def test_k_stops_at_max_k_with_a_warning(self, policy, name):
        rule = {"kind": "highway", "k": 0, "min_cosine": 1, "max_k": 1}
        with pytest.warns(gradsift.GradsiftWarning, match="max_k of 1"):
            found = self.first_gradient(name, policy(rule))
        assert torch.equal(found, self.first_gradient(name, policy({"kind": "highway", "k": 1})))

    def test_a_resumed_run_keeps_the_risen_k_and_checks_on_time(self, policy, monkeypatch, name):
        monkeypatch.setattr("gradsift.perforate.mechanisms.truncate.adaptive_k.CHECK_EVERY", 4)
        chosen = policy({"kind": "highway", "k": 0, "min_cosine": 0.999})

        def train(*stretches):
            case, model, optimizer = zoo.start(name)
            saved = None
            for steps in stretches:
                with gradsift.apply(model, optimizer, chosen) as run:
                    if saved is not None:
                        run.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
                    zoo.train(case, model, optimizer, steps)
                    torch.save(run.state_dict(), saved := io.BytesIO())
            return model.state_dict(), run.state_dict()["risen"]

        whole = train(6)
        assert whole[1][1] > 0
        torch.testing.assert_close(train(2, 4), whole, rtol=0, atol=0)
        assert set(gradsift.load().frame("highway").step) <= {4}
