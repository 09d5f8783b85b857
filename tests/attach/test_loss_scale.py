"""The loss that the backoff guard sees is the loop's own, without a gradient scaler's factor."""

import pytest
import torch
from torch import nn
from torch.amp import GradScaler

import gradsift

FREEZE = {"kind": "freeze", "layers": 0}


def scaler(kind=GradScaler, scale=1024.0, **options):
    return kind("cpu", init_scale=scale, **options)


def sharded_scaler():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    return scaler(ShardedGradScaler)


def seen_by_the_guard(policy, backward, steps=2):
    """The loss is 3 at every step. `backward` gets it, and runs the pass."""
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with gradsift.apply(model, optimizer, policy(FREEZE), start_step=1) as run:
        for _ in range(steps):
            backward(model(torch.ones(1)).sum() * 0 + 3)
            optimizer.step()
        return run.state_dict()["losses"]


#: What `backward()` is called on, given the loss and a scaler, and what that is in units of loss.
ROOTS = {
    "a weight": (lambda loss, _: 0.5 * loss, 0.5),
    "a tensor weight": (lambda loss, _: loss * torch.tensor(1024.0), 1024),
    "a negative weight": (lambda loss, _: loss * -2, -2),
    "a mask": (lambda loss, _: loss * torch.tensor(False), 0),
    "scaled": (lambda loss, one: one.scale(loss), 1),
    "divided, then scaled": (lambda loss, one: one.scale(loss / 4), 0.25),
    "weighted, then scaled": (lambda loss, one: one.scale(0.5 * loss), 0.5),
    "scaled, then divided": (lambda loss, one: one.scale(loss) / 4, 0.25),
    "scaled, then weighted": (lambda loss, one: torch.tensor(0.5) * one.scale(loss), 0.5),
    "scaled, then averaged": (lambda loss, one: one.scale(loss.expand(2)).mean(), 1),
    "scaled in a list": (lambda loss, one: one.scale([loss, 2 * loss])[1], 2),
    "scaled, then added": (lambda loss, one: one.scale(loss) + one.scale(2 * loss), 3),
    "another loss scaled": (lambda loss, one: (one.scale(loss), 0.5 * loss)[1], 0.5),
}


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("name", ROOTS)
def test_only_a_scalers_factor_is_divided_out(name, enabled, policy):
    (root, weight), one = ROOTS[name], scaler(enabled=enabled)
    assert seen_by_the_guard(policy, lambda loss: root(loss, one).backward()) == [3 * weight] * 2


def test_each_of_several_scalers_has_its_own_factor(policy):
    scalers = [scaler(scale=4.0), scaler(scale=64.0), sharded_scaler()]

    def backward(loss):
        scaled = [one.scale(loss.bfloat16()) for one in scalers]
        scalers.append(scalers.pop(0))
        scaled[0].backward()

    assert seen_by_the_guard(policy, backward, steps=3) == [3, 3, 3]


def test_a_scaler_that_was_in_use_before_the_run_and_changes_its_factor(policy):
    one = scaler()
    one.scale(torch.ones(()))

    def backward(loss):
        one.scale(loss).backward()
        one.update(2 * one.get_scale())

    assert seen_by_the_guard(policy, backward) == [3, 3]


def test_the_scalers_of_accelerate_and_lightning(policy):
    from accelerate import Accelerator
    from lightning.fabric.plugins import MixedPrecision

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerator.scaler = scaler()
    try:
        assert seen_by_the_guard(policy, accelerator.backward) == [1.5, 1.5]
    finally:
        accelerator.state._reset_state(reset_partial_state=True)
        accelerator.gradient_state._reset_state()
    precision = MixedPrecision("16-mixed", "cpu", scaler())
    assert seen_by_the_guard(policy, lambda loss: precision.backward(loss, None)) == [3, 3]
