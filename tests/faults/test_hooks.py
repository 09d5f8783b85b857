"""A bug anywhere in our own hooks, injected into each function that they reach."""

import contextlib
import inspect
import os
import signal
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import gradsift
from gradsift.attach.hooks.errors import HookErrorHandler
from tests import zoo
from tests.reference import everything, seed_everything

PACKAGE = Path(gradsift.__file__).parent
HOOKED = tuple(str(PACKAGE / part) for part in ("attach", "profiler", "highway", "perforate"))
STEPS = 5
#: What only passes a call on, and so stands outside the error handler.
DISPATCH = {
    "HookErrorHandler.wrap.<locals>.wrapped",
    "FunctionPatch._wrap.<locals>.wrapper",
    *("FunctionPatch._wrap.<locals>.tell", "_end"),
    "UpdateHooks._watch.<locals>.watched",
    "after_forward.<locals>.forward_and_tell",
    "Run.log",
    *("_on_enter", "_on_leave", "_tell_enter", "_tell_leave", "_hears"),
    *("CompiledCalls._on_entry", "in_extra_pass", "in_another_threads_pass"),
    *("RecurrenceMode.__torch_function__", "RecurrenceWatch._call", "ProbedStep._on_call"),
    *("CallFolder._on_call", "Recurrence.native"),
}


class Bug(Exception):
    """The injected error."""


class Mixed(nn.Module):
    """It has a residual join, attention, dropout and a GRU, so as to reach every kind of hook."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(zoo.VOCABULARY, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.rnn = nn.GRU(8, zoo.VOCABULARY, batch_first=True)

    def forward(self, ids):
        return self.rnn(self.block(self.embed(ids)))[0]


CASE = zoo.ModelCase(Mixed, lambda: tuple(part[:2, :3] for part in zoo.tokens()))


def start():
    seed_everything()
    model = CASE.new()
    return model, torch.optim.AdamW(model.parameters())


def train(model, optimizer, run=None, steps=range(STEPS)):
    def closure():
        optimizer.zero_grad()
        loss = CASE.loss(model)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return loss

    for step in steps:
        loss = optimizer.step(closure) if step % 2 else (closure(), optimizer.step())[0]
        with torch.no_grad():
            CASE.loss(model.eval())
        model.train()
        if run is not None:
            run.log(loss=loss)


@contextlib.contextmanager
def on_calls(action):
    sys.settrace(action)
    try:
        yield
    finally:
        sys.settrace(None)


def reached(attach):
    """Each function, and the step that first calls it."""
    found = {}

    def note(frame, *_):
        code = frame.f_code
        resumed = code.co_flags & inspect.CO_GENERATOR
        plain = not resumed and not code.co_name.startswith("<")
        if code.co_filename.startswith(HOOKED) and plain and code.co_qualname not in DISPATCH:
            found.setdefault(code, step)

    model, optimizer = start()
    with attach(model, optimizer) as run, on_calls(note):
        for step in range(STEPS):
            train(model, optimizer, run, [step])
    return found


def failing_in(code):
    def fail(frame, *_):
        if frame.f_code is code:
            del frame  # Or this would look like a signal handler.
            raise Bug  # That also ends the tracing.

    return on_calls(fail)


def test_a_bug_in_the_profiler_never_reaches_the_loop(hooks_left, monkeypatch):
    monkeypatch.setattr("gradsift.profiler.run.print_summary", lambda *_, **__: ())
    monkeypatch.setattr("gradsift.profiler.probes.recurrent_timing._ENOUGH_S", 0)
    # Looking for another profiler walks the whole heap.
    monkeypatch.setattr("gc.get_referrers", lambda _: [])
    plain, expected, wrong = start(), [], []
    for step in range(STEPS + 1):
        train(*plain, steps=[step])
        expected.append(everything(*plain))
    reached(gradsift.profile)  # Some functions run once in a process.
    functions = reached(gradsift.profile)
    assert len(functions) > 150
    for code, step in functions.items():
        model, optimizer = start()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with gradsift.profile(model, optimizer) as run:
                train(model, optimizer, run, range(step))
                with failing_in(code):
                    train(model, optimizer, run, [step, step + 1])
                left = hooks_left(optimizer)
        said = [str(one.message) for one in caught if one.category is gradsift.GradsiftWarning]
        stopped = len(said) == 1 and "Bug" in said[0] and not left
        # A probe that fails is left out, with a note, and the profile goes on.
        noted = not said and "a pass failed (Bug" in "".join(gradsift.load()._data.info.notes)
        changed = everything(model, optimizer) != expected[step + 1]
        if changed or not (stopped or noted) or hooks_left():
            wrong.append((code.co_qualname, said, left, hooks_left()))
    assert not wrong, "\n".join(map(str, wrong))


def test_a_bug_in_an_applied_run_is_raised_and_undoes_the_policy(policy, hooks_left):
    rules = [
        {"kind": "freeze", "layers": "embed"},
        {"kind": "branch_drop", "rate": 1, "layers": "block"},
    ]
    rules += [{"kind": "magnitude", "threshold": 1, "layers": "block.norm1"}]
    chosen = policy(*rules, {"kind": "highway", "layers": "rnn", "k": 1})

    def attach(model, optimizer):
        return gradsift.apply(model, optimizer, chosen)

    functions = [code for code in reached(attach) if "perforate" in code.co_filename]
    assert len(functions) > 25
    for code in functions:
        model, optimizer = start()
        with pytest.raises(Bug), attach(model, optimizer) as run, failing_in(code):
            train(model, optimizer, run)
        assert all(parameter.requires_grad for parameter in model.parameters()), code
        assert (gradsift.load().status, hooks_left(optimizer)) == ("failed", 0), code


class Handlers:
    """Signal handlers that raise: a bound method, and a callable object."""

    def method(self, number, frame):
        raise TimeoutError

    def __call__(self, *given):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise TimeoutError


@pytest.mark.parametrize("handler", [Handlers().method, Handlers()], ids=["named", "starred"])
@pytest.mark.parametrize(
    "place", ["attach.device.tensors.norms", "attach.compat.autograd.in_training_pass"]
)
def test_what_a_users_signal_handler_raises_inside_our_hook_is_theirs(handler, place, monkeypatch):
    earlier = signal.signal(signal.SIGUSR1, handler)
    model, optimizer = start()
    try:
        with pytest.raises(TimeoutError), gradsift.profile(model, optimizer):
            monkeypatch.setattr(
                f"gradsift.{place}", lambda *_, **__: os.kill(os.getpid(), signal.SIGUSR1)
            )
            train(model, optimizer)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert gradsift.load().status == "interrupted"


def test_the_error_handler_keeps_the_first_error():
    handler = HookErrorHandler()
    handler.strict = False
    assert [handler.wrap(int)("1"), handler.wrap(int)("x"), handler.wrap(len)(1)] == [1, None, None]
    assert isinstance(handler.error, ValueError)
