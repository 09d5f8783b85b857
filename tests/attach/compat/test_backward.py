"""The private APIs by which a policy changes a backward pass still do what it relies on."""

import contextlib
import copy
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import gradsift
from gradsift.attach.compat import patches
from gradsift.attach.compat.backward import checkpoints, engine, hooks, saved_tensors
from tests import zoo
from tests.attach.compat.naming import uses
from tests.attach.compat.test_patches import calls_of


def leaf():
    return torch.ones(2, requires_grad=True)


@uses("ENGINE", "_engine_run_backward")
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_every_pass_goes_through_one_call_that_shows_its_kind():
    x = leaf()
    with calls_of(patches.ENGINE) as heard:
        x.sum().backward(retain_graph=True)
        x.sum().backward(inputs=[x])
        x.sum().backward(create_graph=True)
        grad(x.sum(), x)
    calls = [engine.EngineCall.of(print, *args) for args in heard]
    assert [call.plain for call in calls] == [True, False, False, False]
    assert [call.retain_graph for call in calls] == [True, False, True, False]


@uses("_will_engine_execute_node")
def test_the_engine_says_which_nodes_it_will_run():
    x, y, found = leaf(), leaf(), []
    first, second = x.exp(), y.exp()
    loss = (first * second).sum()
    nodes = first.grad_fn, second.grad_fn
    loss.grad_fn.register_prehook(lambda _: found.extend(map(engine.will_run, nodes)))
    loss.backward(inputs=[y])
    assert found == [False, True]


@uses("CHECKPOINT_VALID", "_is_checkpoint_valid")
def test_a_reentrant_checkpoint_can_be_made_to_accept_inputs():
    x = leaf()
    with pytest.raises(RuntimeError, match="use_reentrant=True"):
        checkpoint(torch.exp, x, use_reentrant=True).sum().backward(inputs=[x])
    with engine.reentrant_checkpoints_allowed():
        checkpoint(torch.exp, x, use_reentrant=True).sum().backward(inputs=[x])
    assert x.grad.equal(x.exp())


@uses("CHECKPOINT_FRAME", "_CheckpointFrame")
def test_a_checkpoints_recomputation_can_be_wrapped():
    events = []

    @contextlib.contextmanager
    def context():
        events.append("again")
        yield

    with calls_of(patches.CHECKPOINT_FRAME) as heard:
        loss = checkpoint(torch.sin, leaf(), use_reentrant=False).sum()
    checkpoints.recompute_within(heard[0][0], context)
    loss.backward()
    assert events == ["again"]


@uses("run_function", "_forward_hooks")
def test_a_checkpoints_module_and_transformers_hook_are_found():
    layer = nn.Linear(2, 2)
    node = checkpoint(layer.__call__, leaf(), use_reentrant=True).grad_fn
    assert checkpoints.checkpointed_module(node) is layer
    model = zoo.llama()
    model.enable_input_require_grads()
    assert checkpoints.with_output_requiring_grad(model.modules()) == [model.model.embed_tokens]


@uses("UNSCALE", "_unscale_grads_")
def test_a_scaler_unscales_in_one_method():
    x, scaler = leaf(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([x])
    scaler.scale(x.sum()).backward()
    with calls_of(patches.UNSCALE) as heard:
        scaler.step(optimizer)
    [(_, given, _, found_inf, *_)] = heard
    assert given is optimizer and found_inf == 0


@uses("_get_tracing_state", "_current_level", "_get_dispatch_mode", "_TorchDispatchModeKey")
def test_transforms_and_traces_are_recognized():
    found, x = [], torch.ones(2)

    def function(x):
        found.append(engine.is_transformed())
        return x + 1

    function(x)
    torch.vmap(function)(x)
    make_fx(function)(x)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(function, x, check_trace=False)
    with forward_ad.dual_level():
        function(x)
    assert found == [False, True, True, True, True]


@uses("_autograd.SavedTensor.unpack_hook", "SAVED_TENSOR_HOOKS")
@pytest.mark.parametrize("hooks", ["none", "a checkpoint's", "on from before"])
def test_unpack_hooks_are_noticed_and_not_called(hooks):
    watch, unpacked = saved_tensors.UnpackHooks(), []
    earlier = torch.autograd.graph.saved_tensors_hooks(torch.clone, unpacked.append)
    with earlier if hooks == "on from before" else contextlib.nullcontext():
        watch.start()
        x = leaf()
        y = checkpoint(torch.sin, x, use_reentrant=False) if hooks == "a checkpoint's" else x.sin()
        found = watch.used_by(y.grad_fn)
        watch.stop()
    assert (found, unpacked) == (hooks != "none", [])
    with earlier:  # Looking has not left them disabled.
        pass


@uses("_raw_saved_", "saved_args", "input_saver")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_saved_tensors_can_be_freed(checkpointed):
    if checkpointed and torch.__version__ < "2.8.0a0":
        pytest.skip("Before torch 2.8, a graph does not lead to its checkpoints.")
    hidden = leaf() + 1
    held = weakref.ref(hidden.untyped_storage())
    output = checkpoint(torch.sin, hidden, use_reentrant=False) if checkpointed else hidden.sin()
    del hidden
    assert held() is not None
    saved_tensors.free_checkpoint_inputs(saved_tensors.free([output.grad_fn]))
    assert held() is None
    with pytest.raises(gradsift.GradsiftError, match="retain_graph=True"):
        output.sum().backward()


@uses("_forward_pre_hooks", "_forward_hooks_always_called")
def test_a_module_hook_is_called_and_is_inert_in_a_copy():
    layer, calls = nn.Linear(2, 2), []
    before = hooks.ModuleHook(lambda module: calls.append("before"), before=True)
    after = hooks.ModuleHook(lambda module, output: calls.append("after"))
    before.add([layer])
    after.add_always_called(layer)
    with pytest.raises(RuntimeError):
        layer(torch.ones(3))
    copy.deepcopy(layer)(torch.ones(2))
    before.remove()
    after.remove()
    layer(torch.ones(2))
    assert calls == ["before", "after"]


@uses("_backward_pre_hooks", "_global_backward_hooks", "_global_backward_pre_hooks")
@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
def test_module_backward_hooks_are_seen(kind):
    layer = nn.Linear(2, 2)
    for owner, name in (layer, "register_"), (nn.modules.module, "register_module_"):
        with getattr(owner, name + kind)(print):
            assert hooks.have_backward_hooks([layer])
        assert not hooks.have_backward_hooks([layer])
