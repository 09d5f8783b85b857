import copy
import io
import time
import warnings

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import gradsift
from gradsift import advisor
from gradsift.store import locate, read_run
from tests import zoo
from tests.profiler.test_tracing import Clock, Slow
from tests.reference import everything, seed_everything

FREEZE = {"kind": "freeze", "layers": ["tokens", "positions"]}
DROP = {"kind": "branch_drop", "layers": ["blocks"], "rate": 0.5}


def flags(model):
    return [parameter.requires_grad for parameter in model.parameters()]


def test_no_rules_change_nothing(policy):
    case, model, optimizer = zoo.start("post_ln")
    zoo.train(case, model, optimizer, 4)
    expected = everything(model, optimizer)
    case, model, optimizer = zoo.start("post_ln")
    with gradsift.apply(model, optimizer, policy()):
        zoo.train(case, model, optimizer, 4)
    assert everything(model, optimizer) == expected
    assert gradsift.load().steps == 4


def test_between_steps_and_afterwards_the_model_is_the_users_own(policy, hooks_left):
    case, model, optimizer = zoo.start("pre_ln")
    model.positions.requires_grad_(False)
    theirs = flags(model)
    with (
        pytest.raises(ZeroDivisionError),
        gradsift.apply(model, optimizer, policy(FREEZE, *[*RULES.values()][1:])),
    ):
        for _ in range(4):
            zoo.train(case, model, optimizer, 1)
            with torch.no_grad():
                case.loss(model)
            assert flags(copy.deepcopy(model)) == flags(AveragedModel(model)) == theirs
            saved = io.BytesIO()
            torch.save((model, optimizer), saved)
            assert b"gradsift" not in saved.getvalue().replace(b"gradsift.demo.gpt", b"")
        case.loss(model)
        assert flags(model) == theirs
        raise ZeroDivisionError
    assert flags(model) == theirs
    assert hooks_left(optimizer) == 0
    assert gradsift.load().status == "failed"


RULES = {
    "freeze": FREEZE | {"after": "50%"},
    "branch_drop": DROP,
    "periodic": {"kind": "periodic", "layers": "blocks.0", "skip_every": 4, "fill": "stale"},
    "magnitude": {"kind": "magnitude", "layers": "blocks", "threshold": 1, "fill": "stale"},
    "fisher": {"kind": "fisher", "fraction": 0.4, "update_every": 3, "fill": "stale"},
}


@pytest.mark.parametrize("kinds", [*([kind] for kind in RULES), list(RULES)], ids="+".join)
def test_a_resumed_run_is_bit_identical(kinds, policy):
    warnings.filterwarnings("ignore", "The min_gap guard")
    chosen = policy(*map(RULES.get, kinds), warmup="20%", ramp="30%", min_gap=2)
    case, model, optimizer = zoo.start("pre_ln")
    with gradsift.apply(model, optimizer, chosen, total_steps=12):
        zoo.train(case, model, optimizer, 12)
    expected = everything(model, optimizer)
    assert set(gradsift.load().frame("skips")["rule"]) == set(kinds)

    for break_at in (0, 1, 7, 8):
        case, model, optimizer = zoo.start("pre_ln")
        with gradsift.apply(model, optimizer, chosen, total_steps=12) as run:
            zoo.train(case, model, optimizer, break_at)
            states = [part.state_dict() for part in (model, optimizer, run)]
            torch.save([states, torch.get_rng_state()], "checkpoint.pt")
        case, model, optimizer = zoo.start("pre_ln", seed=1)
        with gradsift.apply(model, optimizer, chosen, total_steps=12) as run:
            states, random_state = torch.load("checkpoint.pt", weights_only=True)
            for part, state in zip((model, optimizer, run), states, strict=True):
                part.load_state_dict(state)
            torch.set_rng_state(random_state)
            zoo.train(case, model, optimizer, 12 - break_at)
        assert everything(model, optimizer) == expected, break_at
        assert gradsift.load().frame("steps")["step"].tolist() == list(range(break_at, 12))


def test_a_state_that_does_not_belong_is_refused(policy):
    case, model, optimizer = zoo.start("resnet")
    with gradsift.apply(model, optimizer, policy(DROP)) as run:
        zoo.train(case, model, optimizer, 1)
        other = run.state_dict()
        with pytest.raises(gradsift.GradsiftError, match="before the run's first step"):
            run.load_state_dict(other)
    _, model, optimizer = zoo.start("pre_ln")
    with gradsift.apply(model, optimizer, policy(DROP)) as run:
        with pytest.raises(gradsift.GradsiftError, match="another model"):
            run.load_state_dict(other)
        with pytest.raises(gradsift.GradsiftError, match="not the state of an applied run"):
            run.load_state_dict(optimizer.state_dict())


def test_an_optimizer_that_has_stepped_needs_a_start_step(policy):
    case, model, optimizer = zoo.start("pre_ln")
    zoo.train(case, model, optimizer, 1)
    with (
        pytest.warns(gradsift.GradsiftWarning, match="start_step="),
        gradsift.apply(model, optimizer, policy(FREEZE)),
    ):
        zoo.train(case, model, optimizer, 1)
    with gradsift.apply(model, optimizer, policy(FREEZE, warmup=2), start_step=2):
        zoo.train(case, model, optimizer, 1)
    assert set(gradsift.load().frame("skips")["step"]) == {2}


def test_a_policy_for_another_model_is_refused_at_the_call_with_every_problem(policy, tmp_path):
    _, model, optimizer = zoo.start("resnet")
    chosen = policy(
        FREEZE, {"kind": "freeze", "layers": "stems", "after": "50%"}, source={"model": "GPT"}
    )
    with pytest.raises(gradsift.GradsiftError) as caught:
        gradsift.apply(model, optimizer, chosen)
    for part in (
        "total_steps=",
        "made for GPT",
        "'tokens'",
        "'positions'",
        "'stems'; the nearest names are stem",
    ):
        assert part in str(caught.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, make: {"policy": make(FREEZE, warmup="10%")}, "total_steps="),
        (lambda model, make: {"policy": make({"kind": "freeze"})}, "nothing would train"),
        (lambda model, make: {"policy": "absent.yaml"}, "no policy file"),
        (lambda model, make: {"policy": 3}, "must be a Policy"),
        (lambda model, make: {"total_steps": 0}, "total_steps must be"),
        (
            lambda model, make: {
                "model": torch.compile(model, backend="eager"),
                "policy": make(DROP),
            },
            "compiled",
        ),
        (
            lambda model, make: {"model": torch.nn.DataParallel(model)},
            "use DistributedDataParallel",
        ),
        (lambda model, make: {"optimizer": torch.optim.LBFGS(model.parameters())}, "LBFGS"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_the_call(change, message, policy):
    _, model, optimizer = zoo.start("pre_ln")
    arguments = {"model": model, "optimizer": optimizer, "policy": policy(FREEZE)}
    with pytest.raises(gradsift.GradsiftError, match=message):
        gradsift.apply(**arguments | change(model, policy))


@pytest.mark.parametrize(
    ("layers", "compiled", "message"),
    [("head", False, "'head' covers no residual branch"), ("blocks", True, "compiled")],
)
def test_the_rest_is_refused_before_the_first_update(layers, compiled, message, policy, hooks_left):
    case, model, optimizer = zoo.start("pre_ln")
    before = copy.deepcopy(model.state_dict())
    gradsift.apply(model, optimizer, policy(DROP | {"layers": layers}))
    with pytest.raises(gradsift.GradsiftError, match=message):
        zoo.train(case, torch.compile(model, backend="eager") if compiled else model, optimizer, 1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert hooks_left(optimizer) == 0
    assert gradsift.load().status == "failed"


def test_one_model_takes_one_policy_at_a_time(policy):
    _, model, optimizer = zoo.start("pre_ln")
    with (
        gradsift.apply(model, optimizer, policy(FREEZE)),
        pytest.raises(gradsift.GradsiftError, match="already applying"),
    ):
        gradsift.apply(model, optimizer, policy(DROP))


def test_no_rule_touches_the_random_generators_the_groups_or_the_state_dicts_keys(policy):
    def leftovers(*rules):
        seed_everything()
        case, model, optimizer = zoo.start("pre_ln")
        with gradsift.apply(model, optimizer, policy(*rules), total_steps=12):
            zoo.train(case, model, optimizer, 12)
            state = everything(model, optimizer)
            random = [state[name] for name in ("torch", "numpy", "python")]
            return random, list(model.state_dict()), optimizer.state_dict()["param_groups"]

    assert leftovers(*RULES.values()) == leftovers()


def test_the_flags_are_the_users_own_after_a_step_that_a_scaler_threw_away(policy):
    case, model, optimizer = zoo.start("pre_ln")
    scaler = torch.amp.GradScaler("cpu")
    with gradsift.apply(model, optimizer, policy(FREEZE)):
        zoo.train(case, model, optimizer, 1)
        scaler.scale(case.loss(model) * torch.inf).backward()
        scaler.step(optimizer)
        assert all(flags(model))
        model.tokens.requires_grad_(False)
        zoo.train(case, model, optimizer, 2)
    assert (model.tokens.weight.requires_grad, model.positions.weight.requires_grad) == (
        False,
        True,
    )


def test_the_run_records_the_time_that_it_saved(policy, monkeypatch, capsys):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", clock)
    model = torch.nn.Sequential(Slow(clock, 10, 40), Slow(clock, 10, 40))
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.apply(model, optimizer, policy({"kind": "freeze", "layers": 0}, warmup=10)):
        for _ in range(20):
            model(torch.randn(4)).sum().backward()
            optimizer.step()
    assert "skipped work in 10 of 20 steps" in capsys.readouterr().err
    report = advisor.report(read_run(locate(None)))
    assert (report.time_saved, report.held) == (pytest.approx(0.2), {"warmup": 10})
    assert "saved about 0.4 s, or 20%" in report.verdict
