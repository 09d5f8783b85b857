"""What gradsift assumes of the private parts of modules, `torch.compile` and recurrent layers."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module

from gradsift.attach.compat import modules
from gradsift.attach.compat.recurrent import Recurrence, RecurrenceMode, is_packed
from tests.attach.compat.naming import uses


@pytest.fixture
def calls():
    """The global hooks are on, and note what they hear."""
    heard = []

    def hook(name):
        return lambda *_: None if torch.compiler.is_compiling() else heard.append(name)

    hooks = modules.GlobalHooks(hook("enter"), hook("leave"))
    hooks.install()
    yield heard
    hooks.remove()


@uses("_dynamo.eval_frame.OptimizedModule", "_orig_mod")
def test_a_compiled_wrapper_has_its_original():
    module = nn.Identity()
    assert modules.compiled_original(torch.compile(module, backend="eager")) is module
    assert modules.compiled_original(module) is None


@uses("_compiled_call_impl")
def test_a_module_that_is_compiled_in_place_shows_it():
    module = nn.Identity()
    assert not modules.is_compiled(module)
    module.compile(backend="eager")
    assert modules.is_compiled(module)


@uses("_torchdynamo_orig_callable", "_torchdynamo_disable")
def test_a_module_whose_forward_is_compiled_shows_it():
    module = nn.Sequential(nn.Identity())
    forward = module.forward
    module.forward = torch.compiler.disable(forward)
    assert not modules.is_compiled(module)
    module.forward = torch.compile(forward, backend="eager")
    assert modules.is_compiled(module)


@uses("_modules")
def test_is_initialized():
    assert modules.is_initialized(nn.Identity())
    assert not modules.is_initialized(nn.Identity.__new__(nn.Identity))


@uses("_global_forward_pre_hooks", "_global_forward_hooks", "_global_forward_hooks_always_called")
def test_global_hooks_hear_every_call_even_one_that_raises(calls):
    nn.Identity()(1)
    with pytest.raises(TypeError):
        nn.Identity()()
    assert calls == ["enter", "leave"] * 2


@uses("_dynamo.callback.callback_handler")
def test_global_hooks_are_hidden_while_dynamo_compiles(calls):
    during = []

    def backend(graph, _):
        during.append(len(torch_module._global_forward_hooks))
        return graph

    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(1))
    assert (during, len(torch_module._global_forward_hooks)) == ([0], 1)


@uses("_has_any_global_hook")
def test_a_compiled_module_does_not_warn_of_our_hooks(calls):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        torch.compile(nn.Identity(), backend="eager")(torch.ones(1))


@pytest.mark.parametrize(
    ("table", "register"),
    [
        ("_global_forward_pre_hooks", "register_module_forward_pre_hook"),
        ("_global_forward_hooks", "register_module_forward_hook"),
        ("_global_backward_pre_hooks", "register_module_full_backward_pre_hook"),
        ("_global_backward_hooks", "register_module_full_backward_hook"),
    ],
)
def test_it_still_sees_anothers_hooks(calls, table, register, monkeypatch):
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)
    assert not torch_module._has_any_global_hook()
    with getattr(torch_module, register)(print) as handle:
        assert handle.id in getattr(torch_module, table)
        assert torch_module._has_any_global_hook()


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM], ids=["torch.gru", "torch.lstm"])
def test_a_recurrent_layer_makes_one_call_with_these_arguments(kind):
    layer = kind(2, 3, num_layers=2, bias=False, batch_first=True, dropout=0.25).eval()
    x, heard = torch.randn(4, 5, 2), []
    with RecurrenceMode(lambda function, args: heard.append((function, args)) or function(*args)):
        output, _ = layer(x)
        layer(nn.utils.rnn.pack_sequence(list(x)))
    [(function, args), (_, packed)] = heard
    assert (is_packed(args), is_packed(packed)) == (False, True)
    call = Recurrence(function, args[0], args[1] if kind is nn.LSTM else [args[1]], *args[2:])
    assert (call.is_lstm, call.length, len(call.weights)) == (kind is nn.LSTM, 5, 4)
    assert (call.bias, call.layers, call.dropout, call.training) == (False, 2, 0.25, False)
    assert (call.bidirectional, call.batch_first) == (False, True)
    assert torch.equal(call.native()[0], output)
