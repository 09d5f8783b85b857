"""What gradsift assumes of the private parts of modules, `torch.compile` and recurrent layers."""

import importlib
import inspect
import warnings

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module

from gradsift.attach.compat import modules, patches
from gradsift.attach.compat.compiled import cache, isolation, operators
from gradsift.attach.compat.compiled.calls import CompiledCalls, without_traced_patches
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


@pytest.mark.skipif(modules._has_any_global_hook is None, reason="torch 2.6 does not warn")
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


def test_a_global_pre_hook_can_get_the_keyword_arguments():
    heard = []
    hooks = modules.GlobalHooks(lambda *_: heard.append(modules.arguments_of_call()), print)
    hooks.install()
    nn.Identity()(input=1)
    hooks.remove()
    assert heard == [((), {"input": 1})]


@uses("_callback_from_stance", "_maybe_set_eval_frame", "_TorchDynamoContext", "sys._getframe")
def test_a_compiled_call_is_seen_with_its_arguments_and_its_result():
    heard, layer, x = [], nn.Linear(1, 1), torch.ones(1)

    def tell(call):
        heard.append((call.module, call.args, call.kwargs, torch.nn.utils.clip_grad_value_))
        without_traced_patches(call)
        call.endings.append(lambda: heard.append(torch.nn.utils.clip_grad_value_))
        call.on_result.append(heard.append)

    fast, calls = torch.compile(layer, backend="eager"), CompiledCalls(tell)
    calls.install()
    patches.CLIP_BY_VALUE.listen(print)
    torch.compiler.disable(layer.forward)(x)
    patched, result = torch.nn.utils.clip_grad_value_, fast(input=x)
    patches.CLIP_BY_VALUE.stop(print)
    calls.remove()
    fast(input=x)
    assert heard == [(layer, (), {"input": x}, patched), patched, result]


@uses("_debug_get_cache_entry_list", "_torchdynamo_orig_backend", "_recompile_limit")
def test_dynamos_versions_limit_and_times_can_be_read():
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    torch.compiler.reset()
    layer = Layer(1, 1)
    takes_limit = "recompile_limit" in inspect.signature(torch.compile).parameters
    layer.compile(backend="eager", dynamic=False, **{"recompile_limit": 5} if takes_limit else {})
    for size in (1, 2, 3):
        layer(torch.ones(size, 1))
    files = cache.source_files(layer.forward)
    assert files < cache.source_files(torch.enable_grad()(layer.forward))
    assert (cache.most_entries(files), cache.most_entries([]), cache.default_limit()) == (3, 0, 8)
    assert cache.own_limit(cache.callback_of(layer)) == (5 if takes_limit else None)
    assert cache.compile_seconds(files) > 0 == cache.compile_seconds([])


@uses("_parameters")
def test_dynamo_can_be_made_to_notice_a_parameters_flag():
    torch.compiler.reset()
    layer, graphs = nn.Linear(1, 1), []
    fast = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)
    for trains in (True, False, True):
        layer.weight.requires_grad = trains
        cache.recheck_parameters([layer])
        fast(torch.ones(1))
    assert (len(graphs), list(layer.state_dict())) == (2, ["weight", "bias"])


@uses("_python_dispatch", "_schema", "_unsafe_preserve_version_counter")
def test_operators_show_what_they_write_and_how_much_they_make():
    heard, x, norm = [], torch.ones(4, 2), nn.BatchNorm1d(2)
    with operators.version_kept(x), operators.OperatorMode(heard.append, lambda *_: None):
        norm(x.mul_(2))
        x[:, :1] @ x[:1]
    written = [*map(id, (one for operator in heard for one in operator.written))]
    assert {id(x), *map(id, norm.buffers())} == {*written}
    assert (heard[-1].name, heard[-1].growth, x._version) == ("aten.mm", 32, 0)


@pytest.mark.parametrize("namespace", ["c10d", "_c10d_functional", "_dtensor"])
def test_collectives_are_in_these_namespaces(namespace):
    importlib.import_module("torch.distributed.tensor")
    assert any(name.startswith(f"{namespace}::") for name in torch._C._dispatch_get_all_op_names())


@uses("_engine_run_backward", "_global_", "_inductor", "_ops")
def test_an_isolated_pass_compiles_nothing_and_starts_no_backward_pass():
    x, backward = torch.ones(1, requires_grad=True), torch.autograd.backward
    fast = torch.compile(lambda x: x.sin(), backend=pytest.fail, fullgraph=True)
    with isolation.isolated():
        assert torch.autograd.grad(fast(x), x) == (x.cos(),)
        for start in (torch.Tensor.backward, backward):
            with pytest.raises(isolation.BackwardCall):
                start(x.sum())
    assert x.grad is None and isolation.is_compiler_object(torch.ops.aten.mm)
    assert any(one is torch_module._global_forward_hooks for one in isolation.global_module_hooks())
    assert isolation.is_update(torch.optim.SGD([x]).step.__code__)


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
