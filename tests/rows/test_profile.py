"""The profiler measures zero rows, and the advisor predicts and recommends their saving."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsift
from gradsift import advisor
from gradsift.advisor.cost.pricing import exact_saving, saved_ms
from gradsift.advisor.cost.replay import simulate
from gradsift.advisor.findings import diagnose
from gradsift.advisor.recommendation.choice import recommend
from gradsift.policy import SkipParameters, SkipRows, StepPlan
from gradsift.records import Graph, Model, Node, Parameter
from gradsift.store import read_run
from tests import zoo
from tests.rows.cases import CASES, REAL


def profiled(case, db, steps=30):
    model = case.new()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with gradsift.profile(model, optimizer, db=db, steps=steps, probes=False):
        zoo.train(case, model, optimizer, steps)
    return model, read_run(db)


def with_large_products(data):
    """As if the model were wide: each linear layer takes 10 ms, and the rest next to nothing."""
    nodes = tuple(
        dataclasses.replace(n, ms=0.01 if n.module is None else 10.0, rows_ms=0.5 * bool(n.rows_ms))
        for n in data.graph.nodes
    )
    step_ms = 1.5 * sum(node.ms for node in nodes)
    graph = Graph(nodes, step_ms, 0.0, 9, effects=data.graph.effects, padding=data.graph.padding)
    steps = [step._replace(overhead_ms=0.0, page_faults=0) for step in data.steps]
    return dataclasses.replace(data, graph=graph, steps=steps)


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    db = tmp_path_factory.mktemp("rows") / "padded.db"
    return db, *profiled(CASES["pre_ln"], db)


def test_each_layers_share_is_measured_and_training_is_unchanged(padded):
    db, model, data = padded
    case = CASES["pre_ln"]
    twin = case.new()
    zoo.train(case, twin, torch.optim.AdamW(twin.parameters(), 1e-2), 30)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
    shares = gradsift.load(db).frame("timings").groupby("layer").zero_rows.mean().dropna()
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    assert shares.to_dict() == dict.fromkeys(linear, (~REAL).float().mean().item())
    assert data.graph.padding == pytest.approx(0.5)
    assert {one.layer: one.zero_rows for one in advisor.report(data).layers}["head"] == 0.5


def test_padding_is_a_finding(padded):
    [found] = [one for one in diagnose(padded[2]) if one.kind == "padding"]
    assert found.evidence.startswith("50% of the positions") and 0.1 < found.time_at_stake <= 0.5
    assert "bucketing" in found.advice and "packing" in found.advice


class LastPositions(zoo.ModelCase):
    def loss(self, model):
        x, y = self.batch()
        return F.cross_entropy(model(x)[:, 6:].flatten(0, 1), y[:, 6:].flatten())


class HalfTheExamples(zoo.ModelCase):
    def loss(self, model):
        x, y = self.batch()
        return F.cross_entropy(model(x)[::2], y[::2])


@pytest.mark.parametrize(
    "case",
    [LastPositions(CASES["pre_ln"].build, zoo.tokens), HalfTheExamples(zoo.mlp, zoo.vectors)],
)
def test_other_zero_rows_are_not_called_padding(case, tmp_path):
    _, data = profiled(case, tmp_path / "other.db", 4)
    assert data.graph.padding == 0 and max(node.zero_rows for node in data.graph.nodes) >= 0.5


@pytest.mark.parametrize("goal", ["careful", "balanced", "fast"])
def test_it_is_recommended_first_under_every_goal(goal, padded):
    data = with_large_products(padded[2])
    advice = recommend(data, 300, goal)
    first = advice.weighed[0]
    assert advice.policy.rules[0].kind == first.rules == "rows" and advice.policy.rules[0].exact
    # Nine layers save half of 10 ms each, for 0.5 ms.
    assert first.time_saved == pytest.approx(9 * 4.5 / data.graph.step_ms)
    assert exact_saving(simulate(advice.policy, data, 300), data) == pytest.approx(first.time_saved)
    [chosen] = [one for one in advice.weighed if one.chosen]
    assert advice.policy.predicted.time_saved == round(chosen.time_saved, 3)
    assert chosen.time_saved >= first.time_saved
    assert f"should save {round(chosen.time_saved, 3):.0%} of" in advice.verdict.split(". ")[0]
    assert "gradient" in advice.verdict


def test_a_run_with_two_objectives_gets_it_alone(padded):
    data = with_large_products(padded[2])
    advice = recommend(
        dataclasses.replace(data, model=dataclasses.replace(data.model, optimizers=2))
    )
    assert [rule.kind for rule in advice.policy.rules] == ["rows"]
    assert "The gradients stay the same" in advice.verdict


def test_it_is_not_recommended_where_it_costs_more_than_it_saves(padded):
    data = with_large_products(padded[2])
    nodes = tuple(dataclasses.replace(node, rows_ms=12 * node.rows_ms) for node in data.graph.nodes)
    advice = recommend(
        dataclasses.replace(data, graph=dataclasses.replace(data.graph, nodes=nodes))
    )
    assert "rows" not in [rule.kind for rule in advice.policy.rules]
    assert advice.weighed[0].time_saved < 0


def test_its_saving_beside_a_freeze_is_not_counted_twice():
    weights = tuple(Parameter(f"{name}.weight", 1, True) for name in "ab")
    model = Model("Two", weights, ("", "a", "b"), ("a", "b"))
    nodes = (
        Node(10.0, (1, 3), (0.6, 0.4), module=2, zero_rows=0.5, rows_ms=0.25),
        Node(4.0, (2,), module=1, zero_rows=0.25, rows_ms=0.5),
        Node(0.0, parameter=0),
        Node(0.0, parameter=1),
    )
    rows, freeze = SkipRows("rows", frozenset("ab")), SkipParameters("freeze", frozenset([0]))
    only_a = SkipRows("rows", frozenset("a"))
    plans = [StepPlan(one) for one in [(), (rows,), (only_a,), (freeze,), (freeze, rows)]]
    saved = saved_ms(plans, model, Graph(nodes, 30.0, 0.0, 1))
    assert saved.tolist() == pytest.approx([0, 4.75 + 0.5, 0.5, 6 + 4, 6 + 4 + 2 - 0.25])
