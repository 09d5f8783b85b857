"""The project as a new user meets it: the wheel, the demo and the examples."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gradsift
from tests.forking import FORKED_PYTHON

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_quick_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    pip = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site)
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    run(*pip, *tmp_path.glob("*.whl"))
    assert (site / "gradsift/py.typed").exists()
    assert (site / "gradsift/dashboard/assets/style.css").exists()
    env = os.environ | {"PYTHONPATH": str(site)}
    assert gradsift.__version__ in run(site / "bin/gradsift", "--version", env=env)
    assert str(site) in run(FORKED_PYTHON, "-c", "import gradsift; print(gradsift)", env=env)

    Path("demo-policy-1.yaml").write_text("mine")
    command = (site / "bin/gradsift", "demo", "--quick", "--no-serve", "--json")
    result = json.loads(run(FORKED_PYTHON, *command, env=env))
    assert Path("demo-policy-1.yaml").read_text() == "mine"
    assert (
        gradsift.Policy.load(result["policy_file"]).predicted.time_saved
        == result["predicted_saving"]
    )
    assert len(gradsift.load(run="demo-policy").frame("skips"))
    assert result["control"]["steps"] == min(150, round(150 * (1 - result["measured_saving"])))
    for stage in ("baseline", "policy", "control"):
        # An untrained model scores ln 103 = 4.6.
        assert result[stage]["metrics"]["held_out_loss"] < 3.2


def test_the_example_runs():
    run(FORKED_PYTHON, ROOT / "examples/quickstart.py")
    # Whether so small a model is worth any rule is up to the machine.
    faster = gradsift.load(run="faster")
    rules = gradsift.recommend(total_steps=100).rules
    assert (faster.steps, bool(len(faster.frame("skips")))) == (100, bool(rules))


def test_the_trial_example_runs():
    shorter = (ROOT / "examples/trial.py").read_text().replace("STEPS = 150", "STEPS = 25")
    shorter = shorter.replace("text.held_out.unfold", "text.held_out[:2000].unfold")
    assert "control: " in run(FORKED_PYTHON, "-c", shorter)


def test_the_gru_demo_runs():
    command = ("-m", "gradsift", "demo", "--workload", "gru", "--quick", "--no-serve", "--json")
    result = json.loads(run(FORKED_PYTHON, *command))
    assert "through 128 time steps" in result["advice"]
    assert result["policy"]["metrics"]["held_out_loss"] < 3.2
