"""A verdict needs a held-out metric, evaluations at each run's end, and more than noise."""

import dataclasses
import json
import math
import re
import shlex

import numpy as np
import pytest
from fastapi.testclient import TestClient

import gradsift
from gradsift import advisor, api
from gradsift.advisor.comparison.differences import difference, t_tail
from gradsift.advisor.comparison.metric_names import best_held_out, is_held_out, mode_of
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import router
from gradsift.dashboard.server.routes import create_api
from gradsift.dashboard.ui.links import Links
from gradsift.records import Metric, Model, RunData, RunInfo, Step
from gradsift.store import locate, read_run
from tests import zoo
from tests.command import cli

POLICY = '{"format": 1, "rules": [{"kind": "freeze", "layers": 0}]}'
#: For the baseline, the policy and the control: the steps, and the milliseconds of each.
ARMS = ((40, 100.0), (40, 75.0), (30, 100.0))
LEAD = ([1.0, 1.1, 0.9], [1.1, 1.2, 1.01], [1.3, 1.41, 1.2])


def arms(finals, name="val_loss", shapes=ARMS):
    """For each arm, a run for each of its `finals`, which it logs after its last step."""
    found = []
    for arm, (values, (count, ms)) in enumerate(zip(finals, shapes, strict=False)):
        steps = [Step(n, ms, 0.0, 1.0) for n in range(count)]
        info = RunInfo(0, "run", "apply", "finished", count, count, "Net", "cpu", None, "", (), 0.0)
        found.append(
            [
                RunData(
                    dataclasses.replace(info, id=10 * arm + seed),
                    Model("Net", (), (), ()),
                    steps,
                    {},
                    metrics=[Metric(count - 1, name, value)],
                    policy=POLICY if arm == 1 else None,
                )
                for seed, value in enumerate(values)
            ]
        )
    return found


def logging(data, *metrics):
    return dataclasses.replace(data, metrics=[Metric(*metric) for metric in metrics])


@pytest.mark.parametrize(
    ("lead", "least", "most", "trials"), [(0, 0.02, 0.05, 1200), (3, 0.8, 1, 200)]
)
def test_how_often_three_seeds_say_pays(lead, least, most, trials):
    random, pays = np.random.default_rng(7), 0
    three = arms(LEAD, shapes=((4, 100.0), (4, 75.0), (3, 100.0)))
    for _ in range(trials):
        controls = random.normal(2.0, 0.1, 3)
        policies = controls - 0.01 * random.normal(lead, 1, 3)
        values = np.concatenate([controls, policies, controls]).tolist()
        scores = dict(zip((run.info.id for arm in three for run in arm), values, strict=True))
        pays += advisor.compare(*three, metric="val_loss", scores=scores).verdict == "pays"
    assert least < pays / trials < most


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 9, 30])
def test_the_t_distribution_is_the_integral_of_its_density(degrees):
    scale = math.gamma((degrees + 1) / 2) / math.gamma(degrees / 2) / math.sqrt(degrees * math.pi)
    for t in (0.3, 2.0, 8.0):
        middles = t * (np.arange(20_000) + 0.5) / 20_000
        inside = t * np.mean(scale * (1 + middles**2 / degrees) ** (-(degrees + 1) / 2))
        assert t_tail(t, degrees) == pytest.approx(0.5 - inside, abs=1e-7)


@pytest.mark.parametrize(
    ("ours", "side"),
    [
        ([0.7, 0.8, 0.9], 1),
        ([1.1, 1.2, 1.3], -1),
        ([0.6, 0.8, 0.9], 0),
        ([1.0, 1.0, 1.0], 0),
        ([0.1], 0),
        ([0.7, 0.8], 0),
        ([0.7, 0.71], 1),
        ([0.99, 0.99], 0),
        ([0.6, 0.8, 0.9] * 2, 1),
    ],
)
def test_fewer_seeds_need_a_clearer_difference(ours, side):
    ones = [1.0] * len(ours)
    assert difference(ours, ones, "min").side == side
    assert difference(ones, ours, "min").side == difference(ours, ones, "max").side == -side


@pytest.mark.parametrize(
    ("name", "held_out", "mode"),
    [
        ("val_loss", True, "min"),
        ("eval/wer", True, "min"),
        ("validAcc", True, "max"),
        ("Test/Top1", True, "max"),
        ("val_top1_error", True, "min"),
        ("held_out_loss", True, "min"),
        ("dev_F1", True, "max"),
        ("val/mIoU", True, "max"),
        ("val_mAP", True, "max"),
        ("val_dice_loss", True, "min"),
        ("eval_rougeL", True, "max"),
        ("val_energy", True, None),
        ("value_loss", False, "min"),
        ("latest_reward", False, "max"),
        ("eval_on_train_loss", False, "min"),
        ("eval_runtime", False, None),
        ("eval_samples_per_second", False, None),
        ("grad_accum", False, None),
        ("std_dev", False, None),
    ],
)
def test_what_a_name_says(name, held_out, mode):
    assert (is_held_out(name), mode_of(name)) == (held_out, mode)


def test_the_default_metric_is_a_validation_loss_where_there_is_one():
    names = ["eval_runtime", "val_energy", "test_loss", "val_acc", "val_aux_loss", "val_loss"]
    assert [best_held_out(names[: n + 1]) for n in range(len(names))] == [None, *names[1:]]


@pytest.mark.parametrize(
    ("name", "options", "verdict", "words"),
    [
        ("val_loss", {}, "pays", "lower counts as better"),
        ("val_acc", {}, "loses", "higher counts as better"),
        ("val_acc", {"mode": "min"}, "pays", "the name val_acc suggests max"),
        ("val_energy", {}, "pays", "If higher is, compare again with --mode max"),
        ("loss", {}, None, "only a training loss"),
        ("loss", {"metric": "loss"}, "pays", "held out because you named it"),
        ("lr", {}, None, "no metric to judge by"),
    ],
)
def test_the_metric_has_to_be_held_out_and_its_direction_is_stated(name, options, verdict, words):
    found = advisor.compare(*arms(LEAD, name), **options)
    assert found.verdict == verdict and words in str(found)


def test_one_seed_gets_the_command_that_would_settle_it_with_the_users_text_quoted():
    name = "it's $(val); loss"
    found = advisor.compare(*arms(([1.0], [0.1], [9.0]), name), metric=name, mode="max")
    assert found.verdict is None and "One seed" in found.summary
    assert shlex.split(re.search("`(.*)`", found.summary)[1]) == [
        *("gradsift", "trial", "--policy", "FILE", "--total-steps", "40"),
        *("--metric", name, "--mode", "max", "SCRIPT", "ARGS"),
    ]


def test_seeds_that_change_nothing_count_as_one():
    same = arms(([0.9] * 3, [1.0] * 3, [0.9] * 3), "val_acc")
    assert "ignore its seed" in advisor.compare(*same).summary
    varied = [[logging(run, *run.metrics, (0, "loss", run.info.id)) for run in arm] for arm in same]
    assert advisor.compare(*varied).verdict == "pays"


@pytest.mark.parametrize("as_scores", [False, True])
@pytest.mark.parametrize(("step", "verdict"), [(29, "pays"), (28, "pays"), (19, None)])
def test_the_control_must_be_evaluated_at_its_own_end(step, verdict, as_scores):
    three = arms(LEAD)
    three[2][1] = logging(three[2][1], (step, "val_loss", 1.41))
    scores = {run.info.id: run.metrics[0].value for arm in three for run in arm}
    found = advisor.compare(*three, metric="val_loss", scores=scores if as_scores else None)
    assert found.verdict == verdict
    assert ("Run 21 last logged val_loss at step 19" in found.summary) == (verdict is None)


def test_an_evaluation_that_one_arm_lacks_is_named():
    three = arms(LEAD, "loss")
    three[:2] = [[logging(r, *r.metrics, (39, "val_loss", 1)) for r in arm] for arm in three[:2]]
    found = advisor.compare(*three)
    assert found.verdict is None and "Run 20 did not log val_loss" in found.summary


@pytest.mark.parametrize(
    ("ours", "ms", "verdict"),
    [
        ([0.8, 0.91, 0.7], 75.0, "pays"),
        ([1.1, 1.0, 0.9], 75.0, None),
        ([1.2, 1.31, 1.1], 75.0, None),
        ([1.1, 1.0, 0.9], 100.0, "ties"),
        ([1.2, 1.31, 1.1], 100.0, "loses"),
    ],
)
def test_without_a_control_the_baseline_decides_only_what_it_can(ours, ms, verdict):
    found = advisor.compare(*arms((LEAD[0], ours), shapes=((40, 100.0), (40, ms))))
    assert found.verdict == verdict and ("no control" in found.summary) == (verdict is None)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    ("broken", "verdict"), [((0,), "pays"), ((1,), "loses"), ((2,), None), ((1, 2), None)]
)
def test_a_diverged_run_is_called_diverged_and_never_makes_a_policy_pay(broken, verdict, bad):
    finals = [[bad, *row[1:]] if arm in broken else row for arm, row in enumerate(LEAD)]
    found = advisor.compare(*arms(finals))
    assert found.verdict == verdict and "diverged" in str(found)
    assert not re.search(r"\b(nan|inf)\b", str(found))


def test_the_last_evaluation_counts_also_among_several_in_one_step(policy):
    for _ in range(2):
        case, model, optimizer = zoo.start("mlp")
        with gradsift.apply(model, optimizer, policy()) as run:
            for step in range(6):
                zoo.train(case, model, optimizer, 1)
                run.log(val_loss=9 - step, loss=step, gain=step)
                if step % 2:
                    run.log(accuracy=step)
            run.log(val_loss=1, accuracy=7, gain=8)
    found = api.compare(None, 1, 2, None, None, None, None)
    assert (found.metric, found.a.quality) == ("val_loss", 1)
    assert (found.a.metrics["accuracy"], found.a.metrics["loss"]) == (7, 2.5)
    assert api.compare(None, 1, 2, None, "gain", None, None).b.quality == 8
    known = read_run(locate(None), 1)
    assert read_run(locate(None), 1, known=known).last_logged == known.last_logged


@pytest.fixture(scope="module")
def trial_db(tmp_path_factory):
    db = tmp_path_factory.mktemp("trial") / "runs.db"

    def train(steps, seed, attach):
        case, model, optimizer = zoo.start("mlp", seed)
        with attach(model, optimizer) as run:
            zoo.train(case, model, optimizer, steps, run)
        lead = (1 + seed / 10) * (run.name.split("-")[1] == "policy")
        return {"error": 5 - lead, "val_acc": 5 + lead}

    policy = gradsift.Policy.model_validate_json(POLICY)
    gradsift.trial(train, policy, total_steps=4, metric="error", db=db)
    return db


@pytest.mark.parametrize(
    ("options", "mode", "verdict"),
    [
        ({}, "min", "pays"),
        ({"metric": "val_acc"}, "max", "pays"),
        ({"metric": "val_acc", "mode": "min"}, "min", "loses"),
        ({"mode": "max"}, "max", "loses"),
        ({"target": 4.5}, "min", "pays"),
        ({"control": "its own"}, "min", "pays"),
    ],
)
def test_no_choice_drops_a_trials_seeds_or_its_control(options, mode, verdict, trial_db):
    if "control" in options:
        options = {"control": read_run(trial_db, 2).trials[0].controls[0].run}
    flags = [word for key, value in options.items() for word in (f"--{key}", value)]
    query = "a=1&b=2" + "".join(f"&{key}={value}" for key, value in options.items())
    cache = RunCache(trial_db)
    printed = json.loads(cli("compare", 1, 2, "--db", trial_db, "--json", *flags))
    assert TestClient(create_api(cache, Links())).get(f"/compare?{query}").json() == printed
    assert (printed["against_control"]["pairs"], printed["mode"]) == (3, mode)
    assert printed["verdict"] == verdict
    query = query.replace("mode=min", "better=less").replace("mode=max", "better=more")
    page = str(router.draw(cache, Links(), f"/compare?{query}").content)
    assert printed["summary"] in page and "Control: " in page
    assert f"{'lower' if mode == 'min' else 'higher'} counts as better" in page
