"""Scripts and trainers under a real `torchrun`."""

from pathlib import Path

import pytest

import gradsift
from gradsift.store import list_runs, read_run
from tests.forking import FORKED_PYTHON
from tests.ranks.launch import ROOT, torchrun
from tests.ranks.old_torch import SHARDS_ON_CPU

EXAMPLE = ROOT / "examples/with_torchrun.py"
FREEZE = 'format: 1\nguards: {warmup: 0}\nrules: [{kind: freeze, layers: ["0"], after: 50%}]\n'


def the_run():
    db = Path("gradsift.db").absolute()
    [info] = list_runs(db)
    assert info.status == "finished"
    return read_run(db)


def test_the_example_applies_a_policy_under_ddp():
    Path("policy.yaml").write_text(FREEZE)
    said = torchrun(EXAMPLE, "--policy", "policy.yaml", python=FORKED_PYTHON)
    assert [skip.step for skip in the_run().skips] == list(range(30, 60))
    assert said.count("The policy skipped work in 30 of 60 steps") == 1


def write_unedited_script():
    script = EXAMPLE.read_text().replace("import gradsift", "from unittest.mock import MagicMock")
    Path("train.py").write_text(script.replace("gradsift.", "MagicMock()."))


def test_an_unedited_ddp_script_takes_a_policy():
    write_unedited_script()
    Path("policy.yaml").write_text(FREEZE)
    options = "--policy", "policy.yaml", "--total-steps", "60"
    torchrun("-m", "gradsift", "run", *options, "train.py", python=FORKED_PYTHON)
    assert [skip.step for skip in the_run().skips] == list(range(30, 60))


@pytest.mark.skipif(not SHARDS_ON_CPU, reason="In this torch, FSDP2 needs an accelerator.")
def test_an_unedited_sharded_script_is_profiled_to_its_last_step():
    write_unedited_script()
    said = torchrun("-m", "gradsift", "run", "train.py", "--fsdp", python=FORKED_PYTHON)
    data = the_run()
    assert (data.model.engine, len(data.series["grad_norm"].steps)) == ("FSDP2", 60)
    assert said.count("profiled 60 steps") == 1


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_a_trainers_callback_applies_a_policy_on_two_ranks(trainer):
    torchrun("-m", "tests.ranks.trainers", trainer, python=FORKED_PYTHON)
    assert (the_run().model.engine, the_run().model.ranks) == ("DDP", 2)
    assert len(gradsift.load().frame("skips"))
    assert Path("weights.0").read_bytes() == Path("weights.1").read_bytes()
