"""Private APIs of tensors, and the ATen operators that have no public function."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree

#: Each writes a gradient times the function's slope to `grad_input`, given the function's output.
sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
tanh_backward = torch.ops.aten.tanh_backward.grad_input
#: Its last argument says which of the input's, the weight's and the bias's gradients to compute.
convolution_backward = torch.ops.aten.convolution_backward

# MKL leaves AVX-512 unused on AMD's processors, where oneDNN is then over twice as fast.
_ONEDNN_PAYS = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
# Multiply-adds. A call of oneDNN costs about 15 µs more than MKL's, and a new shape 500 µs.
_LARGE_PRODUCT = 1 << 23


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, outside autograd, by oneDNN where that is faster."""
    large = a.is_cpu and a.dtype == torch.float32 and len(a) * b.numel() >= _LARGE_PRODUCT
    if not (large and _ONEDNN_PAYS and torch.backends.mkldnn.enabled):
        return a @ b
    found: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.contiguous().T, None, "none", [], "")
    return found


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        return iter((value,))
    return (leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, Tensor))


def has_no_data(tensor: Tensor) -> bool:
    """Whether it has a shape alone, as on the meta device or under `FakeTensorMode`."""
    return tensor.is_meta or type(tensor) is FakeTensor


def unnested(tensor: Tensor) -> Tensor:
    """A nested tensor's elements as an ordinary tensor. Any other is returned as it is."""
    if not tensor.is_nested:
        return tensor
    return tensor.detach().contiguous().values()


def foreach_norm(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Many L2 norms in one call. The tensors share a device."""
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary real tensor, outside every `torch.func` transform."""
    ordinary = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_complex()
    return ordinary and not torch._C._are_functorch_transforms_active()


def has_storage(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor, whose bytes can be counted."""
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return dense and not tensor.is_nested
