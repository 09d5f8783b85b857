"""Once the last run has ended, the process is as it was."""

import warnings

import pytest
import torch
from torch._dynamo.callback import callback_handler

import gradsift
from tests import zoo


def process_state():
    return (
        # torch 2.6 adds this one whenever it compiles.
        [one for one in warnings.filters if "torch.distributed" not in str(one[3])],
        [*callback_handler.start_callbacks],
        [*callback_handler.end_callbacks],
    )


@pytest.fixture
def train():
    """One step with a compiled teacher, which is called while our global hooks are on."""
    case, model, optimizer = zoo.start("mlp")
    teacher = torch.compile(torch.nn.Identity(), backend="eager")

    def step():
        teacher(torch.ones(1))
        zoo.train(case, model, optimizer, 1)

    with gradsift.profile(model, optimizer):  # What torch imports on first use adds filters.
        step()
        step()
    torch.compiler.reset()
    warnings.resetwarnings()
    step.attach = lambda: gradsift.profile(model, optimizer)
    return step


def test_overlapping_runs_leave_no_filter_and_no_dynamo_callback(train):
    warnings.simplefilter("error")
    before = process_state()
    first, second = train.attach(), train.attach()
    train()
    first.close()
    train()
    second.close()
    assert process_state() == before


def test_a_run_may_begin_and_end_in_different_catch_warnings_blocks(train):
    warnings.simplefilter("error")
    before = process_state()
    with warnings.catch_warnings():
        run = train.attach()
    train()
    with warnings.catch_warnings():
        run.close()
    assert process_state() == before


def test_warnings_may_become_errors_after_the_run_has_begun(train):
    with train.attach():
        warnings.simplefilter("error")
        train()
    assert gradsift.load().steps == 1


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 does not warn")
def test_torch_still_warns_of_the_users_own_global_hooks(train):
    with (
        warnings.catch_warnings(record=True) as caught,
        train.attach(),
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
    ):
        train()
    assert any("when there are global hooks" in str(one.message) for one in caught)
