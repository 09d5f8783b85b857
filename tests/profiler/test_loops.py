"""On every kind of model and loop, the values are right and the run is left as it was."""

import contextlib
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsift
from tests import zoo
from tests.reference import (
    Reference,
    assert_matches,
    by_step_and_parameter,
    everything,
    seed_everything,
)
from tests.zoo import ZOO, ModelCase

# Enough for every kind of traced step, and a sampled pair after the first ten.
STEPS = 21


def plain(case, model, optimizers, seen, *, micro_batches=1, clip=None, keep=False, amp=False):
    for _ in range(STEPS):
        model.zero_grad(set_to_none=not keep)
        for _ in range(micro_batches):
            with torch.autocast("cpu", torch.bfloat16, enabled=amp):
                loss = case.loss(model) / micro_batches
            loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        seen.gradients()
        with torch.autocast("cpu", torch.bfloat16, enabled=amp):
            for optimizer in optimizers:
                optimizer.step()
        seen.updated()


def backwards(case, model, optimizers, seen):
    plain(case, model, optimizers[::-1], seen)


def scaled(case, model, optimizers, seen):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for attempt in range(STEPS + 2):
        model.zero_grad()
        overflows = attempt in (0, 8)
        scaler.scale(case.loss(model) * (float("inf") if overflows else 1)).backward()
        if not overflows:
            seen.gradients(scaler.get_scale())
        scaler.step(optimizers[0])
        scaler.update()
        if not overflows:
            seen.updated()


def with_closure(case, model, optimizers, seen):
    def closure():
        model.zero_grad()
        loss = case.loss(model)
        loss.backward()
        if not calls:
            seen.gradients()
        calls.append(1)
        return loss

    for step in range(STEPS):
        calls = []
        optimizers[0].step(closure) if step % 2 else optimizers[0].step(closure=closure)
        seen.updated()


def with_evaluation(case, model, optimizers, seen):
    for _ in range(STEPS):
        with torch.inference_mode():
            case.loss(model.eval())
        model.train().zero_grad()
        case.loss(model).backward()
        seen.gradients()
        optimizers[0].step()
        seen.updated()


def in_one_autocast_region(case, model, optimizers, seen):
    layer = nn.Linear(1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        torch.no_grad()(layer)(torch.ones(1))
        if not layer(torch.ones(1)).requires_grad:
            pytest.skip("This torch cannot train so: autocast reuses the casts from no_grad.")
    for _ in range(STEPS):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                case.loss(model)
            loss = case.loss(model)
        loss.backward()
        assert list(model.parameters())[-1].grad is not None
        seen.gradients()
        optimizers[0].step()
        seen.updated()


def without_backward(case, model, optimizers, seen):
    parameters = list(model.parameters())
    for _ in range(STEPS):
        gradients = torch.autograd.grad(case.loss(model), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        seen.gradients()
        optimizers[0].step()
        seen.updated()


class Twice(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def twice(model):
    torch.optim.SGD(model.parameters())  # Only now does the base class fire hooks as well.
    return [Twice(model.parameters(), 0.05)]


def adam(model, **options):
    return [torch.optim.AdamW(model.parameters(), 1e-2, **options)]


def sgd(model, **options):
    return [torch.optim.SGD(model.parameters(), 0.05, **options)]


def two(model):
    parameters = list(model.parameters())
    return [torch.optim.Adam(parameters[:2]), torch.optim.SGD(parameters[2:], 0.05)]


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(12, 400)
        self.mix = nn.Linear(400, 12, dtype=torch.complex64)

    def forward(self, x):
        return self.mix(self.first(x).to(torch.complex64)).abs()


class Oddments(nn.Module):
    """Tied, unused, frozen, lazy, empty and scalar parameters, and one used now and then."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(zoo.VOCABULARY, 16)
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.unused = nn.Linear(3, 3)
        self.sometimes = nn.Linear(16, 16)
        self.lazy = nn.LazyLinear(16)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.empty = nn.Parameter(torch.empty(0))
        self.head = nn.Linear(16, zoo.VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.lazy(self.frozen(self.embed(ids)))
        return self.gain * self.head(self.sometimes(x) if torch.rand(()) < 0.6 else x)


class Checkpointed(zoo.ResNet):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x.mean((2, 3)))


def sparse():
    return nn.Sequential(nn.Embedding(600, 16, sparse=True), nn.Linear(16, zoo.VOCABULARY))


def wide_resnet():
    layers = [nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(512, 3)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


partial = functools.partial
MLP = ZOO["mlp"]
LOOPS = {name: (case, adam, plain) for name, case in ZOO.items()} | {
    "accumulation": (ZOO["pre_ln"], adam, partial(plain, micro_batches=3)),
    "clipping": (MLP, adam, partial(plain, clip=0.5)),
    "zeroed_in_place": (MLP, adam, partial(plain, keep=True)),
    "nesterov": (MLP, partial(sgd, momentum=0.9, nesterov=True, foreach=True), plain),
    "autocast": (MLP, adam, partial(plain, amp=True)),
    "autocast_residual": (ZOO["pre_ln"], adam, partial(plain, amp=True)),
    "scaler": (MLP, adam, scaled),
    "scaler_fused": (MLP, partial(adam, fused=True), scaled),
    "closure": (MLP, adam, with_closure),
    "lbfgs": (MLP, lambda m: [torch.optim.LBFGS(m.parameters(), 0.05, max_iter=3)], with_closure),
    "subclass": (MLP, twice, plain),
    "two_optimizers": (MLP, two, plain),
    "two_optimizers_backwards": (MLP, two, backwards),
    "evaluation": (ZOO["post_ln"], adam, with_evaluation),
    "evaluation_under_autocast": (MLP, adam, in_one_autocast_region),
    "autograd_grad": (MLP, adam, without_backward),
    "bfloat16": (ModelCase(lambda: zoo.mlp().bfloat16(), zoo.vectors), adam, plain),
    "float64": (ModelCase(lambda: zoo.mlp().double(), zoo.vectors), adam, plain),
    "channels_last": (ModelCase(wide_resnet, zoo.images), sgd, plain),
    "complex": (ModelCase(Complex, zoo.vectors), adam, plain),
    "sparse": (ModelCase(sparse, zoo.tokens), sgd, plain),
    "oddments": (ModelCase(Oddments, zoo.tokens), adam, plain),
    "checkpoint": (ModelCase(partial(Checkpointed, False), zoo.images), adam, plain),
    "checkpoint_reentrant": (ModelCase(partial(Checkpointed, True), zoo.images), adam, plain),
}


def go(name, detail):
    case, make_optimizers, loop = LOOPS[name]
    seed_everything()
    model = case.new()
    optimizers = make_optimizers(model)
    seen = Reference(model)
    with gradsift.profile(model, optimizers, detail=detail) if detail else contextlib.nullcontext():
        loop(case, model, optimizers, seen)
    return seen, everything(model, *optimizers)


@functools.cache
def unwatched(name):
    return go(name, None)


@pytest.mark.parametrize("name", LOOPS)
def test_full_detail_equals_float64_and_changes_nothing(name):
    reference, state = unwatched(name)
    assert go(name, "full")[1] == state
    assert_matches(gradsift.load(), reference)


@pytest.mark.parametrize("name", LOOPS)
def test_standard_detail_has_every_norm_and_changes_nothing(name):
    reference, state = unwatched(name)
    assert go(name, "standard")[1] == state
    ours, theirs = by_step_and_parameter(gradsift.load()), reference.frame()
    assert list(ours.index) == list(theirs.index)
    np.testing.assert_allclose(ours["grad_norm"], theirs["grad_norm"], rtol=1e-5)

    read = ours["weight_norm"].notna()
    assert {0, 1, 2, 10, 20} <= set(ours[read].index.get_level_values("step"))
    whole, sampled = read & (theirs["size"] <= 4096), read & (theirs["size"] > 4096)
    for column in ("weight_norm", "cosine", "update_ratio", "density"):
        np.testing.assert_allclose(ours[column][whole], theirs[column][whole], 1e-5, 1e-9)
    np.testing.assert_allclose(ours["cosine"][sampled], theirs["cosine"][sampled], atol=0.15)
    np.testing.assert_allclose(ours["update_ratio"][sampled], theirs["update_ratio"][sampled], 0.25)


def test_light_detail_is_norms_alone():
    reference, state = unwatched("resnet")
    assert go("resnet", "light")[1] == state
    stored = gradsift.load()
    ours = by_step_and_parameter(stored)
    np.testing.assert_allclose(ours["grad_norm"], reference.frame()["grad_norm"], rtol=1e-5)
    assert ours[["weight_norm", "cosine", "update_ratio", "density"]].isna().all().all()
    assert stored.frame("timings").empty
    assert stored.frame("kernels").empty
