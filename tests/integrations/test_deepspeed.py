"""Runs where DeepSpeed is installed, which no extra does: `pip install deepspeed`."""

import os
import socket
import sys
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from torch import nn

import gradsift
from gradsift.integrations import lightning as ours_for_lightning
from gradsift.integrations import transformers as ours_for_transformers

deepspeed = pytest.importorskip("deepspeed")

OWN_COPIES = "DeepSpeed keeps its own copies"
FREEZE = {"kind": "freeze", "layers": ["net.0"]}
DATA = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
SETUPS = {f"zero{stage}": {"zero_optimization": {"stage": stage}} for stage in (1, 2, 3)}
SETUPS["bf16"] = {"bf16": {"enabled": True}}


@pytest.fixture(autouse=True)
def one_rank(tidy, monkeypatch):
    # An optional all-reduce through shared memory, which takes minutes to compile.
    monkeypatch.setattr(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None)
    before = dict(os.environ)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME=loopback)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True, scope="module")
def no_group_left():
    yield
    dist.destroy_process_group()


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def forward(self, x):
        return {"loss": self.net(x.to(self.net[0].weight.dtype)).square().mean()}

    def training_step(self, batch):
        return self(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)


def initialize(model, optimizer, setup):
    config = {"train_batch_size": 2, **setup}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[:2]


def train(engine):
    losses = []
    for batch in DATA.split(2):
        engine.backward(loss := engine(batch)["loss"])
        engine.step()
        losses.append(loss.item())
    return losses


def unwatched(setup):
    return train(initialize(model := Model(), model.configure_optimizers(), setup)[0])


def ours(caught):
    return [str(one.message) for one in caught if one.category is gradsift.GradsiftWarning]


def test_without_zero_in_float32_both_work(policy):
    engine, optimizer = initialize(model := Model(), model.configure_optimizers(), {})
    with gradsift.profile(model, optimizer):
        losses = train(engine)
    assert losses == unwatched({})
    assert len(gradsift.load().frame("gradients")) == 4 * 4
    engine, optimizer = initialize(model := Model(), model.configure_optimizers(), {})
    with gradsift.apply(model, optimizer, policy(FREEZE)):
        train(engine)
    moved = [not a.equal(b) for a, b in zip(model.parameters(), Model().parameters(), strict=True)]
    assert moved == [False, False, True, True]


@pytest.mark.parametrize("setup", SETUPS)
def test_a_profile_that_was_attached_first_warns_once(setup):
    optimizer = (model := Model()).configure_optimizers()
    with warnings.catch_warnings(record=True) as caught, gradsift.profile(model, optimizer):
        losses = train(initialize(model, optimizer, SETUPS[setup])[0])
    assert [OWN_COPIES in message for message in ours(caught)] == [True]
    assert "error of its own" not in ours(caught)[0]
    assert losses == unwatched(SETUPS[setup])


@pytest.mark.parametrize("setup", SETUPS)
def test_a_profile_of_an_engine_warns_once_and_a_policy_is_refused(policy, setup):
    engine, optimizer = initialize(model := Model(), model.configure_optimizers(), SETUPS[setup])
    with pytest.raises(gradsift.GradsiftError, match=OWN_COPIES):
        gradsift.apply(model, optimizer, policy(FREEZE))
    with warnings.catch_warnings(record=True) as caught, gradsift.profile(engine, optimizer) as run:
        losses = train(engine)
        run.log(loss=losses[-1])
    assert [OWN_COPIES in message for message in ours(caught)] == [True]
    assert losses == unwatched(SETUPS[setup])


@pytest.mark.parametrize("setup", SETUPS)
def test_a_policy_that_was_attached_first_raises_before_an_update(policy, setup):
    optimizer = (model := Model()).configure_optimizers()
    run = gradsift.apply(model, optimizer, policy(FREEZE))
    with run, pytest.raises(gradsift.GradsiftError, match=OWN_COPIES):
        train(initialize(model, optimizer, SETUPS[setup])[0])
    assert gradsift.load().steps == 0


@pytest.mark.parametrize("setup", SETUPS)
def test_an_unedited_script_is_told_once_and_runs_on(run_script, capsys, setup):
    script = f"from {__name__} import *\nlosses = unwatched(SETUPS[{setup!r}])"
    assert run_script(script)["losses"] == unwatched(SETUPS[setup])
    [said] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("gradsift")]
    assert OWN_COPIES in said


def with_trainer(policy, *, attached=True):
    config = {"train_micro_batch_size_per_gpu": "auto", **SETUPS["zero2"]}
    options = transformers.TrainingArguments(
        "out", max_steps=4, deepspeed=config, save_strategy="no", report_to="none"
    )
    callbacks = [ours_for_transformers.GradsiftCallback(policy)] * attached
    data = [{"x": x} for x in DATA]
    transformers.Trainer(model := Model(), options, train_dataset=data, callbacks=callbacks).train()
    return model


class OnTheCpu(lightning.pytorch.strategies.SingleDeviceStrategy):
    """Lightning's own strategy needs a GPU. This one hands callbacks the same optimizer."""

    def setup_optimizers(self, trainer):
        model = self.lightning_module
        self.engine, optimizer = initialize(model, model.configure_optimizers(), SETUPS["zero2"])
        self.optimizers = [optimizer]

    def backward(self, loss, *_, **__):
        self.engine.backward(loss)

    def optimizer_step(self, optimizer, closure, *_, **__):
        closure()
        self.engine.step()


def with_lightning(policy, *, attached=True):
    callbacks = [ours_for_lightning.GradsiftCallback(policy)] * attached
    trainer = lightning.Trainer(
        accelerator="cpu", strategy=OnTheCpu(), max_steps=4, barebones=True, callbacks=callbacks
    )
    trainer.fit(model := Model(), torch.utils.data.DataLoader(DATA, 2))
    return model


@pytest.mark.parametrize("stack", [with_trainer, with_lightning])
def test_a_callback_warns_once_or_refuses_its_policy(policy, stack):
    with warnings.catch_warnings(record=True) as caught:
        model = stack(None)
    assert [OWN_COPIES in message for message in ours(caught)] == [True]
    expected = stack(None, attached=False).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert not model.net[0].weight.equal(Model().net[0].weight)
    with pytest.raises(gradsift.GradsiftError, match=OWN_COPIES):
        stack(policy(FREEZE))
