"""A profile without an end, and `log_to`."""

import importlib.util
import json
import subprocess
import textwrap

import numpy as np
import pytest
import torch

import gradsift
from gradsift import advisor
from gradsift.profiler import plan, thinner
from gradsift.profiler.headline import Headline
from gradsift.records import run as run_records
from gradsift.store import locate, read_run
from gradsift.store.writer import thinning
from tests.command import cli
from tests.diagnosis.loops import loss_of, network, plain_step, trained
from tests.forking import FORKED_PYTHON


@pytest.fixture
def short(monkeypatch):
    """30 steps in detail, the latest 20 whole, and 25 between them."""
    for module in (plan, thinner, run_records):
        monkeypatch.setattr(module, "DETAILED_STEPS", 30)
    monkeypatch.setattr(thinner, "LATEST", 20)
    monkeypatch.setattr(thinner, "MOST_BETWEEN", 25)
    monkeypatch.setattr(thinning, "_LATEST", 20)


def watched(steps, count=300):
    """Each step's true norm of the last bias, and a reading of the run from its middle."""
    model, norms = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    with gradsift.profile(model, optimizer, steps=steps) as run:
        for step in range(count):
            optimizer.zero_grad()
            (loss := loss_of(model) * (300 if step == 101 else 1)).backward()
            norms.append(model[-1].bias.grad.norm().item())
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            run.log(loss=loss, **({"val_loss": step} if step % 25 == 7 else {}))
            if step % 50 == 0:
                run._writer.flush(10)
            if step == 150:
                earlier = read_run(locate(None))
    return np.array(norms), earlier


def test_old_steps_are_thinned_but_the_first_the_latest_and_the_spikes_stay(short):
    norms, earlier = watched(None)
    stored, data = gradsift.load(), read_run(locate(None))
    kept = sorted({*range(30), *range(30, 270, 16), *range(101 - 16, 103), *range(270, 300)})
    assert stored.frame("steps").step.tolist() == kept and stored.steps == 300
    bias = stored.frame("gradients").query("parameter == '3.bias'")
    np.testing.assert_allclose(bias.grad_norm_before_clip, norms[kept], rtol=1e-4)
    assert bias.dropna(subset="cosine").step.max() < 30
    logged = stored.frame("metrics").groupby("name").step.apply(list)
    assert (logged["loss"], logged["val_loss"]) == (kept, [*range(7, 300, 25)])
    assert read_run(locate(None), known=earlier).steps == data.steps
    report = advisor.report(data)
    assert [one.step for one in report.spikes] == [101]
    assert any("one step in 16" in note for note in report.notes)
    assert "thinned" in cli("compare", 1, 1, fails=True)


def test_a_profile_with_a_number_of_steps_is_never_thinned(short):
    watched(200, 200)
    assert gradsift.load().frame("steps").step.tolist() == list(range(200))


def test_a_million_steps_keep_five_thousand_at_most():
    steady, one = Headline(None, None, None, 1.0), thinner.Thinner(0)
    for step in range(999, 1_000_000, 1000):  # It acts only at these.
        latest = one.add(step, steady)
    assert 3000 <= sum(map(latest.keeps, range(1_000_999))) <= 5000


def test_a_function_gets_the_headline_statistics_and_each_finding_once():
    got, norms = [], []

    def take(model, optimizer, step):
        loss_of(model).backward()
        norms.append(torch.cat([one.grad.flatten() for one in model.parameters()]).norm().item())
        optimizer.step()

    trained(network(), 25, take, log_to=lambda step, values: got.append((step, dict(values))))
    sent = {step: values["gradsift/grad_norm"] for step, values in got if "gradsift/loss" in values}
    assert sent == pytest.approx({step: norms[step] for step in (0, 10, 20)}, rel=1e-5)
    key = "gradsift/findings/never_cleared"
    (step, text), *_ = ((step, values[key]) for step, values in got if key in values)
    assert step < 10 and "zero_grad" in text


def test_a_failing_tracker_costs_one_warning():
    def fail(step, values):
        raise ConnectionError("no route")

    with pytest.warns(gradsift.GradsiftWarning, match="no route") as caught:
        trained(network(), 25, plain_step, log_to=fail)
    assert len(caught) == 1 and gradsift.load().steps == 25


def test_an_unknown_tracker_is_refused_at_once():
    with pytest.raises(gradsift.GradsiftError, match="'wandb', 'mlflow' or a function, not 'tb'"):
        trained(network(), 1, log_to="tb")
    assert "or all, not 'many'" in cli("run", "--steps", "many", __file__, fails=True)


SCRIPT = """
import torch
{before}
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(25):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    {each}
{after}
"""
# The gradient is never cleared, so its norm at step n is (n + 1) times the root of 10.
NORMS = [(step + 1) * 10**0.5 for step in (0, 10, 20)]


def run_with(tracker, tmp_path, before="", each="", after=""):
    if importlib.util.find_spec(tracker) is None:
        pytest.skip(f"{tracker} is not installed.")
    (tmp_path / "train.py").write_text(SCRIPT.format(before=before, each=each, after=after))
    command = [FORKED_PYTHON, "-m", "gradsift", "run", "--steps", "all", "--log-to", tracker]
    done = subprocess.run([*command, "train.py"], capture_output=True, text=True)
    assert done.returncode == 0 and "could not log" not in done.stderr, done.stderr
    return done.stdout


def test_tensorboard(tmp_path):
    run_with("tensorboard", tmp_path)
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    [folder] = (tmp_path / "runs").iterdir()
    events = EventAccumulator(str(folder)).Reload()
    assert [one.value for one in events.Scalars("gradsift/grad_norm")] == pytest.approx(NORMS)
    assert "gradsift/findings/never_cleared/text_summary" in events.Tags()["tensors"]


def test_wandb_gets_them_in_the_users_run_without_moving_its_step(tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    after = "print(json.dumps([run.step, dict(run.summary)])); run.finish()"
    printed = run_with(
        "wandb", tmp_path, "import json, wandb; run = wandb.init()", "run.log({'own': step})", after
    )
    step, summary = json.loads(printed)
    assert step == 25 and summary["gradsift/grad_norm"] == pytest.approx(NORMS[-1])
    assert "zero_grad" in summary["gradsift/findings/never_cleared"]


def test_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    after = """
        import mlflow
        mlflow.flush_async_logging()
        client = mlflow.MlflowClient()
        [run] = client.search_runs([client.get_experiment_by_name("gradsift").experiment_id])
        history = client.get_metric_history(run.info.run_id, "gradsift/grad_norm")
        print(json.dumps([sorted(one.value for one in history), run.data.tags]))
        assert mlflow.active_run() is None
    """
    norms, tags = json.loads(
        run_with("mlflow", tmp_path, "import json", "", textwrap.dedent(after))
    )
    assert norms == pytest.approx(NORMS) and "zero_grad" in tags["gradsift/findings/never_cleared"]
