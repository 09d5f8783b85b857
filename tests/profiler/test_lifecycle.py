import copy
import io
import subprocess
import sys
import time
import warnings

import pytest
import torch
from torch import nn

import gradsift
from gradsift.attach.device import tensors, timeline
from gradsift.attach.graph import calls
from gradsift.profiler.kernels import kernel_step
from gradsift.profiler.statistics import collector
from gradsift.profiler.timing import branch_effects
from gradsift.store import list_runs, locate
from tests import zoo
from tests.forking import FORKED_PYTHON
from tests.reference import everything


def test_hooks_come_off_after_the_last_step_while_training_goes_on(hooks_left, capsys):
    case, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer, steps=3, name="first") as run:
        zoo.train(case, model, optimizer, 3, run)
        assert hooks_left(optimizer) == 0
        assert gradsift.load().status == "finished"
        zoo.train(case, model, optimizer, 4, run)
        run.log(late=1.0)
    stored = gradsift.load()
    assert (stored.id, stored.name, stored.steps) == (run.id, "first", 3)
    assert stored.frame("metrics")[["step", "name"]].values.tolist() == [
        [n, "loss"] for n in range(3)
    ]
    said = capsys.readouterr().err.splitlines()
    assert len(said) == 3
    assert "Too few steps" in said[1]
    assert "gradsift dashboard" in said[2]


def test_ending_does_not_disturb_hooks_that_were_added_later(hooks_left):
    case, model, optimizer = zoo.start("mlp")
    fired = []
    with gradsift.profile(model, optimizer, steps=2), gradsift.profile(model, optimizer, steps=2):
        theirs = optimizer.register_step_post_hook(lambda *_: fired.append(1))
        zoo.train(case, model, optimizer, 6)
    theirs.remove()
    assert len(fired) == 6
    assert hooks_left(optimizer) == 0
    assert [run.steps for run in list_runs(locate(None))] == [2, 2]


def test_steps_can_be_read_while_the_run_goes_on():
    case, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 5)
        deadline = time.monotonic() + 30
        while (stored := gradsift.load()).steps < 5 and time.monotonic() < deadline:
            time.sleep(0.05)
        assert (stored.status, stored.steps) == ("running", 5)


@pytest.mark.parametrize(
    ("error", "status"),
    [(ValueError(), "failed"), (KeyboardInterrupt(), "interrupted"), (SystemExit(0), "finished")],
)
def test_an_exception_passes_through_and_the_steps_are_kept(error, status):
    case, model, optimizer = zoo.start("mlp")
    with pytest.raises(type(error)), gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 2)
        case.loss(model)
        raise error
    assert (gradsift.load().status, gradsift.load().steps) == (status, 2)


SCRIPT = """
import os, sys, time, torch, gradsift
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
gradsift.profile(model, optimizer)
for _ in range(3):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""
NO_WEB = 'assert not {"dash", "fastapi", "flask", "plotly", "uvicorn"} & set(sys.modules)'
KILLED = "while gradsift.load().steps < 3: time.sleep(0.05)\nos.kill(os.getpid(), 9)"


@pytest.mark.parametrize(
    ("ending", "status"), [(NO_WEB, "finished"), ("1/0", "failed"), (KILLED, "lost")]
)
def test_without_with_the_run_ends_with_its_process(ending, status):
    python = sys.executable if ending == NO_WEB else FORKED_PYTHON
    subprocess.run([python, "-c", SCRIPT + ending], timeout=120, check=ending == NO_WEB)
    assert (gradsift.load().status, gradsift.load().steps) == (status, 3)


def test_log_belongs_to_the_latest_backward_pass():
    case, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer, start_step=100) as run:
        for step in range(2):
            for micro_batch in range(2):
                case.loss(model).backward()
                run.log(before=10 * step + micro_batch)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            run.log(after=torch.tensor([step]))
    assert gradsift.load().frame("metrics").values.tolist() == [
        [100, "before", 0.5],
        [100, "after", 0.0],
        [101, "before", 10.5],
        [101, "after", 1.0],
    ]


def test_a_value_that_is_no_number_is_one_warning():
    _, model, optimizer = zoo.start("mlp")
    with (
        pytest.warns(gradsift.GradsiftWarning) as caught,
        gradsift.profile(model, optimizer) as run,
    ):
        run.log(loss=torch.ones(3), fine=2)
        run.log(loss=None)
    assert len(caught) == 1
    assert gradsift.load().frame("metrics")["name"].tolist() == ["fine"]


def boom(*args, **kwargs):
    raise RuntimeError("planted")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (collector.StatisticsCollector, "before_update"),
        (collector.StatisticsCollector, "after_update"),
        (calls.ModuleCalls, "_leave"),
        (branch_effects.BranchEffects, "found"),
        (branch_effects.BranchEffects, "watch"),
        (kernel_step, "operators"),
        (collector.StatisticsCollector, "_store"),
        (tensors.Sampler, "take"),
        (timeline.Timeline, "switch"),
    ],
)
def test_a_bug_of_ours_is_one_warning_and_training_goes_on(owner, name, monkeypatch, hooks_left):
    case, model, optimizer = zoo.start("resnet")
    zoo.train(case, model, optimizer, 6)
    expected = everything(model, optimizer)
    monkeypatch.setattr(owner, name, boom)
    case, model, optimizer = zoo.start("resnet")
    with pytest.warns(gradsift.GradsiftWarning, match="planted") as caught:
        run = gradsift.profile(model, optimizer)
        zoo.train(case, model, optimizer, 6, run)
    assert len(caught) == 1
    assert everything(model, optimizer) == expected
    assert hooks_left(optimizer) == 0


def test_warnings_as_errors_do_not_end_training(monkeypatch, capsys):
    monkeypatch.setattr(collector.StatisticsCollector, "before_update", boom)
    case, model, optimizer = zoo.start("mlp")
    with warnings.catch_warnings(), gradsift.profile(model, optimizer):
        warnings.simplefilter("error")
        zoo.train(case, model, optimizer, 2)
    assert "planted" in capsys.readouterr().err


def test_a_step_that_raised_does_not_hide_the_next_ones():
    case, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer):
        with pytest.raises(RuntimeError, match="planted"):
            optimizer.step(boom)
        zoo.train(case, model, optimizer, 3)
    assert gradsift.load().steps == 3


def test_the_model_saves_and_copies_at_any_step_and_the_copy_records_nothing():
    case, model, optimizer = zoo.start("post_ln")
    with gradsift.profile(model, optimizer):
        for _ in range(6):
            loss = case.loss(model)
            saved = io.BytesIO()
            torch.save((model, optimizer), saved)
            assert b"gradsift" not in saved.getvalue()
            zoo.train(case, *copy.deepcopy((model, optimizer)), 1)
            loss.backward()
            optimizer.step()
    assert gradsift.load().steps == 6


def test_a_dict_of_modules_and_wrappers_give_plain_names():
    class Wrapper:
        def __init__(self, optimizer):
            self.optimizer = optimizer

    first, second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()])
    with gradsift.profile({"a": nn.DataParallel(first), "b": second}, Wrapper(optimizer)):
        second(first(torch.ones(2, device=first.weight.device))).sum().backward()
        optimizer.step()
    frame = gradsift.load().frame("gradients")
    assert frame[["parameter", "layer"]].values.tolist() == [["a.weight", "a"], ["b.weight", "b"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"steps": 1.5}, "steps must be"),
        ({"start_step": -1}, "start_step must be"),
        ({"detail": "fast"}, "'light', 'standard' or 'full'"),
        ({"name": "12"}, "not all digits"),
        ({"model": "net"}, "torch.nn.Module"),
        ({"optimizer": []}, "torch.optim.Optimizer"),
        ({"model": nn.Linear(1, 1)}, "holds none of this model's parameters"),
        ({"db": "mysql://me:secret@localhost/runs"}, "SQLite or PostgreSQL"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(options, message, tmp_path):
    _, model, optimizer = zoo.start("mlp")
    with pytest.raises(gradsift.GradsiftError, match=message) as caught:
        gradsift.profile(**{"model": model, "optimizer": optimizer} | options)
    assert "secret" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_a_long_profile_is_not_read_back_into_the_training_process(monkeypatch, capsys):
    monkeypatch.setattr("gradsift.profiler.closing.DETAILED_STEPS", 3)
    monkeypatch.setattr("gradsift.profiler.closing._MOST_SUMMED_UP", 20)
    for steps, pointed in [(3, False), (4, True)]:
        case, model, optimizer = zoo.start("mlp")
        with gradsift.profile(model, optimizer):
            zoo.train(case, model, optimizer, steps)
        said = capsys.readouterr().err
        assert f"profiled {steps} steps" in said
        assert ("gradsift report" in said, "Too few steps" in said) == (pointed, not pointed)


@pytest.mark.parametrize("place", ["advisor.report", "profiler.closing.read_run"])
def test_a_summary_that_fails_is_one_warning_that_says_how_to_see_the_run(place, monkeypatch):
    monkeypatch.setattr(f"gradsift.{place}", boom)
    case, model, optimizer = zoo.start("mlp")
    with (
        pytest.warns(gradsift.GradsiftWarning, match="Run 1 .* is stored.*planted") as caught,
        gradsift.profile(model, optimizer, steps=2),
    ):
        zoo.train(case, model, optimizer, 3)
    [warning] = caught
    assert "gradsift dashboard --db " in str(warning.message)
    assert (gradsift.load().status, gradsift.load().steps) == ("finished", 2)
