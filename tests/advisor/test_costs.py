"""The cost model against autograd itself: it saves just the operations that no longer run."""

import dataclasses
import time

import numpy as np
import pytest
import torch

import gradsift
from gradsift.advisor.cost.pricing import predict, saved_ms
from gradsift.policy import Schedule, SkipParameters, StepPlan
from gradsift.records import Graph, Model, Node, Parameter, RunData, Series
from gradsift.store import locate, read_run
from tests import zoo
from tests.profiler.test_tracing import Clock, Slow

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


def nodes_run(case, model, optimizer):
    """How many nodes get a gradient. Those of a dropped branch are visited, but get None."""
    optimizer.zero_grad()
    loss = case.loss(model)
    nodes, worked = [loss.grad_fn], []
    for node in nodes:
        node.register_prehook(lambda got: worked.append(any(one is not None for one in got)))
        nodes += {below for below, _ in node.next_functions if below and below not in nodes}
    loss.backward()
    optimizer.step()
    return sum(worked)


@pytest.mark.parametrize(("name", "rule"), CASES)
def test_the_nodes_that_it_expects_to_save_are_those_that_stop_running(name, rule, policy):
    case, model, optimizer = zoo.start(name)
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 3)
    data = read_run(locate(None))
    unit = tuple(dataclasses.replace(node, ms=1.0, shares=()) for node in data.graph.nodes)
    graph = dataclasses.replace(data.graph, nodes=unit, optimizer_ms=0.0, forward_relief=0.0)
    [expected] = saved_ms([Schedule(policy(rule), data.model, 1).at(0)], data.model, graph)

    case, model, optimizer = zoo.start(name)
    with gradsift.apply(model, optimizer, policy(rule, warmup=2)):
        counts = [nodes_run(case, model, optimizer) for _ in range(3)]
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
    reading_ms=2.0,
)


@pytest.mark.parametrize(
    ("frozen", "expected"), [((), 0), ((0,), 4 + 5 + 1 + 3), ((1,), 4 + 1 + 1)]
)
def test_half_a_product_and_a_share_of_the_optimizer_are_saved(frozen, expected):
    assert saved_ms([StepPlan.skipping(frozen)], CHAIN, GRAPH) == pytest.approx([expected])


def test_clipping_gains_too_and_so_does_the_forward_pass_if_flags_are_cleared():
    graph = dataclasses.replace(GRAPH, clipping_ms=8.0, forward_relief=0.1)
    plans = [StepPlan.skipping([0]), StepPlan((SkipParameters("periodic", *[frozenset([0])] * 2),))]
    assert saved_ms(plans, CHAIN, graph) == pytest.approx([10.6 + 6 + 3, 10 + 6])


@pytest.mark.parametrize("clips", [False, True])
def test_the_time_before_the_update_counts_as_clipping_only_if_the_loop_clips(clips, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", clock)
    model = Slow(clock, 10, 40)
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(model, optimizer):
        for _ in range(4):
            model(torch.ones(4)).sum().backward()
            clock.now += 0.007
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert read_run(locate(None)).graph.clipping_ms == pytest.approx(7 * clips)


def chain(norms=((1.0, 1.0),) * 100):
    series = Series(np.arange(len(norms)), np.array(norms), np.ones((len(norms), 2), bool))
    ones = dataclasses.replace(series, values=np.ones((len(norms), 2)))
    return RunData(None, CHAIN, [], {"grad_norm": series, "grad_norm_ema": ones}, GRAPH)


@pytest.mark.parametrize("total_steps", [10, 50_000])
def test_a_whole_run_saves_only_while_its_rule_acts(total_steps, policy):
    chosen = policy({"kind": "freeze", "layers": "a", "until": "80%"}, warmup="30%")
    assert predict(chosen, chain(), total_steps) == pytest.approx(0.13 * 0.5)


# Reading a's 30 elements takes 1.5 ms, copying them 3 ms, and updating them 3 ms.
@pytest.mark.parametrize("total_steps", [1000, 50_000])
@pytest.mark.parametrize(
    ("rule", "ms"),
    [
        ({"kind": "periodic", "skip_every": 5}, 13 / 5),
        ({"kind": "periodic", "skip_every": 5, "fill": "stale"}, (13 - 3 - 2 * 3) / 5),
        ({"kind": "fisher", "fraction": 1, "update_every": 4}, (3 * 13 - 1.5) / 4),
        ({"kind": "magnitude", "threshold": 0.01}, -1.5),
        ({"kind": "magnitude", "threshold": 2}, (13 - 2 * 1.5) / 3),
    ],
)
def test_an_intermittent_rule_pays_for_its_reading_and_copying(rule, ms, total_steps, policy):
    chosen = policy(rule | {"layers": "a"}, min_gap=3)
    assert predict(chosen, chain(), total_steps) == pytest.approx(ms / 100, abs=5e-4)


def test_magnitude_is_priced_on_the_profiles_own_norms(policy):
    dips = [(0.1 if step % 10 == 0 else 1.0, 1.0) for step in range(100)]
    chosen = policy({"kind": "magnitude", "layers": "a", "threshold": 0.5})
    # After each dip it is skipped for four steps, unread.
    assert predict(chosen, chain(dips), 6000) == pytest.approx((4 * 13 - 6 * 1.5) / 1000, abs=2e-3)


@pytest.mark.parametrize(("hidden_ms", "backward_ms"), [(3, 10), (9, 6), (15, 0), (40, 0)])
def test_a_pass_that_hides_an_all_reduce_saves_only_what_outlasts_it(hidden_ms, backward_ms):
    graph = dataclasses.replace(GRAPH, hidden_ms=hidden_ms)
    assert saved_ms([StepPlan.skipping([0])], CHAIN, graph) == pytest.approx([backward_ms + 3])
