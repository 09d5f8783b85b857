"""Each stack against a bare loop on the same batches: the same statistics and the same weights."""

import functools
import os
import re
import runpy
import shutil
import signal
import warnings
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import GradientState
from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

import gradsift
from gradsift.integrations import lightning as ours_for_lightning
from gradsift.integrations import transformers as ours_for_transformers
from tests import zoo

STEPS, MICRO_BATCHES, BATCH, RATE = 8, 2, 4, 0.05
IDS = torch.randint(
    zoo.VOCABULARY, (STEPS * MICRO_BATCHES * BATCH, 9), generator=torch.Generator().manual_seed(0)
)
RULES = {
    "freeze": {"layers": ["net.tokens", "net.positions", "net.blocks.0"], "after": "25%"},
    "periodic": {"layers": "net.blocks", "skip_every": 3, "fill": "stale"},
    "magnitude": {"threshold": 1.5},
    "fisher": {"fraction": 0.4, "update_every": 3},
    "branch_drop": {"rate": 0.5},
    "highway": {"k": 0, "min_cosine": 0.999},
}


@pytest.fixture(autouse=True)
def quiet(tidy):
    for expected in (".*guard held", ".*makes training slower"):
        warnings.filterwarnings("ignore", expected)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = zoo.ZOO["pre_ln"].new()

    def forward(self, ids):
        return {
            "loss": nn.functional.cross_entropy(self.net(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
        }


def sgd(model):
    return torch.optim.SGD(model.parameters(), RATE, momentum=0.9)


def attached(model, optimizer, policy):
    if policy is None:
        return gradsift.profile(model, optimizer, steps=STEPS)
    return gradsift.apply(model, optimizer, policy, total_steps=STEPS)


def bare(policy):
    optimizer = sgd(model := Model())
    with attached(model, optimizer, policy) as run:
        for step in IDS.split(BATCH * MICRO_BATCHES):
            optimizer.zero_grad()
            for batch in step.split(BATCH):
                loss = model(batch)["loss"]
                (loss / MICRO_BATCHES).backward()
                run.log(loss=loss)
            optimizer.step()
    return model


class Lit(lightning.LightningModule, Model):
    def training_step(self, batch):
        return Model.forward(self, batch)["loss"]

    def configure_optimizers(self):
        return sgd(self)


def with_lightning(policy, resume=None, model=None):
    """The data is two epochs, so that a checkpoint falls between them."""

    class Halves(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(IDS.chunk(2)[self.trainer.current_epoch], BATCH)

    saving = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=MICRO_BATCHES,
        reload_dataloaders_every_n_epochs=1,
        callbacks=[ours_for_lightning.GradsiftCallback(policy), saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model := model or Lit(), Halves(), ckpt_path=resume)
    return model


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return SequentialSampler(IDS)


def with_trainer(policy, resume=None, model=None, key="ids", **options):
    arguments = transformers.TrainingArguments(
        "saved",
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=MICRO_BATCHES,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_steps=STEPS // 2,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    model = model or Model()
    examples = [dict.fromkeys(key.split(), ids) for ids in IDS]
    callbacks = [ours_for_transformers.GradsiftCallback(policy)]
    InOrder(
        model, arguments, train_dataset=examples, callbacks=callbacks, optimizers=(sgd(model), None)
    ).train(resume)
    return model


def with_accelerate(policy):
    GradientState._reset_state()  # Transformers 4 leaves its data loader in this global state.
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=MICRO_BATCHES)
    model, optimizer = accelerator.prepare(model := Model(), sgd(model))
    with attached(model, optimizer, policy) as run:
        for batch in IDS.split(BATCH):
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            run.log(loss=loss)
    return model


STACKS = [with_lightning, with_trainer, with_accelerate]


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stack", STACKS)
def test_a_profile_is_that_of_a_bare_loop(stack):
    assert_same_weights(stack(None), bare(None))
    found, expected = (gradsift.load(run=run) for run in (1, 2))
    assert (found.status, found.steps) == ("finished", STEPS)
    for table in ("gradients", "highway"):
        assert found.frame(table).equals(expected.frame(table))
    losses = found.frame("metrics").query("name == 'loss'")
    assert list(losses.value) == pytest.approx(list(expected.frame("metrics").value), abs=1e-4)
    assert len(found.frame("timings"))


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("kind", RULES)
def test_every_rule_does_what_it_does_in_a_bare_loop(policy, stack, kind):
    chosen = policy({"kind": kind, **RULES[kind]})
    assert_same_weights(stack(chosen), bare(chosen))
    found, expected = (gradsift.load(run=run).frame("skips") for run in (1, 2))
    assert len(found)
    assert found.equals(expected)


@pytest.mark.parametrize(
    ("stack", "checkpoint"), [(with_lightning, "step=4.ckpt"), (with_trainer, "checkpoint-4")]
)
def test_the_policys_state_travels_in_the_trainers_checkpoint(policy, stack, checkpoint):
    chosen = policy(
        *({"kind": kind, **RULES[kind]} for kind in ("periodic", "magnitude", "branch_drop"))
    )
    whole = stack(chosen)
    shutil.move("saved", "moved")
    assert_same_weights(stack(chosen, resume=f"moved/{checkpoint}"), whole)
    assert list(gradsift.load().frame("steps").step) == [4, 5, 6, 7]
    # The same checkpoint serves a run with no policy.
    stack(None, resume=f"moved/{checkpoint}")
    assert list(gradsift.load().frame("steps").step) == [4, 5, 6, 7]


def test_an_exception_in_lightning_fails_the_run():
    class Failing(Lit):
        def on_train_epoch_end(self):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        with_lightning(None, model=Failing())
    assert (gradsift.load().status, gradsift.load().steps) == ("failed", 4)


def test_sigterm_in_lightning_interrupts_the_run(request):
    # Once another test has loaded Dash, its handler would end this process.
    earlier = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, earlier))

    class Preempted(Lit):
        def on_train_epoch_end(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        with_lightning(None, model=Preempted())
    assert gradsift.load().status == "interrupted"


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing_a_frozen_prefix_ends_the_backward_pass(policy, reentrant):
    def train(**options):
        model, calls = zoo.ZOO["llama"].new(), []
        model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
        chosen = policy({"kind": "freeze", "layers": ["model.embed_tokens", "model.layers.0"]})
        return with_trainer(chosen, model=model, key="input_ids labels", **options), len(calls)

    plain, forward_calls = train()
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    model, calls = train(gradient_checkpointing=True, **options)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    # The first step is a whole one. After it, recomputing the block would show as more calls.
    assert calls <= forward_calls + MICRO_BATCHES
    # Transformers 5 makes the embedding's output require a gradient, and that is restored.
    assert transformers.__version__.startswith("4.") or model._require_grads_hooks


@pytest.mark.parametrize("name", ["lightning", "transformers", "accelerate"])
def test_the_example_runs(name):
    source = (Path(__file__).parents[2] / f"examples/with_{name}.py").read_text()
    source = source.replace("= 100\n", "= 21\n").replace("= 60", "= 21")
    Path("example.py").write_text(re.sub(r"(depth|num_hidden_layers)=4", r"\1=2", source))
    runpy.run_path("example.py")
    for run in ("profiled", "faster"):
        found = gradsift.load(run=run)
        assert (found.status, found.steps) == ("finished", 21)
        assert len(found.frame("metrics"))


def test_a_cell_that_is_run_twice_or_interrupted_leaves_no_hooks(hooks_left, monkeypatch, tmp_path):
    monkeypatch.setitem(os.environ, "IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell(user_ns={"gradsift": gradsift, "zoo": zoo})
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    cell = "a, m, o = zoo.start('mlp'); run = gradsift.profile(m, o); zoo.train(a, m, o, 2)"
    run_cell = functools.partial(shell.run_cell, store_history=False)
    run_cell(cell)
    run_cell("zoo.train(a, m, o, 1); first = o; 1 / 0")
    run_cell(cell)
    run_cell(f"run.close(); {cell}; raise KeyboardInterrupt")
    runs = [gradsift.load(run=run) for run in (1, 2, 3)]
    assert [(one.status, one.steps) for one in runs] == [
        ("finished", 3),
        ("finished", 2),
        ("interrupted", 2),
    ]
    assert hooks_left(shell.user_ns["first"], shell.user_ns["o"]) == 0
