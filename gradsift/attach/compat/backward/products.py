"""Lets us compute the two matrix products of a linear layer's backward node in our own way.

A hook cannot replace a node's work, but it can hand the node a tensor subclass as its gradient.
The node still unpacks what it saved, and asks only for the products that the pass needs.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils import _pytree

from gradsift.attach.compat.tensors import has_storage

#: For each kind of node: the slots of the layer's input and weight, and the input's saved shape.
_LINEAR = {
    "AddmmBackward0": (1, 2, "_saved_mat1_sym_sizes"),
    "MmBackward0": (0, 1, "_saved_self_sym_sizes"),
}
_MM, _TRANSPOSE = torch.ops.aten.mm.default, torch.ops.aten.t.default
_SUM = torch.ops.aten.sum.dim_IntList


class Linear(NamedTuple):
    """The node of `input @ weight`, whose gradient has the shape `rows` by `outputs`."""

    rows: int
    inputs: int
    outputs: int
    input_slot: int
    weight_slot: int
    #: How many of those two need a gradient.
    products: int

    @property
    def flops(self) -> int:
        return 2 * self.products * self.rows * self.inputs * self.outputs


def shape_of(node: Any) -> tuple[int, ...] | None:
    """That of the first result of the forward operation behind a node. None if it is nested."""
    first = node._input_metadata[0]
    return None if first.is_nested_tensor else tuple(first.shape)


def normalizes_rows(node: Any) -> bool:
    """For a layer norm or an RMS norm: whether it spans only the last dimension."""
    return len(node._saved_normalized_shape) == 1


def linear_of(node: Any) -> Linear | None:
    """None for any other node, and for one that hands its gradient on as it is."""
    if (kind := _LINEAR.get(node.name())) is None:
        return None
    input_slot, weight_slot, saved_shape = kind
    edges, shape = node.next_functions, shape_of(node)
    products = (edges[input_slot][0] is not None) + (edges[weight_slot][0] is not None)
    if not products or shape is None or 0 in shape:
        return None
    added, number = edges[0] if input_slot else (None, 0)
    if added is not None and len(added._input_metadata[number].shape) > 1:  # It is not a bias.
        return None
    if edges[input_slot][0] is None:  # Then only the weight's shape was saved.
        inputs = node._saved_mat2_sym_sizes[0]
    else:
        inputs = getattr(node, saved_shape)[1]
    return Linear(shape[0], inputs, shape[1], input_slot, weight_slot, products)


class Products(Protocol):
    """The products of one gradient `G` with the tensors that its node saved."""

    def input_gradient(self, weight: Tensor) -> Tensor:
        """`G @ weight`"""

    def weight_gradient(self, inputs: Tensor, *, transposed: bool) -> Tensor:
        """`G.T @ inputs`, or else `inputs.T @ G`."""

    def summands(self) -> Tensor:
        """Rows that have the same sum as `G`'s, which is the gradient of a bias."""


class _Redirected(Tensor):
    """A gradient, or its transpose. For every other operator it is the plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    plain: Tensor
    products: Products
    transposed: bool

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is _TRANSPOSE:
            [own] = args
            return redirected(own.plain.t(), own.products, transposed=not own.transposed)
        if function is _MM and has_storage(args[1]):
            own, other = args
            if own.transposed:
                return own.products.weight_gradient(other, transposed=False)
            return own.products.input_gradient(other)
        if function is _MM and has_storage(args[0]):
            other, own = args
            if own.transposed:
                return own.products.input_gradient(other.t()).t()
            return own.products.weight_gradient(other.t(), transposed=True)
        if function is _SUM and not args[0].transposed and args[1] == [0]:
            return function(args[0].products.summands(), *args[1:], **(kwargs or {}))
        args, kwargs = _pytree.tree_map_only(cls, lambda own: own.plain, (args, kwargs or {}))
        return function(*args, **kwargs)

    # The user's hook on the node gets this tensor too, and torch refuses these for a subclass.

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain.numpy(force=force)

    def tolist(self) -> Any:
        return self.plain.tolist()


def redirected(gradient: Tensor, products: Products, *, transposed: bool = False) -> Tensor:
    """The same gradient, for a pre-hook to return. Its matrix products go to `products`."""
    own = Tensor._make_subclass(_Redirected, gradient)
    own.plain, own.products, own.transposed = gradient, products, transposed
    return own
