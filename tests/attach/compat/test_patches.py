"""Each patched function still exists, and ordinary code still goes through it."""

import contextlib

import pytest
import torch
from torch.nn import utils
from torch.nn.utils import clip_grad_norm_

from gradsift.attach.compat import patches


@contextlib.contextmanager
def calls_of(*listened):
    heard = []

    def listener(*args, **kwargs):
        heard.append(args)

    for patch in listened:
        patch.listen(listener)
    try:
        yield heard
    finally:
        for patch in listened:
            patch.stop(listener)


#: The patch, a user's call that must reach it, and the arguments that its listener relies on.
CALLS = {
    "BACKWARD torch.autograd.backward": (patches.BACKWARD, lambda x: x.backward(), 1),
    "REGISTER_HOOK": (patches.REGISTER_HOOK, lambda x: x.register_hook(print), 1),
    "RETAIN_GRAD": (patches.RETAIN_GRAD, lambda x: x.retain_grad(), 1),
    "CLIP_BY_NORM _clip_grads_with_norm_": (
        patches.CLIP_BY_NORM[0],
        lambda x: clip_grad_norm_(x, 7.0),
        3,
    ),
    "CLIP_BY_NORM clip_grads_with_norm_": (
        patches.CLIP_BY_NORM[1],
        lambda x: utils.clip_grads_with_norm_(x, 7.0, torch.tensor(3.0)),
        3,
    ),
    "CLIP_BY_VALUE": (patches.CLIP_BY_VALUE, lambda x: utils.clip_grad_value_(x, 7.0), 2),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_heard_once_with_its_arguments(name):
    patch, call, count = CALLS[name]
    x = torch.ones((), requires_grad=True)
    x.grad = torch.tensor(3.0)
    with calls_of(patch) as heard:
        call(x)
    [(first, *rest)] = heard
    assert (first[0] if isinstance(first, list) else first) is x
    assert rest[: count - 1] == [7, 3][: count - 1]


@pytest.mark.parametrize("name", ["OPTIMIZER_INIT"])
def test_every_optimizer_is_heard_as_it_is_made(name):
    with calls_of(getattr(patches, name)) as heard:
        optimizer = torch.optim.AdamW([torch.ones(1)])
    assert [args[0] for args in heard] == [optimizer]


@pytest.mark.parametrize("name", ["GradScaler", "ShardedGradScaler"])
def test_every_scalers_scale_is_heard(name):
    from torch.distributed.fsdp import sharded_grad_scaler

    scaler = getattr(sharded_grad_scaler, name)("cpu")
    with calls_of(*patches.scaler_patches()) as heard:
        scaler.scale(torch.ones(()))
    assert [args[0] for args in heard] == [scaler]


def test_an_export_is_heard():
    with calls_of(patches.EXPORT) as heard:
        torch.export.export(model := torch.nn.Identity(), (torch.ones(1),))
    assert heard[0][0] is model
