import json
import math
import statistics
import subprocess
import time

import pytest
import torch

import gradsift
from gradsift import advisor, api
from gradsift.store import delete_run, list_runs, locate, read_run
from tests import zoo
from tests.command import cli
from tests.forking import FORKED_PYTHON
from tests.profiler.test_tracing import Clock, Slow
from tests.timings import store_as_a_real_run

FIRST = {"kind": "freeze", "layers": 0}


@pytest.fixture
def train(monkeypatch):
    """A step takes 100 ms, or 60 with its first layer frozen. `worth` is what that layer adds."""
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", clock)

    def train(steps, seed, attach):
        train.calls.append((steps, seed))
        model = torch.nn.Sequential(Slow(clock, 10, 40), Slow(clock, 10, 40))
        optimizer, learnt = torch.optim.SGD(model.parameters()), 0
        with attach(model, optimizer) as run:
            for _ in range(steps):
                optimizer.zero_grad()
                model(torch.ones(4)).sum().backward()
                first = next(model.parameters()).grad is not None
                learnt += 1 if first else 1 - train.worth[seed]
                optimizer.step()
                run.log(score=learnt)
        return {"score": learnt, "spare": torch.tensor(2.0), "label": "text"}

    train.calls, train.worth = [], [0.1, 0.2, 0.3]
    return train


def trial(train, policy, **options):
    return gradsift.trial(
        train, policy, **{"total_steps": 50, "metric": "score", "mode": "max"} | options
    )


@pytest.mark.parametrize(
    ("worth", "verdict"),
    [([0.1, 0.2, 0.3], "pays"), ([0.3, 0.4, 0.5], "ties"), ([0.7, 0.8, 0.9], "loses")],
)
def test_the_control_gets_the_policys_time_and_the_verdict_follows(worth, verdict, train, policy):
    train.worth = worth
    found = trial(train, policy(FIRST))
    assert sorted(train.calls) == sorted([(steps, s) for steps in (50, 50, 30) for s in range(3)])
    assert (found.verdict, found.policy) == (verdict, policy(FIRST))
    assert (found.a.seconds, found.b.seconds, found.control.seconds) == pytest.approx((5, 3, 3))
    assert found.measured_saving == pytest.approx(0.4)
    gaps = [50 * (1 - one) - 30 for one in worth]
    assert (found.against_control.mean, found.against_control.deviation) == pytest.approx(
        (statistics.mean(gaps), statistics.stdev(gaps))
    )
    assert found.a.seconds_to_target is not None and found.summary in str(found)


def test_it_shows_progress_and_stores_every_run_for_compare(train, policy, capsys):
    found = trial(train, policy(FIRST), seeds=[2, 1])
    assert "trial run 6 of 6: control, seed 1, 30 steps" in capsys.readouterr().err
    assert [info.status for info in list_runs(locate(None))] == ["finished"] * 6
    assert gradsift.load().frame("metrics").query("name == 'spare'")["value"].tolist() == [2]
    command = [FORKED_PYTHON, "-m", "gradsift", "compare", "trial-baseline-seed1"]
    printed = subprocess.check_output([*command, "trial-policy-seed1"], text=True, timeout=120)
    assert found.summary in printed and "control (2 seeds)" in printed
    assert found.summary in advisor.report(read_run(locate(None), "trial-policy-seed2")).verdict
    delete_run(locate(None), "trial-control-seed2")
    printed = subprocess.check_output([*command, "trial-policy-seed1", "--json"], timeout=120)
    assert json.loads(printed)["against_control"]["pairs"] == 1


def test_it_picks_among_policies(train, policy):
    late, early = policy(FIRST | {"after": "50%"}), policy(FIRST)
    early.save("early.yaml")
    found = trial(train, [policy(), "early.yaml", late])
    assert [(one.policy, one.verdict) for one in (found, *found.others)] == [
        (early, "pays"),
        (late, "pays"),
        (policy(), "ties"),
    ]
    # The baseline serves as the control of a policy that saves nothing.
    assert len(train.calls) == 3 * (4 + 2)


def test_a_policy_that_diverges_loses(train, policy):
    train.worth = [0.1, math.nan, 0.1]
    assert trial(train, policy(FIRST)).verdict == "loses"
    again = api.compare(None, "trial-baseline-seed0", "trial-policy-seed0", None, None, None, None)
    assert again.verdict == "loses" and math.isnan(again.b.quality)
    printed = cli("compare", "trial-baseline-seed0", "trial-policy-seed0")
    for text in (printed, str(again)):
        assert "diverged on 1 of 3 seeds" in text and "nan" not in text.lower()


def test_a_mode_that_the_name_contradicts_is_kept_with_a_warning(train, policy):
    def accuracy(*arguments):
        return {"accuracy": train(*arguments)["score"]}

    with pytest.warns(gradsift.GradsiftWarning, match="lower accuracy.*mode='max'"):
        found = gradsift.trial(accuracy, policy(FIRST), total_steps=10, metric="accuracy")
    assert (found.mode, found.verdict) == ("min", "loses") and "--mode max" in str(found)


def test_what_train_returns_is_its_last_evaluation_whatever_it_logged_earlier(train, policy):
    def evaluating_early(steps, seed, attach):
        def attach_and_log(model, optimizer):
            run = attach(model, optimizer)
            run.log(val_acc=-1, val_top5=-1)
            return run

        score = train(steps, seed, attach_and_log)["score"]
        return {"val_acc": score, "val_top5": 2 * score}

    assert trial(evaluating_early, policy(FIRST), metric="val_acc").verdict == "pays"
    names = "trial-baseline-seed0", "trial-policy-seed0"
    other = api.compare(None, *names, None, "val_top5", None, None)
    assert (other.verdict, other.control.quality) == ("pays", 60)


def test_quality_is_unverified_until_a_trial_has_run():
    def train(steps, seed, attach):
        case, model, optimizer = zoo.start("pre_ln", seed)
        with attach(model, optimizer) as run:
            zoo.train(case, model, optimizer, steps, run)
        return {"held_out": case.loss(model)}

    train(40, 0, gradsift.profile)
    store_as_a_real_run()
    policy = gradsift.recommend()
    assert "unverified" in policy.reason
    found = gradsift.trial(train, policy, total_steps=20, metric="held_out", seeds=2)
    assert (found.target_metric, found.predicted_saving) == ("loss", policy.predicted.time_saved)
    assert found.summary in gradsift.recommend().reason


@pytest.mark.parametrize(
    ("change", "message", "calls"),
    [
        (lambda train: {"total_steps": 1}, "total_steps must be", 0),
        (lambda train: {"mode": "best"}, "'min' or 'max'", 0),
        (lambda train: {"seeds": 0}, "seeds must be", 0),
        (lambda train: {"seeds": [1, 1]}, "no repeats", 0),
        (lambda train: {"target": "low"}, "target must be", 0),
        (lambda train: {"policy": []}, "is empty", 0),
        (lambda train: {"policy": "absent.yaml"}, "no policy file", 0),
        (lambda train: {"train": None}, "must be a function", 0),
        (lambda train: {"train": lambda *_: {"score": 1}}, "never called attach", 0),
        (lambda train: {"metric": "gain"}, "returned numbers for score, spare", 1),
        (lambda train: {"train": lambda *a: train(*a)["score"]}, "It returned 50", 1),
        (lambda train: {"train": lambda _, *a: train(20, *a)}, "asked for 50 steps and made 20", 1),
        (lambda train: {"train": lambda *a: [train(*a), train(*a)]}, "attach twice", 2),
    ],
)
def test_a_mistake_is_named_as_early_as_it_can_be(change, message, calls, train, policy):
    with pytest.raises(gradsift.GradsiftError, match=message):
        trial(**{"train": train, "policy": policy(FIRST)} | change(train))
    assert len(train.calls) == calls


def test_a_policy_that_does_not_fit_is_refused_before_the_baseline_trains(train, policy, tmp_path):
    with pytest.raises(gradsift.GradsiftError, match="no layer is named 'stem'"):
        trial(train, [policy(FIRST), policy({"kind": "freeze", "layers": "stem"})])
    assert list(tmp_path.iterdir()) == []


def test_a_loop_that_raises_leaves_no_hook_and_a_failed_run(policy):
    def train(steps, seed, attach):
        attach(*zoo.start("mlp")[1:])
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        trial(train, policy(FIRST))
    assert gradsift.load().status == "failed"
