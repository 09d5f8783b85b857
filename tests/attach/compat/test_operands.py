"""The private APIs with which the origin of a non-finite value is found."""

import pytest
import torch
from torch import nn

from gradsift.attach.compat.backward import operands, saved_tensors
from gradsift.attach.compat.backward.forward_call import after_forward
from gradsift.attach.hooks.modules import ModuleListener
from tests.attach.compat.naming import uses


@uses("_current_autograd_node", "_schema")
def test_operators_are_seen_with_their_node_and_views_are_not():
    seen, x = [], torch.ones(2, requires_grad=True)

    def tell(name, arguments):
        node = operands.running_node()
        seen.append((name, node and operands.operation_of(node[0])))
        return lambda result: None

    with operands.OperandMode(tell):
        x.view(2, 1).log_softmax(0).backward(torch.ones(2, 1))
    assert seen[0] == ("_log_softmax", None)
    assert seen[2] == ("_log_softmax_backward_data", "log_softmax")


@uses("_version")
def test_a_change_in_place_shows_in_an_alias():
    x = torch.ones(2)
    alias = x.detach()
    before = operands.version_of(alias)
    x.add_(1)
    assert operands.version_of(alias) > before


@uses("_raw")
def test_the_constants_that_a_node_saved():
    targets = torch.zeros(2)
    loss = nn.functional.mse_loss(torch.ones(2, requires_grad=True).exp(), targets)
    found = operands.saved_constants(loss.grad_fn)
    assert [one.tolist() for one in found] == [[0, 0]] * saved_tensors.READABLE


@uses("inner", "forward_call")
def test_the_end_of_one_call_is_seen_with_no_hook_on():
    told, model = [], nn.Sequential(nn.Linear(2, 2))
    listener = ModuleListener(lambda module: (listener.stop(), after_forward(told.append)))
    listener.start()
    result = model(torch.ones(2))
    model(torch.ones(2))
    listener.start()
    with pytest.raises(RuntimeError):
        model(torch.ones(3))
    assert len(told) == 2 and told[0] is result and told[1] is None
