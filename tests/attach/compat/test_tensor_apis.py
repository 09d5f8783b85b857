"""What gradsift assumes of the private parts of tensors, and of ATen's operators."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from gradsift.attach.compat import tensors
from tests.attach.compat.naming import uses


@uses("_base")
def test_a_view_has_its_base():
    x = torch.ones(4)
    assert tensors.view_base(x.view(2, 2)) is x and tensors.view_base(x) is None


@uses("_pytree.tree_leaves")
def test_tensors_are_found_in_any_nesting():
    x = torch.ones(1, requires_grad=True)
    nested = {"a": (x, None), "b": [3]}
    assert [one is x for one in tensors.tensors_in(nested)] == [True]


@uses("_subclasses.fake_tensor.FakeTensor")
def test_meta_and_fake_tensors_have_no_data():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    given = [torch.ones(1), torch.ones(1, device="meta"), fake]
    assert [*map(tensors.has_no_data, given)] == [False, True, True]


@uses("_foreach_norm")
def test_many_norms_in_a_wider_type():
    parts = [torch.tensor([3.0, 4.0]), torch.ones(4)]
    found = torch.stack(tensors.foreach_norm(parts, torch.float64))
    assert (found.tolist(), found.dtype) == ([5, 2], torch.float64)


@uses("_are_functorch_transforms_active")
def test_no_tensor_is_plain_under_torch_func():
    x, seen = torch.ones(()), []
    torch.func.grad(lambda y: seen.append(tensors.is_plain(x)) or y.sin())(x)
    assert (seen, tensors.is_plain(x)) == ([False], True)


@pytest.mark.parametrize("name", ["sigmoid_backward", "tanh_backward"])
def test_a_slope_is_taken_from_the_output(name):
    x, gradient, found = torch.randn(3, requires_grad=True), torch.randn(3), torch.empty(3)
    y = getattr(x, name.removesuffix("_backward"))()
    getattr(tensors, name)(gradient, y.detach(), grad_input=found)
    torch.testing.assert_close(found, torch.autograd.grad(y, x, gradient)[0])


@uses("convolution_backward")
def test_a_convolutions_gradients_can_be_had_apart():
    x, weight = torch.randn(1, 2, 5), torch.randn(3, 2, 2, requires_grad=True)
    y = F.conv1d(x, weight)
    options = (None, [1], [0], [1], False, [0], 1, [False, True, False])
    to_x, to_weight, _ = tensors.convolution_backward(y, x, weight, *options)
    assert to_x is None
    torch.testing.assert_close(to_weight, torch.autograd.grad(y, weight, y)[0])


@uses("_linear_pointwise")
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednns_product_takes_any_layout_and_can_be_turned_off(monkeypatch):
    monkeypatch.setattr(tensors, "_ONEDNN_PAYS", True)
    monkeypatch.setattr(tensors, "_LARGE_PRODUCT", 0)

    def layouts(m, n):
        return torch.randn(m, n), torch.randn(n, m).T, torch.randn(m, 2 * n)[:, ::2]

    for m, k, n in itertools.product([1, 5], repeat=3):
        for a, b in itertools.product(layouts(m, k), layouts(k, n)):
            torch.testing.assert_close(tensors.product(a, b), (a.double() @ b.double()).float())
    for enabled in (True, False):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
        with FlopCounterMode(display=False) as counter:
            tensors.product(a, b)
        assert counter.get_total_flops() == (0 if enabled else 2 * 5**3)  # It counts only `mm`.
