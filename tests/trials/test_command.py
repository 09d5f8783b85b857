"""`gradsift trial` on real processes, whose clock is made up so that no test is timed."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import psutil
import pytest

import gradsift
from gradsift.store import list_runs, locate, read_run
from gradsift.trials import progress
from gradsift.trials.folder import TrialFolder, named_files
from tests.command import cli
from tests.forking import FORKED_PYTHON
from tests.ranks.launch import torchrun

#: A step takes 100 ms, or 60 with its first layer frozen. Each process is slower than the last,
#: and the first with the policy slows down again just as the freezing starts.
SCRIPT = """
import json, os, subprocess, sys, time
from pathlib import Path
import torch
import settings

steps, seed = int(sys.argv[1]), int(sys.argv[2].removeprefix("--seed="))
with open("calls", "a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
number, now = len(Path("calls").read_text().splitlines()), 0.0
if number in (1, 4):
    worker = subprocess.Popen(["sleep", "600"])
    Path("pids.tmp").write_text(f"{os.getpid()} {worker.pid}")
    Path("pids.tmp").rename(f"pids{number}")
time.perf_counter = lambda: now
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
optimizer, learnt = torch.optim.SGD(model.parameters()), 0
for step in range(steps):
    optimizer.zero_grad()
    loss = model(torch.ones(4)).sum()
    slow = 1 + number / 2 + (number == 3 and step >= 10)
    now += 0.03 * slow
    loss.backward()
    full = model[0].weight.grad is not None
    now += (0.07 if full else 0.03) * slow
    learnt += 1 if full else settings.WORTH - seed / 100
    optimizer.step()
    if (number, step) in ((1, 30), (4, 5)):  # The profile has ended by step 30.
        time.sleep(600)
print("val accuracy:", learnt)
"""
#: The command, with forked runs and an advisor that always recommends `advice.yaml`.
GRADSIFT = f"""
import sys, types
import gradsift, gradsift.cli, gradsift.trials.script
advice = types.SimpleNamespace(verdict="It should save time.", cautions=())
gradsift.trials.script.advise = lambda *_: (gradsift.Policy.load("advice.yaml"), advice)
sys.executable = {FORKED_PYTHON!r}
gradsift.cli.main()
"""
FREEZE = "format: 1\nguards: {warmup: 10, ramp: 0}\nrules: [{kind: freeze, layers: ['0']}]\n"
LOOP = """
import sys, torch, gradsift
def train(steps, evaluate=lambda step: None):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for step in range(steps):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        evaluate(step)
steps = int(sys.argv[1])
"""


@pytest.fixture(autouse=True)
def files(tidy, monkeypatch):
    monkeypatch.setattr(sys, "executable", FORKED_PYTHON)
    Path("advice.yaml").write_text(FREEZE)
    Path("command.py").write_text(GRADSIFT)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(pids):
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def test_a_killed_trial_resumes_and_its_verdict_ignores_the_drift():
    Path("train.py").write_text(SCRIPT)
    Path("settings.py").write_text("WORTH = 0.9")
    text = '{"a": {b}} $(touch x); {}'
    options = "--total-steps", "50", "--seeds", "2", "--metric", "val_acc", "--pattern", r"y: (\S+)"
    command = ["trial", *options, "--json", "train.py", "{steps}", "--seed={seed}", text]
    with subprocess.Popen([FORKED_PYTHON, "-m", "command", *command]) as first:
        until(lambda: Path("pids4").exists() or first.poll() is not None)
        first.kill()
    until(lambda: gone((Path("pids1").read_text() + " " + Path("pids4").read_text()).split()))

    found = json.loads(printed := cli(*command))
    # 10 steps of 100 ms and 40 of 60 ms take as long as 34 plain ones. The first is not timed.
    asked = [(50, 0)] * 3 + [(50, 1)] * 3 + [(34, 0), (34, 1)]
    assert calls() == [[str(steps), f"--seed={seed}", text] for steps, seed in asked]
    assert read_run(locate(None), "trial-profile").info.steps == 20
    assert (found["verdict"], found["mode"]) == ("pays", "max")
    assert found["measured_saving"] == pytest.approx(1 - (9 + 40 * 0.6) / 49, abs=1e-4)
    assert found["against_control"]["mean"] == pytest.approx(10 + 40 * 0.895 - 34)
    assert found == json.loads(cli("compare", found["a"]["id"], found["b"]["id"], "--json"))

    assert cli(*command) == printed and len(calls()) == 8
    assert len(read_run(locate(None), found["b"]["id"]).trials) == 1
    [policy] = Path().glob("gradsift-trials/train-*/policy.yaml")
    command.remove("--json")
    assert f"{found['summary']}\n" in (shown := cli(*command)) and str(policy) in shown

    policy.write_text(FREEZE.replace("'0'", "'stem'"))
    assert "no layer is named 'stem'" in cli(*command, fails=True)
    Path("settings.py").write_text("print('so far'); raise SystemExit(3)")
    said = cli(*command, fails=True)
    assert "settings.py has changed" in said and "trial-profile failed with exit code 3" in said
    assert "\n    so far\n" in said


def test_ctrl_c_ends_the_run_and_says_how_to_go_on():
    Path("train.py").write_text("import os, time; open(f'pid{os.getpid()}', 'w'); time.sleep(600)")
    command = [FORKED_PYTHON, "-m", "command", "trial", "--total-steps=50", "train.py", "{steps}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as trial:
        until(lambda: any(Path().glob("pid*")) or trial.poll() is not None)
        trial.send_signal(signal.SIGINT)
        assert trial.stderr.read().endswith("give the same command again.\n")
    assert trial.returncode == 130 and gone([next(Path().glob("pid*")).name[3:]])


def test_advice_without_rules_ends_the_trial_after_the_profile():
    Path("train.py").write_text(f"{LOOP}train(steps)")  # It learns nothing.
    found = json.loads(cli("trial", "--total-steps=300", "--json", "train.py", "{steps}"))
    assert found["verdict"] is None and found["summary"].startswith("There is no policy to try.")
    assert [(run.kind, run.steps) for run in list_runs(locate(None))] == [("profile", 30)]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("train(10**9)", "asked for 20 steps and made over 21"),
        ("train(5)", "asked for 20 steps and made 5"),
        ("print('hello')", "trained no model with a torch.optim optimizer.*\n    hello"),
        ("torch.manual_seed(0); train(steps)", r"sets its own seed \(0\)"),
        ("train(steps); train(steps)", "2 models or optimizers in turn, for 20, 20 steps"),
        ("train(steps, lambda n: n == 9 and gradsift.log(val_loss=1))", "after 10 of its 20"),
    ],
)
def test_a_script_that_cannot_be_tried_stops_the_trial_in_its_first_run(code, message):
    Path("train.py").write_text(LOOP + code)
    said = cli(
        "trial", "--total-steps=20", "--policy=advice.yaml", "train.py", "{steps}", fails=True
    )
    assert re.search(message, said) and "run 2 of" not in said


def test_a_run_without_the_metric_shows_its_output_and_is_kept():
    Path("train.py").write_text(
        f"{LOOP}train(steps); gradsift.log(score=3, num_tokens=9); print('bye')"
    )
    command = "--total-steps=20", "--policy=advice.yaml", "train.py", "{steps}"
    for options in ((), ("--metric", "scor")):
        said = cli("trial", *options, *command, fails=True)
        assert re.search("It logged loss, score. Name one with --metric.*\n    bye\n$", said)
    assert len(list_runs(locate(None))) == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--total-steps 50 train.py --steps 50", "have no {steps}"),
        ("train.py {steps}", "Pass --total-steps"),
        ("--total-steps 10 train.py {steps}", "at least 20"),
        ("--total-steps 50 --pattern (.) train.py {steps}", "needs a name"),
        ("--total-steps 50 --policy absent.yaml train.py {steps}", "no policy file"),
    ],
)
def test_a_mistake_in_the_command_is_refused_at_once(command, message):
    Path("train.py").touch()
    assert message in cli("trial", *command.split(), fails=True)
    assert not Path("gradsift-trials").exists()


def test_a_run_is_kept_only_while_what_it_read_is_unchanged(runs_db):
    script, data = Path("train.py"), read_run(runs_db, 2)
    for name in ("train.py", "config.yaml", "results.json"):
        Path(name).write_text("1")

    def kept(settings="a", key="run"):
        return TrialFolder(script, runs_db, settings).finished(key) is not None

    folder = TrialFolder(script, runs_db, "a")
    folder.path.mkdir(parents=True)
    named = named_files(["--config=config.yaml", "results.json", "x" * 5000])
    os.utime("results.json", (0, 0))  # As if the run had written it.
    folder.keep("run", data, {}, {}, named)
    Path("results.json").write_text("2")
    assert kept() and not kept(settings="b") and not kept(key="another policy")
    for name in ("train.py", "config.yaml"):
        Path(name).write_text("2")
        assert not kept()
        Path(name).write_text("1")
    Path("config.yaml").write_text("2")
    with pytest.raises(gradsift.GradsiftError, match=r"config\.yaml changed during the trial"):
        folder.keep("next", data, {}, {}, named_files(["config.yaml"]))


def test_the_trials_length_is_said_within_seconds_of_its_first_step(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: now))
    with progress.Progress(9).run("baseline", 1000) as on_step:
        for now in range(20, 51):  # 20 s to start, and then two steps a second.
            on_step(2 * (now - 20))
            if now == 24:
                assert f"take about {(9 * 520 - 24) / 60:.0f} min" in capsys.readouterr().err
    assert not capsys.readouterr().err.count("take about")


def test_a_torchrun_job_is_profiled_and_tried_on_every_rank():
    ddp = """
import sys, torch, gradsift, torch.distributed as dist
dist.init_process_group("gloo")
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(int(sys.argv[1])):
    optimizer.zero_grad()
    model(torch.randn(4)).square().sum().backward()
    optimizer.step()
gradsift.log(val_loss=net[1].bias.sum())
print(f"rank {dist.get_rank()} has seed {torch.initial_seed()}")
dist.destroy_process_group()
"""
    Path("train.py").write_text(ddp)
    command = "trial", "--total-steps=30", "--seeds=1", "train.py", "{steps}"
    said = torchrun("-m", "command", *command, python=FORKED_PYTHON)
    assert said.count("trial run 1 of 3") == 1
    runs = [read_run(locate(None), run.id) for run in list_runs(locate(None))]
    assert {(run.model.ranks, run.info.status) for run in runs} == {(2, "finished")}
    assert [run.info.steps for run in runs[:3]] == [20, 30, 30] and len(runs[2].skips) == 20
    assert runs[2].trials[0].metric == "val_loss"
    seeds = {
        role: sorted(
            re.findall("seed .*", log.read_text())[0]
            for log in Path().glob(f"*/*/trial-{role}-*.log")
        )
        for role in ("baseline", "policy")
    }
    assert seeds["baseline"] == seeds["policy"] and len(set(seeds["policy"])) == 2
