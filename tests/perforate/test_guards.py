"""A guard that holds a rule back says so once, and records it at each step."""

import math

import pytest
import torch
from torch import nn

import gradsift
from gradsift import advisor
from gradsift.policy.guards import GuardState
from gradsift.store import locate, read_run
from tests import zoo
from tests.zoo import ZOO, ModelCase

FREEZE = {"kind": "freeze", "layers": 0}


def held(guard):
    steps = gradsift.load().frame("steps").dropna(subset="held_by")
    return steps["step"][steps["held_by"].str.contains(guard)].tolist()


def skipping():
    return sorted(set(gradsift.load().frame("skips")["step"]))


@pytest.mark.parametrize(
    ("rule", "guard", "steps", "layers"),
    [
        ({"kind": "periodic", "skip_every": 3}, {"max_skipped": 0.3}, [2, 5], {"0", "4"}),
        ({"kind": "magnitude", "layers": 0, "threshold": 9}, {"min_gap": 3}, [2, 3, 5], {"0"}),
    ],
)
def test_min_gap_and_max_skipped(rule, guard, steps, layers, policy):
    case, model, optimizer = zoo.start("mlp")
    [name] = guard
    with (
        pytest.warns(gradsift.GradsiftWarning, match=f"The {name} guard") as caught,
        gradsift.apply(model, optimizer, policy(rule, **guard)),
    ):
        zoo.train(case, model, optimizer, 6)
    assert (held(name), set(gradsift.load().frame("skips")["layer"])) == (steps, layers)
    assert [str(w.message) for w in caught] == [advisor.report(read_run(locate(None))).notes[0]]


@pytest.mark.parametrize("sparse", [False, True])
def test_min_density_keeps_a_sparse_model_from_being_skipped(sparse, policy):
    case = ModelCase(
        lambda: nn.Sequential(nn.Embedding(9000, 8, sparse=sparse), nn.Linear(8, zoo.VOCABULARY)),
        zoo.tokens,
    )
    model = case.new()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        pytest.warns(gradsift.GradsiftWarning, match="min_density guard has stopped"),
        gradsift.apply(model, optimizer, policy(FREEZE, warmup=3)),
    ):
        zoo.train(case, model, optimizer, 12)
    assert (skipping(), held("min_density")) == ([], list(range(3, 12)))
    with gradsift.apply(model, optimizer, policy(FREEZE, warmup=3, min_density=0)):
        zoo.train(case, model, optimizer, 5)
    assert skipping() == [3, 4]


FAULTS = {
    "gradient norm rose": lambda loss: loss.detach() + 1e3 * (loss - loss.detach()),
    "loss rose": lambda loss: loss + 50,
    "gradient norm was nan": lambda loss: loss + (0 * loss).sqrt(),
}


def train_into(fault, chosen, steps=range(50), state=None):
    case, model, _ = zoo.start("mlp")
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    with gradsift.apply(model, optimizer, chosen) as run:
        if state is not None:
            run.load_state_dict(state)
        for step in steps:
            optimizer.zero_grad()
            loss = case.loss(model)
            (FAULTS[fault](loss) if step >= 23 else loss).backward()
            optimizer.step()
        return run.state_dict()


@pytest.mark.parametrize("fault", FAULTS)
def test_backoff_ends_the_skipping_for_good(fault, policy):
    with pytest.warns(gradsift.GradsiftWarning, match=f"backoff guard.*{fault}.*step 30"):
        train_into(fault, policy(FREEZE, warmup=5))
    assert (skipping(), held("backoff")) == (list(range(5, 31)), list(range(31, 50)))
    train_into(fault, policy(FREEZE, warmup=5, backoff=False))
    assert skipping() == list(range(5, 50))


@pytest.mark.parametrize("break_at", [28, 35])
def test_backoff_carries_over_a_checkpoint(break_at, policy):
    with pytest.warns(gradsift.GradsiftWarning, match="backoff guard"):
        torch.save(train_into("loss rose", policy(FREEZE), range(break_at)), "state.pt")
        state = torch.load("state.pt", weights_only=True)
        train_into("loss rose", policy(FREEZE), range(break_at, 50), state)
    assert held("backoff") == list(range(max(31, break_at), 50))


@pytest.mark.parametrize("name", ZOO)
def test_a_healthy_run_is_not_stopped(name, policy):
    case, model, optimizer = zoo.start(name, lr=1e-2)
    with gradsift.apply(
        model, optimizer, policy({"kind": "fisher", "fraction": 0.3, "update_every": 2})
    ):
        zoo.train(case, model, optimizer, 100)
    assert skipping() == list(range(1, 100, 2))


@pytest.mark.parametrize("factor", [lambda step: -1, lambda step: -(step % 10 != 4)])
def test_a_loss_that_ends_in_a_factor_of_the_loops_own_is_not_misread(factor, policy):
    case, model, optimizer = zoo.start("mlp")
    with gradsift.apply(model, optimizer, policy(FREEZE)):
        for step in range(45):
            optimizer.zero_grad()
            reward = 2 ** (step / 5) - case.loss(model)
            (reward * factor(step)).backward()
            optimizer.step()
    assert skipping() == list(range(45))


@pytest.mark.parametrize(
    ("levels", "blown"),
    [
        ([2.0, 0.1, 0.001, 0.05], False),  # Fifty times a loss that was nearly nothing.
        ([-10.0, -1000.0, -900.0], False),
        ([4.0, 1.0, 1.9], False),
        ([4.0, 1.0, 3.0], True),
        ([4.0, math.inf], True),
    ],
)
def test_what_counts_as_a_blown_up_loss(levels, blown):
    state = GuardState()
    for level in levels:
        state.read_losses(0, [level] * 9 + [level + 0.01], skipping=True)
    assert (state.blown is not None) == blown
