"""Each bug of a loop gives one finding, and what only looks like it gives none."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

from tests.diagnosis.loops import batch, loss_of, network, plain_step, trained

CLEARING = {
    "never": lambda model: None,
    "in place": lambda model: model.zero_grad(set_to_none=False),
    "through .data": lambda model: [
        p.grad.data.zero_() for p in model.parameters() if p.grad is not None
    ],
    "decayed, as momentum": lambda model: [
        p.grad.mul_(0.5) for p in model.parameters() if p.grad is not None
    ],
}


@pytest.mark.parametrize("how", CLEARING)
def test_gradients_that_are_never_cleared(how, capsys):
    def take(model, optimizer, step):
        CLEARING[how](model)
        for _ in range(2):
            loss_of(model).backward()  # The line to name.
        optimizer.step()

    found, printed = trained(network(nn.ReLU()), 40, take), capsys.readouterr().err
    assert [one.kind for one in found] == ["never_cleared"] * (how == "never")
    assert printed.count("error: Gradients are never cleared") == len(found)
    for one in found:
        assert "test_loop_bugs.py:" in one.advice and "The line to name" in one.advice


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("how", ["too early", "after unscaling", "with a scaled limit"])
def test_clipping_before_unscaling(how, fused):
    scaler, model = torch.amp.GradScaler("cpu", 4096), network(nn.ReLU())

    def take(model, optimizer, step):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        if how == "after unscaling":
            scaler.unscale_(optimizer)
        limit = 0.5 * (scaler.get_scale() if how == "with a scaled limit" else 1)
        nn.utils.clip_grad_norm_(model.parameters(), limit)
        scaler.step(optimizer)
        scaler.update()

    found = trained(model, 12, take, torch.optim.SGD(model.parameters(), 0.1, fused=fused))
    assert [one.kind for one in found] == ["clip_before_unscale"] * (how == "too early")
    assert all("4096" in one.evidence and "clip_grad_norm_" in one.advice for one in found)


@pytest.mark.parametrize(("start", "stop"), [(0, 50), (12, 50), (0, 16)])
def test_a_scaler_that_skips_most_updates(start, stop):
    scaler = torch.amp.GradScaler("cpu")

    def take(model, optimizer, step):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (float("inf") if start <= step < stop else 1)).backward()
        scaler.step(optimizer)
        scaler.update()

    found = trained(network(), 50, take)
    assert [(one.kind, one.first_step) for one in found] == [("scaler_skips", start)] * (stop == 50)
    assert all(f"skipped {stop - start} of 50" in one.evidence for one in found)


@pytest.mark.parametrize("what", ["the model", "the batch norm", "the model, and back"])
def test_training_in_eval_mode(what):
    def take(model, optimizer, step):
        if step == 7:
            (model[3] if what == "the batch norm" else model).eval()
        if step == 9 and what == "the model, and back":
            model.train()
        plain_step(model, optimizer, step)

    found = trained(network(nn.BatchNorm1d(40), nn.Dropout(0.2)), 20, take)
    expected = [("eval_mode", 7, ("3", "4"))] * (what == "the model")
    assert [(one.kind, one.first_step, one.layers) for one in found] == expected


def test_eval_mode_changes_nothing_without_dropout_or_batch_norms():
    assert trained(network(nn.Dropout(0.0)).eval(), 15) == []


@pytest.mark.parametrize(
    ("last", "loss", "named"),
    [
        (nn.Softmax(1), lambda out, y: F.cross_entropy(out.view(-1, 3), y), True),
        (
            nn.Sigmoid(),
            lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], 1.0 * (y == 0)),
            True,
        ),
        (nn.LogSoftmax(1), F.cross_entropy, False),
        (nn.Softmax(1), lambda out, y: F.nll_loss(out.log(), y), False),
    ],
)
def test_probabilities_that_are_given_as_logits(last, loss, named):
    def take(model, optimizer, step):
        x, y = batch()
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()

    found = trained(network().append(last), 3, take)
    assert [(one.kind, one.layers) for one in found] == [("double_softmax", ("4",))] * named


@pytest.mark.parametrize("held", [False, True])
def test_layers_in_a_plain_list(held):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = [nn.Linear(40, 40), nn.Tanh()]

        def forward(self, x):
            return self.hidden[1](self.hidden[0](x))

    model = network(Stack())
    extra = model[3].hidden[0].parameters() if held else []
    found = trained(model, 3, optimizer=torch.optim.Adam([*model.parameters(), *extra]))
    assert [(one.kind, one.layers) for one in found] == [("unregistered", ("3",))] * (not held)
    assert all("self.hidden" in one.advice for one in found)


@pytest.mark.parametrize(
    ("schedule", "too_short"),
    [
        (lambda one: lr_scheduler.StepLR(one, 4, 0.1), True),
        (lambda one: lr_scheduler.CosineAnnealingLR(one, 15), True),
        (lambda one: lr_scheduler.CosineAnnealingLR(one, 60), False),
        (lambda one: lr_scheduler.CosineAnnealingWarmRestarts(one, 25), False),
        (lambda one: lr_scheduler.MultiStepLR(one, [15, 25]), False),
        (lambda one: lr_scheduler.CyclicLR(one, 0, 1e-2, 10, cycle_momentum=False), False),
    ],
)
def test_a_schedule_that_ends_too_early(schedule, too_short):
    model = network(nn.ReLU())
    scheduler = schedule(optimizer := torch.optim.Adam(model.parameters(), 1e-2))

    def take(*args):
        plain_step(*args)
        scheduler.step()

    found = trained(model, 60, take, optimizer)
    assert [one.kind for one in found] == ["schedule_too_short"] * too_short


def test_a_rate_that_is_too_low_is_one_finding_that_says_to_raise_it():
    model = network(nn.ReLU())
    [found] = trained(model, 60, optimizer=torch.optim.Adam(model.parameters(), 1e-10))
    assert (found.kind, found.explains) == ("rate_too_low", ("not_updating",))
    assert found.advice.startswith("Raise")


def test_experts_that_are_never_chosen_are_no_fault():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.paths = nn.ModuleList(nn.Linear(40, 40) for _ in range(4))

        def forward(self, x):
            return self.paths[int(torch.randint(3, ()))](x)

    assert trained(network(Mixture()), 20) == []
