"""The cost model against autograd itself: it saves just the operations that no longer run."""

import dataclasses

import pytest
from torch.profiler import profile

import gradsift
from gradsift.advisor.costs import predict, saved_ms
from gradsift.policy import Schedule, Skipped
from gradsift.records import Graph, Model, Node, Parameter
from gradsift.store import locate, read_run
from tests import zoo

CASES = [
    ("mlp", {"kind": "freeze", "layers": ["0"]}),
    ("resnet", {"kind": "freeze", "layers": ["stem", "blocks.0"]}),
    ("resnet", {"kind": "freeze", "layers": ["blocks.0"]}),
    ("resnet", {"kind": "branch_drop", "layers": ["blocks.1"], "rate": 1}),
    ("pre_ln", {"kind": "freeze", "layers": ["tokens", "blocks.0"]}),
    ("pre_ln", {"kind": "freeze", "layers": ["tokens", "positions", "blocks.0"]}),
    ("pre_ln", {"kind": "branch_drop", "rate": 1}),
    ("gpt2", {"kind": "freeze", "layers": ["transformer.wpe", "transformer.h.0"]}),
    ("llama", {"kind": "branch_drop", "layers": ["model.layers.*.mlp"], "rate": 1}),
]


def nodes_run(animal, model, optimizer):
    optimizer.zero_grad()
    loss = animal.loss(model)
    with profile() as traced:
        loss.backward()
    optimizer.step()
    return sum(e.count for e in traced.key_averages() if e.key.startswith("autograd::engine::eval"))


@pytest.mark.parametrize(("name", "rule"), CASES)
def test_the_nodes_that_it_expects_to_save_are_those_that_stop_running(name, rule, policy):
    animal, model, optimizer = zoo.start(name)
    with gradsift.profile(model, optimizer):
        zoo.train(animal, model, optimizer, 3)
    data = read_run(locate(None))
    unit = tuple(dataclasses.replace(node, ms=1.0, shares=()) for node in data.graph.nodes)
    graph = dataclasses.replace(data.graph, nodes=unit, optimizer_ms=0.0)
    expected = saved_ms([Schedule(policy(rule), data.model, 1).at(0)], data.model, graph)

    animal, model, optimizer = zoo.start(name)
    with gradsift.apply(model, optimizer, policy(rule, warmup=2)):
        counts = [nodes_run(animal, model, optimizer) for _ in range(3)]
    assert counts[0] == len(unit)
    assert counts[0] - counts[2] == expected > 0


# Two products in a row: the loss, then b's, then a's.
CHAIN = Model(
    "Chain", (Parameter("a.w", 30, True), Parameter("b.w", 10, True)), ("", "a", "b"), ("a", "b")
)
GRAPH = Graph(
    nodes=(
        Node(8.0, inputs=(1, 3), shares=(0.5, 0.5)),
        Node(5.0, inputs=(2,)),
        Node(1.0, parameter=0),
        Node(1.0, parameter=1),
    ),
    step_ms=100.0,
    optimizer_ms=4.0,
    timed_steps=5,
)


@pytest.mark.parametrize(
    ("frozen", "expected"), [((), 0), ((0,), 4 + 5 + 1 + 3), ((1,), 4 + 1 + 1)]
)
def test_half_a_product_and_a_share_of_the_optimizer_are_saved(frozen, expected):
    assert saved_ms([Skipped(frozenset(frozen))], CHAIN, GRAPH) == pytest.approx(expected)


@pytest.mark.parametrize("total_steps", [10, 50_000])
def test_a_whole_run_saves_only_while_its_rule_acts(total_steps, policy):
    chosen = policy({"kind": "freeze", "layers": "a", "until": "80%"}, warmup="30%")
    assert predict(chosen, CHAIN, GRAPH, total_steps) == pytest.approx(0.13 * 0.5)
