"""`gradsift run` on scripts that change optimizer or model, or have no optimizer."""

import textwrap

import pytest
import torch

import gradsift
from gradsift.integrations import _follower
from gradsift.store import list_runs, locate

START = """
import torch
from torch import nn
torch.manual_seed(3)
def new(width=5):
    return nn.Sequential(nn.Linear(3, width), nn.Dropout(0.2), nn.Tanh(), nn.Linear(width, 2))
def fit(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(6, 3)).square().mean().backward()
        optimizer.step()
def by_hand(model, steps, micro_batches=1):
    for _ in range(steps):
        for _ in range(micro_batches):
            model(torch.randn(6, 3)).square().mean().backward()
        norms.append(float(model[0].weight.grad.double().norm()))
        for p in model.parameters():
            p.data = p.data - 0.1 * p.grad
            p.grad = None
norms = []
"""
PHASES = """
model = new()
fit(model, torch.optim.Adam(model[3].parameters()), 3)
fit(model, torch.optim.SGD(model.parameters(), 0.1), 5)
"""
FOLDS = """
for fold in range(3):
    model = new()
    fit(model, torch.optim.Adam(model.parameters()), 2 + fold)
"""


@pytest.fixture
def follow(run_script):
    """Gives the script's variables, and each run's steps."""

    def run(text, *options):
        found = run_script(START + textwrap.dedent(text), *options)
        runs = [gradsift.load(run=info.id) for info in list_runs(locate(None))]
        assert {one.status for one in runs} <= {"finished"}
        return found, [list(one.frame("steps").step) for one in runs]

    return run


@pytest.mark.parametrize(
    ("script", "steps"),
    [
        (PHASES, [[0, 1, 2], [3, 4, 5, 6, 7]]),
        (FOLDS, [[0, 1], [0, 1, 2], [0, 1, 2, 3]]),
        ("model = new(); by_hand(model, 7)", [[*range(7)]]),
        ("model = new(); by_hand(model, 4, micro_batches=3)", [[*range(4)]]),
        ("for n in (2, 3): by_hand(model := new(), n)", [[0, 1], [0, 1, 2]]),
        (
            "model = new(); by_hand(model, 2); fit(model, torch.optim.SGD(model.parameters()), 2)",
            [[0, 1], [2, 3]],
        ),
    ],
)
def test_every_step_is_stored_and_the_script_is_unchanged(follow, script, steps):
    exec(START + script, plain := {})
    random_state = torch.get_rng_state()
    watched, found = follow(script)
    assert found == steps
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(
        watched["model"].state_dict(), plain["model"].state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_updates_by_hand_are_measured_like_an_optimizers(follow, micro_batches):
    found, _ = follow(f"by_hand(new(), 9, {micro_batches})")
    run = gradsift.load()
    first = run.frame("gradients").query("parameter == '0.weight'")
    # How many passes make a step is not known in the first one.
    assert list(first.grad_norm)[1:] == pytest.approx(found["norms"][1:], rel=1e-5)
    expected = 0.1 * first.grad_norm / first.weight_norm
    assert list(first.update_ratio)[1:] == pytest.approx(list(expected)[1:], rel=1e-3)
    assert set(run.frame("timings").layer) >= {"0", "3"}
    assert list(run.frame("metrics").step) == [*range(9)]


def test_a_second_phase_is_followed_after_the_first_profile_has_ended(follow):
    _, steps = follow(PHASES, "--steps", 2, "--name", "tune")
    assert steps == [[0, 1], [3, 4]]
    assert [info.name for info in list_runs(locate(None))] == ["tune", "tune-2"]


def test_a_backward_pass_that_is_not_training_leaves_no_run(follow, capsys):
    check = "model = new(); model(torch.ones(3)).sum().backward()\n"
    assert follow(check)[1] == []
    assert "found no training" in capsys.readouterr().err
    assert follow(check + "fit(model, torch.optim.SGD(model.parameters()), 3)")[1] == [[0, 1, 2]]
    assert capsys.readouterr().err.count("profiled") == 1


def test_an_older_optimizer_that_takes_over_is_followed_and_the_gap_is_told(follow, capsys):
    _, steps = follow("""
        model = new()
        head, whole = torch.optim.Adam(model[3].parameters()), torch.optim.SGD(model.parameters())
        fit(model, head, 3)
        fit(model, whole, 14)
    """)
    assert sum(map(len, steps)) == 3 + 4
    assert "in no run: 10 by SGD" in capsys.readouterr().err


def test_an_optimizer_of_inputs_starts_no_run(follow, capsys):
    _, steps = follow("""
        model = new()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            fit(model, optimizer, 1)
            x = torch.ones(3, requires_grad=True)
            attack = torch.optim.SGD([x])
            model(x).sum().backward()
            attack.step()
    """)
    assert steps == [[0, 1, 2]]
    assert "in no run" not in capsys.readouterr().err


def test_training_that_no_run_has_is_told(follow, capsys, monkeypatch):
    monkeypatch.setattr(_follower, "_MOST_SEARCHES", 2)
    assert len(follow(FOLDS + "by_hand(model, 40)")[1]) == 2
    said = capsys.readouterr().err
    assert "No more runs start" in said and "4 by Adam" in said and "last 40 backward" in said


def test_a_policy_goes_on_in_each_phase_and_fold_but_not_in_another_model(follow, policy, capsys):
    policy({"kind": "freeze", "layers": "0", "after": 2}).save("policy.yaml")
    script = """
        for fold in range(2):
            model = new()
            for steps in (1, 3):
                fit(model, torch.optim.SGD(model.parameters()), steps)
        probe = nn.Linear(3, 1)
        fit(probe, torch.optim.Adam(probe.parameters()), 2)
    """
    assert follow(script, "--policy", "policy.yaml")[1] == [[0], [1, 2, 3]] * 2
    assert [list(gradsift.load(run=run).frame("skips").step) for run in (2, 4)] == [[2, 3]] * 2
    assert "The policy is not applied to it" in capsys.readouterr().err


def test_a_policy_leaves_updates_by_hand_alone_and_says_so(run_script, policy, capsys):
    policy({"kind": "freeze", "layers": "0"}).save("policy.yaml")
    assert len(run_script(START + "by_hand(new(), 3)", "--policy", "policy.yaml")["norms"]) == 3
    assert "The policy is not applied until" in capsys.readouterr().err
