"""Where the first NaN or infinity arose, and that looking for it leaves no trace."""

import contextlib
import dataclasses
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.checkpoint import checkpoint

import gradsift
from gradsift.advisor.findings import diagnose
from gradsift.attach.compat.backward import saved_tensors
from gradsift.attach.device.clock import Clock
from gradsift.store import locate, read_run
from tests.diagnosis.loops import alarms, batch, loss_of, network, trained

BAD, STEPS = 6, 8
LIGHT = {"detail": "light"}


class Faulty(nn.Module):
    """It has no weights, and applies its function while it is on."""

    def __init__(self, function):
        super().__init__()
        self.function, self.on = function, False

    def forward(self, x):
        return self.function(x) if self.on else x


def switch(model, on):
    for module in model.modules():
        if isinstance(module, Faulty):
            module.on = on


def stepping(loss=lambda model, bad: loss_of(model), *, clip=False):
    def take(model, optimizer, step):
        switch(model, step == BAD)
        optimizer.zero_grad()
        loss(model, step == BAD).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return take


def only(model, take=None, **options):
    [found] = trained(model, STEPS, take or stepping(), **LIGHT | options)
    assert (found.kind, found.first_step) == ("nonfinite", BAD)
    return found


def sqrt_at_zero(x):
    return x + (x - x.detach()).sqrt()


def masked_softmax(x):
    return x.masked_fill(torch.arange(40) > 30, -math.inf).softmax(-1)


FAULTS = {
    "log": torch.log,
    "in place": lambda x: (x + 0).sqrt_(),
    "overflow": lambda x: (x + 100).exp(),
    "log of zero": lambda x: x.relu() * x.relu().log(),
    "derivative": sqrt_at_zero,
    "hidden by where": lambda x: x.sqrt().where(x > 0, 0),
    "a whole row masked": lambda x: x.masked_fill(x < 1e9, -math.inf).softmax(-1),
}
# Apart from the faults, as a finding quotes the line of its fault.
WORDS = [
    "forward pass, `log` made NaN",
    "forward pass, `sqrt_` made NaN",
    "forward pass, `exp` made inf",
    "forward pass, `log` made -inf",
    "backward pass, the gradient of `sqrt` first gave inf",
    "forward pass, `sqrt` made NaN",
    "`_softmax` made NaN of a mask's infinity",
]


@pytest.mark.parametrize(
    ("function", "words"), [*zip(FAULTS.values(), WORDS, strict=True)], ids=FAULTS
)
def test_the_module_and_operation_are_named_past_a_mask_and_clipping(function, words, capsys):
    mask = Faulty(None)
    mask.forward = masked_softmax
    model = network(mask, nn.Linear(40, 40), Faulty(function), nn.BatchNorm1d(40))
    found = only(model, stepping(clip=True))
    assert found.layers == ("5",) and words in found.evidence
    assert capsys.readouterr().err.count(words) == 1


def test_a_backward_fault_has_the_line_of_its_forward_operation():
    assert "(`return x + (x - x.detach()).sqrt()`)" in only(network(Faulty(sqrt_at_zero))).evidence


@pytest.mark.parametrize("function", [torch.log, sqrt_at_zero])
def test_the_run_keeps_its_bits_its_random_state_and_its_python_state(function):
    def run(attach):
        model = network(nn.Dropout(), nn.BatchNorm1d(40), Faulty(function))
        model.seen = []
        model[0].register_forward_hook(lambda *_: model.seen.append(torch.rand(1).item()))
        optimizer = torch.optim.Adam(model.parameters())
        with attach(model, optimizer):
            for step in range(BAD + 1):
                stepping()(model, optimizer, step)
        tensors = [*model.state_dict().values(), *(one.grad for one in model.parameters())]
        return [one.numpy().tobytes() for one in (*tensors, torch.get_rng_state())], model.seen

    assert run(gradsift.profile) == run(lambda *_: contextlib.nullcontext())
    assert alarms()[0].layers == ("5",)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_the_input(value):
    def loss(model, bad):
        x, y = batch()
        x[3, 2] = value if bad else 0
        return F.cross_entropy(model(x), y)

    found = only(network(), stepping(loss))
    assert (
        f"The {'NaN' if math.isnan(value) else value} was already in the model's" in found.evidence
    )


@pytest.mark.parametrize("probes", [True, False])
def test_the_update(probes):
    def take(model, optimizer, step):
        if step == BAD:
            optimizer.state[model[2].bias]["exp_avg_sq"].fill_(-1)
        stepping()(model, optimizer, step)

    found = only(network(), take, probes=probes)
    assert found.layers == ("2",) and "after the update by Adam" in found.evidence


def test_weights_that_were_loaded_with_a_nan():
    model = network()
    model[2].weight.data[0, 0] = math.nan
    [found] = trained(model, 2, **LIGHT)
    assert (found.layers, found.first_step) == (("2",), 0) and "no update" in found.evidence


@pytest.mark.parametrize("what", ["function", "targets"])
def test_the_loss_is_told_from_the_model(what):
    def loss(model, bad):
        output, targets = model(batch()[0]), torch.zeros(48, 3)
        targets[0, 0] = math.nan if bad and what == "targets" else 0
        return F.mse_loss(output.log() if bad and what == "function" else output, targets)

    found = only(network(), stepping(loss), probes=False)
    shown = what == "targets" and saved_tensors.READABLE
    assert found.layers == ()
    assert ("`mse_loss` was given" if shown else "arose in the loss function") in found.evidence


@pytest.mark.parametrize("function", [torch.log, sqrt_at_zero])
@pytest.mark.parametrize("how", ["two calls", "micro-batches", "checkpoint", "autocast"])
def test_other_shapes_of_a_step(how, function):
    model = network(Faulty(lambda x: function(x) if len(x) == 48 else x))

    def loss(model, bad):
        x, y = batch()
        if how == "micro-batches":
            loss_of(model).backward()
            x, y = batch(5)
        if how == "two calls":
            x = model[0](x)
            return F.cross_entropy(model[4](model[3](model[2](x))), y)
        with torch.autocast("cpu", enabled=how == "autocast"):
            output = checkpoint(model, x, use_reentrant=False) if how == "checkpoint" else model(x)
        return F.cross_entropy(output, y)

    assert only(model, stepping(loss)).layers == ("3",)


def test_a_compiled_model():
    model = network(Faulty(lambda x: x))
    model[3].forward = lambda x: (x + model[3].shift).log()
    model[3].register_buffer("shift", torch.tensor(50.0))
    compiled = torch.compile(model, backend="eager")

    def loss(model, bad):
        model[3].shift.fill_(0 if bad else 50)
        return loss_of(compiled)

    assert only(model, stepping(loss)).layers == ("3",)


class Counting(nn.Module):
    """Its fault does not come again in a second call."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.log() if self.calls == BAD + 1 else x


@pytest.mark.parametrize(
    ("build", "options", "why"),
    [
        (Counting, {}, "finite when its call was repeated"),
        (lambda: Faulty(torch.log), {"probes": False}, "probes=False"),
        (lambda: Faulty(lambda x: print(end="") or x.log()), {}, "builtins.print"),
    ],
)
def test_no_layer_is_guessed_for_a_forward_pass_that_cannot_be_repeated(build, options, why):
    found = only(network(build()), **options)
    assert found.layers == () and why in found.evidence and "model's outputs" in found.evidence


def test_without_a_replay_the_layer_nearest_to_the_loss_comes_first():
    found = only(network(Faulty(sqrt_at_zero)), stepping(clip=True), probes=False)
    assert found.layers == ("2", "0") and "origin is not known" in found.evidence
    [released] = diagnose(dataclasses.replace(read_run(locate(None)), events=()))
    assert (released.layers, released.first_step) == (("2", "0"), BAD)


def test_an_input_that_was_overwritten_is_not_used():
    def loss(model, bad):
        x, y = batch()
        x = x.double()
        output = model(x)
        x.zero_()
        return F.cross_entropy(output, y)

    model = network(Faulty(torch.log))
    model.register_forward_pre_hook(lambda _, args: args[0].float())
    assert "changed in place" in only(model, stepping(loss)).evidence


@pytest.mark.parametrize("detail", ["standard", "full"])
def test_on_a_device_that_lags_only_a_full_profile_looks_closely(detail, monkeypatch, capsys):
    monkeypatch.setattr(Clock, "lags", True)
    found = only(network(Faulty(torch.log)), detail=detail)
    assert found.layers == (("3",) if detail == "full" else ())
    assert ('detail="full"' in capsys.readouterr().err) == (detail == "standard")


@pytest.mark.parametrize("function", [lambda x: (x * 1e9).half().float(), sqrt_at_zero, None])
def test_a_scaler_that_keeps_skipping_has_the_module_and_one_that_settles_is_no_fault(function):
    scaler = torch.amp.GradScaler("cpu", 2.0**30)

    def take(model, optimizer, step):
        switch(model, function is not None)
        optimizer.zero_grad()
        scaler.scale(loss_of(lambda x: model(x).half().float())).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    found = trained(network(Faulty(function)), 25, take, **LIGHT)
    assert scaler.get_scale() < 2.0**25
    assert [(one.kind, one.layers) for one in found] == [("scaler_skips", ("3",))] * bool(function)


def test_a_healthy_step_has_no_hook_inside_the_model_and_nothing_is_kept():
    hooks, inputs = [], []

    def inside(x):
        hooks.append(len(torch_module._global_forward_pre_hooks) + len(model._forward_hooks))
        return masked_softmax(x)

    def loss(model, bad):
        assert not any(one() is not None for one in inputs)
        switch(model, True)
        x, y = batch()
        inputs.append(weakref.ref(x))
        return F.cross_entropy(model(x), y)

    model = network(Faulty(inside))
    assert trained(model, STEPS, stepping(loss), **LIGHT) == []
    assert hooks[1:] == [0] * (STEPS - 1)
