"""Policies on a compiled model, and their predicted savings."""

import dataclasses
import functools

import pytest
import torch

import gradsift
from gradsift.advisor.cost.preview import preview
from gradsift.advisor.cost.pricing import predict, saved_ms
from gradsift.advisor.recommendation.choice import recommend
from gradsift.errors import PolicyError
from gradsift.policy import StepPlan
from gradsift.records import Graph
from tests import zoo
from tests.compiled import setups
from tests.compiled.setups import stored, train
from tests.timings import as_a_real_run

FIRST = ["stem", "norm"]
STAGES = ["stem", "norm", "blocks.0.up", "blocks.0.down", "blocks.1.up", "blocks.1.down"]


def applying(chosen):
    return functools.partial(gradsift.apply, policy=chosen)


def staged(policy, layers=STAGES):
    return policy(
        *({"kind": "freeze", "layers": one, "after": n} for n, one in enumerate(layers, 2))
    )


@pytest.mark.parametrize("way", [one for one in setups.WAYS if "blocks" not in one.__name__])
def test_each_change_of_the_frozen_layers_is_compiled_once(way, policy):
    chosen = policy(
        {"kind": "freeze", "layers": FIRST, "after": 2, "until": 6},
        {"kind": "freeze", "layers": "blocks.0", "after": 4, "until": 6},
    )
    expected, _ = train(setups.plain, applying(chosen), steps=7)
    state, graphs = train(way, applying(chosen), steps=7)
    assert state == expected
    assert [count for count in graphs if count][:4] == [14, 10, 6]


def test_it_compiles_for_four_sets_at_most(policy):
    expected, _ = train(setups.plain, applying(staged(policy)), steps=9)
    with pytest.warns(gradsift.GradsiftWarning, match="at most 4 times") as caught:
        assert train(setups.wrapped, applying(staged(policy)), steps=9) == (
            expected,
            [14, 12, 10, 8, 6],
        )
    assert len(caught) == 1


def test_it_stays_under_dynamos_limit_beside_the_loops_own_versions(policy):
    def way(model, optimizer, compiler):
        fast = compiler(model, dynamic=False)

        def step(x, y):
            for size in (4, 6, 8):
                fast(x[:size]).sum().backward()
            optimizer.step()

        return step

    with pytest.warns(gradsift.GradsiftWarning, match="near Dynamo's limit"):
        _, graphs = train(way, applying(staged(policy)), steps=6)
    assert graphs == [14] * 3 + [12] * 3


def test_a_lower_limit_is_obeyed(policy):
    with (
        torch._dynamo.config.patch(cache_size_limit=3),
        pytest.warns(gradsift.GradsiftWarning, match="near Dynamo's limit"),
    ):
        assert train(setups.wrapped, applying(staged(policy)), steps=5)[1] == [14, 12]


@pytest.mark.parametrize("way", [setups.blocks_in_place, setups.blocks_wrapped])
def test_whole_compiled_blocks_are_skipped_without_recompiling(way, policy):
    chosen = policy({"kind": "periodic", "layers": [*FIRST, "blocks.0"], "skip_every": 2})
    expected, _ = train(setups.plain, applying(chosen), steps=6)
    with torch.profiler.profile() as traced:
        state, graphs = train(way, applying(chosen), steps=6, fused=True)
    assert (state[1][:8], graphs) == (expected[1][:8], [4])
    skipping = len({skip.step for skip in stored().skips if skip.step})
    nodes = sum(event.name == "CompiledFunctionBackward" for event in traced.events())
    assert skipping >= 2 and nodes == 12 - skipping


def test_a_branch_outside_the_compiled_code_can_be_dropped(policy):
    def way(model, optimizer, compiler):
        model.blocks[0] = compiler(model.blocks[0])
        return setups.stepping(model, optimizer)

    chosen = policy({"kind": "branch_drop", "layers": "blocks.1", "rate": 1})
    state, graphs = train(way, applying(chosen))
    assert (state, graphs) == (train(setups.plain, applying(chosen))[0], [4])
    assert state[1][8] is None


@pytest.mark.parametrize(
    ("way", "rule", "reason"),
    [
        (
            setups.in_place,
            {"kind": "periodic", "skip_every": 2},
            "as a whole.*all of its gradients",
        ),
        (setups.loss_function, {"kind": "magnitude", "threshold": 1}, "as a whole"),
        (
            setups.blocks_in_place,
            {"kind": "periodic", "layers": "*.*.up", "skip_every": 2},
            "whole blocks",
        ),
        (setups.blocks_in_place, {"kind": "branch_drop", "rate": 1}, "cannot be left out"),
        (
            setups.blocks_wrapped,
            {"kind": "branch_drop", "layers": "blocks", "rate": 1},
            "cannot be left out",
        ),
        (setups.blocks_in_place, {"kind": "highway", "k": 1}, "Highway-BP"),
    ],
)
def test_a_rule_that_could_save_nothing_is_refused_with_the_reason(way, rule, reason, policy):
    with pytest.raises(PolicyError, match=reason):
        train(way, applying(policy(rule)), steps=1)


@pytest.fixture(scope="module")
def by_block(tmp_path_factory):
    """A profile of blocks that are compiled one by one, with 1 ms for each of their nodes."""
    db = tmp_path_factory.mktemp("compiled") / "runs.db"
    train(setups.blocks_in_place, functools.partial(gradsift.profile, db=db), steps=30)
    data = gradsift.load(db=db)._data
    nodes = tuple(
        dataclasses.replace(node, ms=float(node.compiled is not None)) for node in data.graph.nodes
    )
    graph = Graph(nodes, 100.0, 0.0, 3, eager=True, compile_ms=1e3, recompilations=4)
    return dataclasses.replace(
        data, graph=graph, steps=[s._replace(overhead_ms=0) for s in data.steps]
    )


def test_a_compiled_block_saves_time_only_as_a_whole_or_by_its_flags(by_block):
    model, graph = by_block.model, by_block.graph
    block = sum(node.compiled == "blocks.0" for node in graph.nodes)
    plans = [
        StepPlan.skipping(range(6), cleared=False),
        StepPlan.skipping(range(8), cleared=False),
        StepPlan.skipping(range(4, 8), cleared=False),
        StepPlan.dropping("blocks.0.down"),
    ]
    assert block > 5 and saved_ms(plans, model, graph).tolist() == [0, block, 0, 0]
    flagged, plain = [StepPlan.skipping(range(6))], dataclasses.replace(model, compiled=())
    assert 0 < saved_ms(flagged, model, graph) == saved_ms(flagged, plain, graph) < block


def test_the_prediction_counts_each_recompilation(by_block, policy):
    free = dataclasses.replace(by_block, graph=dataclasses.replace(by_block.graph, compile_ms=0))
    chosen = staged(policy, STAGES[:3])
    assert predict(chosen, free, 1000) - predict(chosen, by_block, 1000) == pytest.approx(0.03)
    assert "needs 6 recompilations" in " ".join(preview(staged(policy), by_block, 100).warnings)
    dropping = policy({"kind": "branch_drop", "rate": 0.5})
    assert "apply would refuse rule 1" in " ".join(preview(dropping, by_block, 100).warnings)


def test_the_advisor_recommends_only_what_apply_can_do():
    case, model, optimizer = zoo.start("pre_ln")
    with gradsift.profile(model, optimizer, probes=False):
        zoo.train(case, model, optimizer, 40)
    data = as_a_real_run(stored())

    def advice(**compiled):
        graph = dataclasses.replace(data.graph, eager=True, **compiled)
        whole = dataclasses.replace(data.model, compiled=("",))
        found = recommend(dataclasses.replace(data, model=whole, graph=graph), 400, "fast")
        assert {one.rules for one in found.weighed} <= {"freeze"}
        return found

    assert "branch_drop" in {rule.kind for rule in recommend(data, 400, "fast").policy.rules}
    many, one = advice(recompilations=4), advice(recompilations=1)
    assert len(one.policy.rules) == 1 < len(many.policy.rules) <= 4
    assert "recompiling the model once" in one.verdict
    assert not advice(recompilations=0).policy.rules
    costly = advice(recompilations=4, compile_ms=400 * data.graph.step_ms)
    assert not costly.policy.rules and "each freeze costs a recompilation" in costly.verdict
