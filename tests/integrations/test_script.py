"""`gradsift run`, on real scripts in real processes."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gradsift
from gradsift.integrations._finder import Finder
from tests.forking import FORKED_PYTHON

EXAMPLE = Path(__file__).parents[2] / "examples/plain_script.py"
RUN = [FORKED_PYTHON, "-m", "gradsift", "run"]
#: For a script that must be the first to import torch.
FRESH_RUN = [sys.executable, *RUN[1:]]
LOOP = """
import os, sys, time
assert "torch" not in sys.modules
import torch, beside
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
def train(batches):
    for x in batches:
        model(x).sum().backward()
        optimizer.step()
"""


def script(text):
    Path("folder").mkdir()
    Path("folder/beside.py").write_text("")
    Path("folder/train.py").write_text(LOOP + text)
    return "folder/train.py"


def finish(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_example_is_profiled_unchanged_and_then_takes_a_policy(policy):
    plain = finish(FORKED_PYTHON, EXAMPLE, "--steps", "12")
    watched = finish(*RUN, "--steps", "10", "--name", "first", EXAMPLE, "--steps", "12")
    assert (watched.returncode, watched.stdout) == (0, plain.stdout)
    found = gradsift.load(run="first")
    assert list(found.frame("metrics").step) == list(found.frame("steps").step) == list(range(10))
    assert set(found.frame("timings").layer) >= {"", "0", "4"}

    policy({"kind": "freeze", "layers": "0", "after": "50%"}).save("policy.yaml")
    options = "--policy", "policy.yaml", "--total-steps", "20", "--start-step", "8"
    assert finish(*RUN, *options, EXAMPLE, "--steps", "4").returncode == 0
    assert list(gradsift.load().frame("skips").step) == [10, 11]
    refused = finish(*RUN, "--policy", "policy.yaml", EXAMPLE)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "--total-steps" in refused.stderr


def test_arguments_spawned_workers_and_the_exit_code_pass_through():
    file = script("""
class Rows(torch.utils.data.Dataset):
    __len__, __getitem__ = lambda self: 3, lambda self, at: torch.ones(2)
if __name__ == "__main__":
    os.chdir("folder")
    train(torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn"))
    print(sys.argv)
    sys.exit(7)
""")
    done = finish(*FRESH_RUN, file, "--db", "x", "--", "--help")
    assert (done.returncode, done.stdout) == (7, f"{[file, '--db', 'x', '--', '--help']}\n")
    assert (gradsift.load().status, gradsift.load().steps) == ("failed", 3)


def test_ctrl_c_reaches_the_script():
    file = script("train(torch.ones(3, 2)); print(flush=True); time.sleep(100)")
    process = subprocess.Popen([*FRESH_RUN, file], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1].endswith(b"KeyboardInterrupt\n")
    assert process.returncode == -signal.SIGINT
    assert (gradsift.load().status, gradsift.load().steps) == ("interrupted", 3)


def test_a_script_with_no_training_or_none_at_all_is_named():
    Path("idle.py").write_text("print('done')")
    done = finish(*FRESH_RUN, "idle.py")
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert "found no training in idle.py" in done.stderr
    assert "There is no script at typo.py" in finish(*RUN, "typo.py").stderr
    assert not Path("gradsift.db").exists()


@pytest.fixture
def find():
    """Runs a function under a finder, and gives the model and optimizers, or the error."""

    def run(train, *names):
        results = []
        finder = Finder(names, lambda *pair: results.append(pair), results.append)
        try:
            kept = train()
        finally:
            finder.stop()
        [result] = results
        return result, kept

    return run


def test_the_whole_model_is_found_when_only_a_part_trains_or_is_called(find):
    def train():
        model = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 2)})
        teacher = nn.Linear(2, 2)
        torch.optim.lr_scheduler.StepLR(torch.optim.SGD(teacher.parameters()), 1)
        optimizer = torch.optim.SGD(model.parameters())
        with torch.no_grad():
            teacher(torch.ones(2))
        model.head(model.body(torch.ones(2)))
        return model, [optimizer]

    found, expected = find(train)
    assert found == expected


def test_parts_under_one_optimizer_are_one_model(find):
    def train():
        encoder, decoder = nn.Linear(2, 2), nn.Linear(2, 2)
        optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()])
        decoder(encoder(torch.ones(2)))
        return {"encoder": encoder, "decoder": decoder}, [optimizer]

    found, expected = find(train)
    assert found == expected


def test_two_models_need_a_name(find):
    def train():
        critic, actor = nn.Linear(2, 2), nn.Linear(2, 2)
        optimizers = [torch.optim.SGD(one.parameters()) for one in (critic, actor)]
        critic(torch.ones(2))
        return actor, optimizers[1:]

    assert "which model is meant: actor or critic" in str(find(train)[0])
    assert "choose from" in str(find(train, "atcor")[0])
    found, expected = find(train, "actor")
    assert found == expected


def test_a_model_that_shows_no_call_is_found_at_its_backward_pass(find):
    def train():
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        model.forward(torch.ones(2)).sum().backward()
        return model, [optimizer]

    found, expected = find(train)
    assert found == expected
