"""A patch shares its function with other libraries, which patch and restore it in any order."""

import functools
import types

import pytest
import torch

import gradsift
from gradsift.attach.compat.patches import FunctionPatch
from tests import zoo


def original(depth=0):
    return owner.call(depth - 1) if depth else "result"


owner = types.SimpleNamespace()


@pytest.fixture
def patch():
    owner.call = original
    return FunctionPatch(owner, "call")


def calls_heard(patch, *args):
    heard = []
    listener = lambda *given: heard.append(given)  # noqa: E731
    patch.listen(listener)
    assert owner.call(*args) == "result"
    patch.stop(listener)
    return len(heard)


def ignore(*_):
    pass


def wrapping(inner):
    return lambda *args: inner(*args)


def test_it_is_installed_again_after_another_library_restored_the_original(patch):
    patch.listen(ignore)
    owner.call = original
    patch.stop(ignore)
    assert calls_heard(patch) == 1
    assert owner.call is original


@pytest.mark.parametrize("disguise", [lambda _: lambda new: new, functools.wraps])
def test_it_is_installed_over_a_replacement_that_never_calls_it(patch, disguise):
    patch.listen(ignore)
    theirs = owner.call = disguise(owner.call)(wrapping(original))
    assert calls_heard(patch) == 1
    patch.stop(ignore)
    assert owner.call is theirs


@pytest.mark.parametrize("depth", [0, 2])
def test_under_another_librarys_wrapper_each_call_is_heard_once(patch, depth):
    patch.listen(ignore)
    theirs = owner.call = wrapping(owner.call)
    assert calls_heard(patch, depth) == 1 + depth
    patch.stop(ignore)
    assert owner.call is theirs
    assert calls_heard(patch, depth) == 1 + depth


def test_it_goes_on_when_the_wrapper_over_it_is_taken_off(patch):
    heard = []
    patch.listen(heard.append)
    ours, owner.call = owner.call, wrapping(owner.call)
    patch.listen(ignore)
    owner.call = ours
    owner.call(0)
    assert heard == [0]
    patch.stop(ignore)
    patch.stop(heard.append)
    assert owner.call is original


def test_a_wrapper_that_is_put_back_after_the_run_takes_itself_off(patch):
    patch.listen(ignore)
    ours, owner.call = owner.call, wrapping(owner.call)
    patch.stop(ignore)
    owner.call = ours
    assert owner.call() == "result"
    assert owner.call is original


def test_an_inherited_method_is_inherited_again():
    class Child(list):
        pass

    patch = FunctionPatch(Child, "append")
    patch.listen(ignore)
    assert "append" in vars(Child)
    patch.stop(ignore)
    assert "append" not in vars(Child)


def test_a_run_outlives_a_patch_of_backward_that_began_before_it(monkeypatch):
    case, model, optimizer = zoo.start("mlp")
    monkeypatch.setattr(torch.autograd, "backward", functools.partial(torch.autograd.backward))
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 1)
        monkeypatch.setattr(torch.autograd, "backward", torch.autograd.backward.__wrapped__.func)
        zoo.train(case, model, optimizer, 2)
    assert gradsift.load().frame("timings")["step"].unique().tolist() == [2]
    monkeypatch.undo()
