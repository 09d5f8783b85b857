"""The private APIs with which the `rows` rule takes over a linear layer's backward products."""

import pytest
import torch
import torch.nn.functional as F

from gradsift.attach.compat import node_names
from gradsift.attach.compat.backward import products
from tests.attach.compat.naming import uses


def result(bias, input_trains=True, weight_trains=True):
    x = torch.ones(6, 3, requires_grad=input_trains)
    weight = torch.ones(4, 3, requires_grad=weight_trains)
    return F.linear(x, weight, torch.ones(4, requires_grad=True) if bias else None), x, weight


@uses("AddmmBackward0", "MmBackward0", "_saved_mat1_sym_sizes", "_saved_self_sym_sizes")
@pytest.mark.parametrize("bias", [False, True])
def test_a_node_shows_its_shapes(bias):
    assert products.linear_of(result(bias)[0].grad_fn) == (6, 3, 4, bias, bias + 1, 2)
    frozen = products.linear_of(result(bias, weight_trains=False)[0].grad_fn)
    assert frozen == (6, 3, 4, bias, bias + 1, 1)


@uses("_saved_mat2_sym_sizes")
@pytest.mark.parametrize("bias", [False, True])
def test_so_does_that_of_a_first_layer(bias):
    assert products.linear_of(result(bias, input_trains=False)[0].grad_fn).flops == 2 * 6 * 3 * 4


@uses("_make_subclass", "_disabled_torch_function_impl")
@pytest.mark.parametrize("bias", [False, True])
def test_a_node_asks_the_subclass_for_both_products(bias):
    class Marked:
        def input_gradient(self, weight):
            return torch.full((6, 3), 7.0)

        def weight_gradient(self, inputs, *, transposed):
            return torch.full((3, 4) if transposed else (4, 3), 9.0)

        def summands(self):
            return torch.ones(2, 4)

    output, x, weight = result(bias)
    output.grad_fn.register_prehook(lambda got: (products.redirected(got[0], Marked()),))
    output.sum().backward()
    assert (x.grad.unique().tolist(), weight.grad.unique().tolist()) == ([7], [9])


@uses("_saved_normalized_shape")
def test_a_norm_shows_what_it_spans():
    x = torch.ones(2, 3, requires_grad=True)
    nodes = [F.layer_norm(x, shape).grad_fn for shape in ([3], [2, 3])]
    assert node_names.is_row_norm(nodes[0].name())
    assert [*map(products.normalizes_rows, nodes)] == [True, False]
