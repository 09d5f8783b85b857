"""`gradsift.log`, `--pattern`, and what trainers log."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch

import gradsift
from gradsift.attach.lifecycle import metric_logger
from tests import zoo
from tests.command import cli


def stored(name, run=None):
    rows = gradsift.load(run=run).frame("metrics")
    return {row.step: row.value for row in rows.itertuples() if row.name == name}


def test_without_a_run_log_does_nothing_and_loads_no_torch():
    code = "import sys, gradsift; gradsift.log(a=1); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@pytest.mark.parametrize("waiting_calls", [0, 20])
def test_log_goes_on_after_a_profiles_last_step(hooks_left, monkeypatch, waiting_calls):
    monkeypatch.setattr(metric_logger, "_WAITING_CALLS", waiting_calls)
    case, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer, steps=4, start_step=10):
        for done in (3, 6, 9):
            zoo.train(case, model, optimizer, 3)
            gradsift.log(score=torch.tensor(done))
    assert hooks_left(optimizer) == 0
    assert stored("score") == {12: 3, 15: 6, 18: 9}
    assert (gradsift.load().status, gradsift.load().steps) == ("finished", 4)


def test_log_goes_to_the_latest_run_after_its_end_and_keeps_no_model_alive(policy):
    case, model, optimizer = zoo.start("mlp")
    gradsift.profile(model, optimizer).close()
    with gradsift.apply(model, optimizer, policy()):
        zoo.train(case, model, optimizer, 2)
    weight = weakref.ref(next(model.parameters()))
    del model, optimizer
    gc.collect()
    assert weight() is None
    gradsift.log(self=0.5)
    with pytest.warns(gradsift.GradsiftWarning, match="'other' is ignored"):
        gradsift.log(self=0.25, other="text")
    assert (stored("self", 1), stored("self", 2)) == ({}, {1: 0.5, 2: 0.25})


LOOP = """
import logging, sys, torch, gradsift
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
def step():
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


def test_a_pattern_reads_both_streams_and_leaves_them_as_they_were(run_script, capsys):
    script = """
print("err 99")
step(); print("err", 0.5, "and more")
step(); print("nothing here")
step(); logging.StreamHandler().emit(logging.makeLogRecord({"msg": "\\x1b[1merr 2e-1\\x1b[0m"}))
step(); print("err 7%\\rerr n/a\\r", end="")
step(); print("err 3"); print("err 4.", end="")
"""
    run_script(LOOP + script, "--steps", 2, "--metric", "it's", "--pattern", r"err (\S+)")
    assert stored("it's") == {0: 0.5, 2: 0.2, 3: 7, 4: 4}
    assert list(stored("loss")) == [0, 1]
    assert capsys.readouterr().out == (
        "err 99\nerr 0.5 and more\nnothing here\nerr 7%\rerr n/a\rerr 3\nerr 4."
    )
    assert "write" not in vars(sys.stdout)


@pytest.mark.parametrize(("pattern", "said"), [("x(y)", "No line"), (r"a (\w+)", "matched 'b'")])
def test_a_pattern_that_finds_nothing_says_so(run_script, capsys, pattern, said):
    run_script(LOOP + "step(); print('a b')", "--metric", "m", "--pattern", pattern)
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--pattern", "(.)"], "needs a name"),
        (["--metric", "m"], "pass --pattern too"),
        (["--metric", "m", "--pattern", "("], "not a regular expression"),
        (["--metric", "m", "--pattern", "."], "has no group"),
    ],
)
def test_a_bad_pattern_is_refused(options, said):
    assert said in cli("run", *options, __file__, fails=True)


def test_a_scripts_own_loss_is_never_mixed_with_that_of_its_backward_pass(run_script):
    run_script(LOOP + "step(); step(); gradsift.log(loss=40)")
    assert stored("loss")[1] == 40


LIGHTNING = """
import lightning, torch
from gradsift.integrations.lightning import GradsiftCallback
class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
    def training_step(self, x):
        self.log("seen", float(self.global_step))
        return self.net(x).sum() * 0 + 6
    def validation_step(self, x):
        self.log("val_score", float(self.global_step), batch_size=1)
    def test_step(self, x):
        self.log("test_score", -1.0, batch_size=1)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, log_every_n_steps=3, logger=False,
    enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    callbacks=CALLBACKS,
)
rows = torch.utils.data.DataLoader(torch.ones(6, 1))
trainer.fit(model := Lit(), rows, rows)
trainer.test(model, rows, verbose=False)
"""
TRANSFORMERS = """
import torch, transformers
from gradsift.integrations.transformers import GradsiftCallback
class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": super().forward(x).sum() * 0 + 6, "logits": x}
rows = [{"x": torch.ones(1), "labels": 0}] * 6
arguments = transformers.TrainingArguments(
    "out", use_cpu=True, num_train_epochs=2, per_device_train_batch_size=1, logging_steps=1,
    gradient_accumulation_steps=2, eval_strategy="epoch", save_strategy="no", report_to="none",
    disable_tqdm=True,
)
trainer = transformers.Trainer(
    Net(1, 1), arguments, train_dataset=rows, eval_dataset=rows, callbacks=CALLBACKS,
    compute_metrics=lambda _: {"score": trainer.state.global_step, "words": "text"},
)
trainer.train()
trainer.evaluate(metric_key_prefix="test")
"""


@pytest.mark.parametrize("attached", ["profile", "policy", "script"])
@pytest.mark.parametrize(
    ("script", "held_out", "test_score"),
    [(LIGHTNING, "val_score", -1), (TRANSFORMERS, "eval_score", 6)],
    ids=["lightning", "transformers"],
)
def test_all_that_a_trainer_logs_is_stored(run_script, attached, script, held_out, test_score):
    if attached == "script":
        run_script(script.replace("CALLBACKS", "[]"), "--steps", 2)
    else:
        given = "steps=2" if attached == "profile" else "gradsift.Policy(format=1, rules=[])"
        exec(script.replace("CALLBACKS", f"[GradsiftCallback({given})]"), {"gradsift": gradsift})
    assert stored(held_out) == {2: 3, 5: 6}
    assert stored("test_score") == {5: test_score}
    assert stored("loss")[1] == 6
    assert stored("seen") == ({2: 2, 5: 5} if script is LIGHTNING else {})
