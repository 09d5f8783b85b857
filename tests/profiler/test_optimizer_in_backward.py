"""Optimizers that step inside `backward()`, from a hook on each parameter."""

import contextlib
import functools
import time

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward, _get_in_backward_optimizers
from torch.utils.checkpoint import checkpoint

import gradsift
from gradsift.attach.lifecycle.opening import open_run
from gradsift.attach.lifecycle.run import Run
from gradsift.attach.model.target import Target
from gradsift.profiler.statistics.collector import StatisticsCollector
from tests import zoo
from tests.reference import Reference, assert_matches, everything

STEPS = 7
Adam = functools.partial(torch.optim.Adam, lr=1e-3)


def step_in_hook(parameter, optimizer):
    def hook(_):
        optimizer.step()
        optimizer.zero_grad()

    parameter.register_post_accumulate_grad_hook(hook)
    return optimizer


def from_hooks(model):
    return [step_in_hook(p, Adam([p])) for p in model.parameters()], []


def from_torch(model):
    _apply_optimizer_in_backward(torch.optim.Adam, model.parameters(), {"lr": 1e-3})
    return _get_in_backward_optimizers(model), []


def one_for_all(model):
    optimizer = Adam(model.parameters())
    return [step_in_hook(p, optimizer) for p in model.parameters()][:1], []


def some_afterwards(model, *, listed_first):
    parameters = list(model.parameters())
    inside, outside = [step_in_hook(p, Adam([p])) for p in parameters[:3]], [Adam(parameters[3:])]
    return outside + inside if listed_first else inside + outside, outside


#: Each gives all the optimizers, and those that the loop steps itself.
SETUPS = {
    "hooks": from_hooks,
    "torch": from_torch,
    "one_for_all": one_for_all,
    "first_afterwards": functools.partial(some_afterwards, listed_first=True),
    "last_afterwards": functools.partial(some_afterwards, listed_first=False),
    "and_again_afterwards": lambda model: 2 * (from_hooks(model)[0],),
}


def train(case, model, outside, steps=STEPS):
    for _ in range(steps):
        case.loss(model).backward()
        for optimizer in outside:
            optimizer.step()
            optimizer.zero_grad()


@functools.cache
def ordinary_loop():
    case, model, _ = zoo.start("pre_ln")
    optimizer, reference = Adam(model.parameters()), Reference(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        case.loss(model).backward()
        reference.gradients()
        optimizer.step()
        reference.updated()
    return reference, everything(model)


@pytest.mark.parametrize("setup", SETUPS)
def test_the_profile_equals_that_of_an_ordinary_loop(setup):
    reference, state = ordinary_loop()
    case, model, _ = zoo.start("pre_ln")
    optimizers, outside = SETUPS[setup](model)
    with gradsift.profile(model, optimizers, detail="full", steps=STEPS):
        train(case, model, outside)
        assert gradsift.load().status == "finished"
    assert everything(model) == state
    stored = gradsift.load()
    assert_matches(stored, reference)
    assert stored.frame("steps")["lr"].tolist() == [1e-3] * STEPS
    kernels = set(stored.frame("kernels")["kernel"])
    assert "aten::mm" in kernels and "aten::addcdiv_" not in kernels
    assert not torch.autograd._profiler_enabled()


def test_an_updates_time_is_not_booked_to_the_backward_pass(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Slow(torch.optim.Optimizer):
        def step(self):
            now[0] += 0.005

    case, model, _ = zoo.start("mlp")
    with gradsift.profile(model, [step_in_hook(p, Slow([p], {})) for p in model.parameters()]):
        train(case, model, [], 3)
    timed = gradsift.load().frame("steps").loc[2, ["wall_ms", "optimizer_ms", "backward_ms"]]
    assert timed.tolist() == pytest.approx([30, 30, 0])


def test_the_norms_of_parameters_that_are_clipped_one_by_one_add_up():
    case, model, _ = zoo.start("mlp")
    norms = []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p: norms.append(nn.utils.clip_grad_norm_(p, 0.01))
        )
    with gradsift.profile(model, from_hooks(model)[0]):
        train(case, model, [], 1)
    [stored] = gradsift.load().frame("steps")["norm_before_clip"]
    assert stored == pytest.approx(torch.stack(norms).norm().item())


def test_a_bug_of_ours_during_the_kernel_trace_leaves_torchs_profiler_off(monkeypatch):
    case, model, _ = zoo.start("mlp")
    with gradsift.profile(model, from_hooks(model)[0]):
        train(case, model, [], 1)
        monkeypatch.setattr(StatisticsCollector, "before_update", None)
        with pytest.warns(gradsift.GradsiftWarning, match="stopped at step 1"):
            train(case, model, [], 1)
        assert not torch.autograd._profiler_enabled()


class Recording(Run):
    """Notes the calls that a subclass gets."""

    def __init__(self, model, optimizers):
        target = Target(model, optimizers)
        super().__init__(target, *open_run(target, None, "apply", None, planned_steps=None), 0)
        self.heard = []

    def _on_backward(self, backward):
        return lambda: self.heard.append("pass ended")

    def _before_update(self, optimizer, pending):
        self.heard.append((pending.step, "before", optimizer))

    def _after_update(self, optimizer, pending):
        self.heard.append((pending.step, "after", optimizer))

    def _on_error(self, error):
        raise error

    def _detach(self):
        pass


@pytest.mark.parametrize("frozen_in", [(), (0, 1), (1,)])
def test_the_outermost_pass_ends_the_step_whichever_optimizers_stepped(frozen_in):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    with Recording(model, from_hooks(model)[0]) as run:
        for step in range(3):
            model[0].requires_grad_(step not in frozen_in)
            hidden = model[0](torch.ones(2, requires_grad=True))
            checkpoint(model[1], hidden, use_reentrant=True).sum().backward()
            first = [] if step in frozen_in else [(step, "before", 0)]
            second = [(step, "before", 1), (step, "after", 1), "pass ended"]
            assert run.heard == [*second, *first, "pass ended", (step, "after", 0)]
            run.heard.clear()
    assert gradsift.load().steps == 3


def test_a_pass_in_which_no_hook_steps_is_a_micro_batch():
    model = nn.Linear(2, 2, bias=False)
    optimizer = Adam(model.parameters())
    with Recording(model, optimizer):
        for number in range(6):
            with contextlib.ExitStack() as hooks:
                if number % 3 == 2:
                    register = model.weight.register_post_accumulate_grad_hook
                    hooks.enter_context(register(lambda _: optimizer.step()))
                model(torch.ones(2)).sum().backward()
    assert gradsift.load().steps == 2
