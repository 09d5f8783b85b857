"""The recommended k and rule, on real profiles whose probes are replaced by known ones."""

import dataclasses

import numpy as np
import pytest

import gradsift
from gradsift import advisor
from gradsift.advisor.cost.pricing import predict
from gradsift.advisor.recommendation.highway import DEFINITION, advise
from gradsift.records import Level, PassTimes, Probe, RecurrentTiming
from gradsift.store import read_run
from tests import zoo
from tests.timings import as_a_real_run


@pytest.fixture(scope="module")
def gru(tmp_path_factory):
    db = tmp_path_factory.mktemp("gru") / "gru.db"
    case, model, optimizer = zoo.start("gru")
    with gradsift.profile(model, optimizer, db=db, steps=30):
        zoo.train(case, model, optimizer, 30)
    data = as_a_real_run(read_run(db))
    # The recurrent layer takes 80% of a step.
    share = 0.4 * data.graph.step_ms * (np.array(data.model.modules) == "rnn")
    series = {
        name: dataclasses.replace(one, values=np.ones_like(one.values) * share)
        for name, one in data.series.items()
        if name in ("forward_ms", "backward_ms")
    }
    return dataclasses.replace(data, series=data.series | series)


@pytest.fixture
def gpt(runs_db):
    return as_a_real_run(read_run(runs_db, 1), backward_share=2 / 3)


def probe(step, cosines, *, along="time", length=100, **timings):
    """For each γ, the cosine at each k: one number, or the model's and the branches'."""
    levels = tuple(Level(k, gamma) for gamma, row in cosines.items() for k in range(len(row)))
    values = np.array([np.broadcast_to(one, 2) for row in cosines.values() for one in row])
    return Probe(along, length, levels, (), values, np.sqrt(1 - values**2), step=step, **timings)


def having(data, *probes):
    return dataclasses.replace(data, probes=probes)


def test_k_is_the_smallest_that_holds_on_every_later_probe_and_on_the_branches(gru):
    data = having(
        gru,
        probe(3, {0: [0.1, 0.1, 0.1, 0.1, 0.1, 1]}),
        probe(200, {0: [0.9, 0.995, 0.98, (0.999, 0.9), 0.999]}),
        probe(999, {0: [0.9, 0.9, 0.995, 0.995, 0.999]}),
    )
    assert (advise(data).k, advise(data).growing) == (4, True)
    assert "still growing: step 200 needed 1" in advise(data).sentence
    assert (advise(data, 0.97).k, advise(data, 0.5).growing) == (2, False)
    assert advise(data, 0.9999).sentence.startswith(f"{DEFINITION} No k up to 4 reaches")


def test_a_gamma_is_chosen_only_if_it_is_better(gru):
    for other, expected in ([0.9, 0.995], (1, 0.2)), ([0.9, 0.9, 0.999], (2, 0)):
        found = advise(having(gru, probe(3, {0: [0.9, 0.9, 0.999], 0.2: other})))
        assert (found.k, found.gamma) == expected
        assert "from step 3 alone" in found.sentence


@pytest.mark.parametrize(
    ("exact_ms", "base_ms", "k", "ms"),
    [
        (20, 8, 2, 10),
        (11, 8, "exact", 11),
        (50, 200, "exact", 50),
        (200, 48, 2, 50),
        (95, 93, None, 0),
    ],
)
def test_the_rule_is_the_faster_way_and_exact_if_that_is_nearly_as_fast(
    gru, exact_ms, base_ms, k, ms
):
    races = (RecurrentTiming("rnn", 100, exact_ms, base_ms, 1),)
    data = having(gru, probe(3, {0: [0.9, 0.9, 0.999]}, races=races))
    advice = advisor.recommend(data)
    policy = advice.policy
    assert "k = 2 reaches" in advice.highway.sentence
    assert (advice.highway.sentence in policy.reason) == (k is not None)
    assert "This model is recurrent (rnn)" in policy.reason
    if k is None:
        assert policy.rules == () and "not recommended" in advice.highway.sentence
        assert policy.reason.endswith("backward pass, would not pay here.")
    else:
        assert [rule.k for rule in policy.rules] == [k]
        alone = advise(data).policy()
        assert predict(alone, data, 1000) == pytest.approx(0.8 * (1 - ms / 100), abs=0.01)


def test_k_may_rise_only_while_that_stays_faster(gru):
    races = (RecurrentTiming("rnn", 100, 90, 10, 10),)
    rule = advise(having(gru, probe(3, {0: [0.9, 0.999]}, races=races))).rule
    assert (rule.k, rule.min_cosine, rule.max_k) == (1, 0.99, 7)


def test_through_residual_connections_it_is_slower_and_devices_are_a_projection(gpt):
    times = PassTimes(whole_ms=10, input_ms=6, trunk_ms=0.1)
    data = having(gpt, probe(3, {0: [0.5] * 4 + [0.999]}, along="depth", length=24, passes=times))
    advice = advisor.recommend(data)
    # With F = 1 and B = 2: 3 / (1 + ⌈24 / N⌉ / 24 · (2 + 4 · 1.2) + 5 · 0.02).
    assert (advice.highway.speedup, advice.highway.devices) == (pytest.approx(3 / 7.9), 4)
    assert "2.6 times slower; it would be faster from about 4 devices (a projection)" in (
        advice.highway.sentence
    )
    assert "highway" not in [rule.kind for rule in advice.policy.rules]
    tried = gradsift.Policy(format=1, guards={"warmup": 0}, rules=[{"kind": "highway", "k": 4}])
    assert predict(tried, data, 1000) == pytest.approx(1 - 7.9 / 3)


def test_the_cosine_is_adjustable(runs_db):
    advice = advisor.recommend(read_run(runs_db, 1), min_cosine=1)
    assert "k = 4 reaches a cosine of 1 " in advice.highway.sentence
    for wrong in (0, 99, True, "0.9", float("nan")):
        with pytest.raises(gradsift.GradsiftError, match="min_cosine must be"):
            gradsift.recommend(runs_db, min_cosine=wrong)


def test_a_recurrent_call_is_one_node_and_its_weights_have_their_share(gru):
    [node] = [node for node in gru.graph.nodes if len(node.inputs) > 8]
    assert len(gru.graph.nodes) < 30
    assert 0 < sum(node.shares) < 1


def test_with_several_objectives_only_the_exact_pass_is_offered(gru):
    data = having(gru, probe(3, {0: [0.9, 0.999]}, races=(RecurrentTiming("rnn", 100, 50, 10, 1),)))
    two = dataclasses.replace(data, model=dataclasses.replace(data.model, optimizers=2))
    chosen = [[rule.k for rule in advisor.recommend(one).policy.rules] for one in (data, two)]
    assert chosen == [[1], ["exact"]]
