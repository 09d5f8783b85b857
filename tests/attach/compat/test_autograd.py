"""What gradsift assumes of autograd's private parts."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gradsift.attach.compat import autograd, node_names
from gradsift.attach.compat.backward import saved_tensors
from tests.attach.compat.naming import uses


def leaf(*shape):
    return torch.ones(shape, requires_grad=True)


class Calling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        action()
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@uses("_functions.AccumulateGrad")
def test_this_torch_has_every_tracing_api():
    assert autograd.missing() == []


@uses("_get_sequence_nr", "_sequence_nr")
def test_nodes_are_numbered_in_order():
    first = autograd.next_sequence_number()
    nodes = [leaf().sin().grad_fn, leaf().cos().grad_fn]
    assert list(map(autograd.sequence_number, nodes)) == [first, first + 1]


@uses("_C", "_current_graph_task_id")
def test_in_backward():
    x, seen = leaf(), []
    x.register_hook(lambda _: seen.append(autograd.in_backward()))
    x.sin().backward()
    assert (seen, autograd.in_backward()) == ([True], False)


@uses("_is_fwd_grad_enabled")
def test_a_custom_functions_forward_is_training_and_no_grad_is_not():
    seen = []
    Calling.apply(leaf(), lambda: seen.append(autograd.in_training_pass()))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(autograd.in_training_pass())
    assert seen == [True, False, False]


@uses("_len_torch_dispatch_stack")
def test_in_dispatch_mode():
    with FlopCounterMode(display=False):
        assert autograd.in_dispatch_mode()
    assert not autograd.in_dispatch_mode()


@uses("_dynamo.compiled_autograd.compiled_autograd_enabled")
def test_compiled_autograd_takes_no_final_callbacks():
    from torch._dynamo import compiled_autograd

    with compiled_autograd._enable(lambda graph: graph):
        assert not autograd.takes_final_callbacks()
    assert autograd.takes_final_callbacks()


@uses("_execution_engine.queue_callback")
def test_final_callbacks_run_in_order_after_the_last_node():
    x, order = leaf(), []
    y = x.sin()
    for name in ("first", "second"):
        y.register_hook(lambda _, name=name: autograd.after_last_node(lambda: order.append(name)))
    x.register_hook(lambda _: order.append("last node"))
    y.backward()
    assert order == ["last node", "first", "second"]


@uses(BackwardCFunction.__name__)
def test_is_custom_function():
    assert autograd.is_custom_function(Calling.apply(leaf(), int).grad_fn)
    assert not autograd.is_custom_function(leaf().sin().grad_fn)


@uses("_input_metadata")
def test_a_node_knows_its_outputs_shape_and_type():
    wide, single = leaf(2, 3).double().grad_fn, leaf(2, 3).sum().grad_fn
    assert (autograd.output_bytes(wide), autograd.output_bytes(single)) == (48, 4)
    assert (autograd.yields_scalar(wide), autograd.yields_scalar(single)) == (False, True)


@uses("hooks_dict_ref")
@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_nodes_hooks_share_a_table(register):
    node = leaf().sin().grad_fn
    assert not autograd.has_hooks(node, ())
    handle = getattr(node, register)(print)
    assert autograd.has_hooks(node, ())
    assert not autograd.has_hooks(node, {handle.id})


@uses("_backward_hooks")
def test_a_tensors_hooks_can_be_muted():
    x, fired = leaf(), []
    x.register_hook(fired.append)
    with autograd.hooks_muted([x]):
        x.sin().backward()
    assert not fired
    x.sin().backward()
    assert len(fired) == 1


@uses("AccumulateGrad.variable")
def test_an_accumulator_has_its_leaf():
    x = leaf()
    node = x.sin().grad_fn
    [(below, _)] = node.next_functions
    assert autograd.is_accumulator(below) and not autograd.is_accumulator(node)
    assert autograd.leaf_of(below) is x


def added_in_place():
    view = leaf(4).clone().view(2, 2)
    view += leaf(2, 2)
    return view._base


def module_with_backward_hook():
    module = nn.Linear(1, 1)
    module.register_full_backward_hook(lambda *_: None)
    return module(leaf(1))


#: By the node's name: what makes it, and the questions about it whose answer is yes.
NODES = {
    "AddBackward0": (lambda: leaf() + leaf(), "keeps_factor is_pointwise"),
    "torch::autograd::CopySlices": (added_in_place, ""),
    "AddmmBackward0": (lambda: F.linear(leaf(2, 2), leaf(2, 2), leaf(2)), "is_heavy is_linear"),
    "MmBackward0": (lambda: leaf(2, 2) @ leaf(2, 2), "is_heavy is_linear"),
    "BmmBackward0": (lambda: leaf(1, 2, 2).bmm(leaf(1, 2, 2)), "is_heavy is_linear"),
    "BaddbmmBackward0": (lambda: leaf(2).baddbmm(leaf(1, 2, 2), leaf(1, 2, 2)), "is_heavy"),
    "MvBackward0": (lambda: leaf(2, 2) @ leaf(2), "is_heavy"),
    "AddmvBackward0": (lambda: leaf(2).addmv(leaf(2, 2), leaf(2)), "is_heavy"),
    "ConvolutionBackward0": (lambda: F.conv1d(leaf(1, 1, 2), leaf(1, 1, 1)), "is_heavy is_linear"),
    "ScaledDotProductFlashAttentionForCpuBackward0": (
        lambda: F.scaled_dot_product_attention(*[leaf(1, 1, 2, 8)] * 3),
        "is_heavy",
    ),
    "TBackward0": (lambda: leaf(2, 2).t(), "is_linear"),
    "TransposeBackward0": (lambda: leaf(2, 2).transpose(0, 1), "is_linear"),
    "PermuteBackward0": (lambda: leaf(2, 2).permute(1, 0), "is_linear"),
    "UnsafeViewBackward0": (lambda: leaf(2, 2, 2) @ leaf(2, 2), "is_linear"),
    "ExpandBackward0": (lambda: leaf(1).expand(2), "is_linear"),
    "CloneBackward0": (lambda: leaf().clone(), "is_linear is_pointwise"),
    "NativeDropoutBackward0": (
        lambda: torch.native_dropout(leaf(2), 0.5, True)[0],
        "is_linear is_pointwise",
    ),
    "ViewBackward0": (lambda: leaf(2, 2).view(4), "is_linear keeps_factor"),
    "ToCopyBackward0": (lambda: leaf().double(), "is_linear keeps_factor is_pointwise"),
    "MulBackward0": (lambda: leaf() * 2, "is_linear keeps_factor is_pointwise"),
    "DivBackward0": (lambda: leaf() / 2, "keeps_factor is_pointwise"),
    "SubBackward0": (lambda: leaf() - leaf(), "keeps_factor is_pointwise"),
    "NegBackward0": (lambda: -leaf(), "keeps_factor is_pointwise"),
    "SumBackward0": (lambda: leaf(2).sum(), "keeps_factor"),
    "MeanBackward0": (lambda: leaf(2).mean(), "keeps_factor"),
    "StackBackward0": (lambda: torch.stack([leaf()]), "keeps_factor"),
    "SqueezeBackward0": (lambda: leaf(1).squeeze(), "keeps_factor"),
    "ReluBackward0": (lambda: leaf().relu(), "is_pointwise"),
    "EmbeddingBackward0": (lambda: F.embedding(torch.tensor(0), leaf(1, 1)), "is_embedding"),
    "CheckpointFunctionBackward": (
        lambda: checkpoint(torch.sin, leaf(), use_reentrant=True),
        "is_reentrant_checkpoint",
    ),
    "BackwardHookFunctionBackward": (module_with_backward_hook, "is_module_backward_hook"),
}


@pytest.mark.parametrize("name", NODES)
def test_a_node_has_its_name(name):
    make, expected = NODES[name]
    assert make().grad_fn.name() == name
    questions = [one for one in vars(node_names) if one.startswith(("is_", "keeps_"))]
    assert {one for one in questions if getattr(node_names, one)(name)} == {*expected.split()}


def test_each_name_that_is_compared_whole_is_in_that_table():
    assert {node_names.ADD, node_names.IN_PLACE, *node_names.PRODUCT_SLOTS} <= set(NODES)


@uses("CppNode")
def test_a_custom_function_in_cpp_has_its_name():
    header = Path(torch.__file__).parent / "include/torch/csrc/autograd/custom_function.h"
    # Making one would need a compiler. Its name is that of this template, which the wheel ships.
    assert "struct CppNode : public Node" in header.read_text("utf-8")
    assert node_names.is_cpp_function("torch::autograd::CppNode<Mine>")


@uses("CheckpointFunction", "BackwardHookFunction")
def test_the_functions_that_those_nodes_are_named_for():
    assert issubclass(torch.utils.checkpoint.CheckpointFunction, torch.autograd.Function)
    assert issubclass(nn.modules._functions.BackwardHookFunction, torch.autograd.Function)


@pytest.mark.parametrize("name", sorted(set(node_names.PRODUCT_SLOTS) - {node_names.CONVOLUTION}))
def test_a_nodes_two_products_are_computed_in_the_listed_order(name):
    batch = (1,) if name.startswith("B") else ()
    inputs = [leaf(*batch, 2, 3), leaf(*batch, 3, 5)]
    inputs = [leaf(5), *inputs] if "dd" in name else inputs
    output = getattr(torch, name.removesuffix("Backward0").lower())(*inputs)
    sizes = []

    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function.__name__.split(".")[0].endswith("mm"):
                sizes.append(result.numel())
            return result

    with Products():
        output.backward(torch.ones_like(output))
    assert sizes == [inputs[slot].numel() for slot in node_names.PRODUCT_SLOTS[name]]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.relu, "ReluBackward0"),
        (torch.tanh, "TanhBackward0"),
        (torch.sigmoid, "SigmoidBackward0"),
    ],
)
@uses("_raw")
def test_an_activations_node_has_its_name_and_saves_its_result(function, name):
    result = function(leaf(2, 3))
    assert result.grad_fn.name() == name and name in (node_names.RELU, *node_names.BOUNDED)
    [saved] = saved_tensors.saved_by(result.grad_fn)
    assert saved.data_ptr() == result.data_ptr()


@uses("LogSoftmaxBackward0", "SoftmaxBackward0", "BinaryCrossEntropyWithLogitsBackward0")
def test_a_loss_that_takes_logits_has_them_as_its_first_input():
    softmax, sigmoid = leaf(2, 3).softmax(1), leaf(2).sigmoid()
    for node in (
        F.cross_entropy(softmax, torch.tensor([0, 1])).grad_fn.next_functions[0][0],
        F.binary_cross_entropy_with_logits(sigmoid, torch.ones(2)).grad_fn,
    ):
        assert node_names.TAKES_LOGITS[node.name()][1] == node.next_functions[0][0].name()
