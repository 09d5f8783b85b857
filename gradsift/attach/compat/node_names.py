"""The names of autograd's nodes, which torch generates and does not promise to keep."""

from __future__ import annotations

import re

ADD = "AddBackward0"
#: What `out += x` becomes when `out` is a view. So does `out *= x`, which only a run tells apart.
IN_PLACE = "torch::autograd::CopySlices"
CONVOLUTION = "ConvolutionBackward0"
#: For each kind of node, the slots whose gradients cost one product each, in the order computed.
PRODUCT_SLOTS = {
    "AddmmBackward0": (1, 2),
    "BaddbmmBackward0": (1, 2),
    "MmBackward0": (1, 0),
    "BmmBackward0": (1, 0),
    CONVOLUTION: (0, 1),
}

_HEAVY = re.compile(
    r"(Addmm|Mm|Bmm|Baddbmm|Matmul|Mv|Addmv|Linear|Trilinear)Backward|.*(Convolution|Attention|Rnn)"
)
_LINEAR = re.compile(
    r"(Addmm|Mm|Bmm|Convolution|T|Transpose|Permute|View|UnsafeView|Reshape\w*|Expand|Clone|ToCopy"
    r"|Mul|NativeDropout)Backward"
)
_KEEPS_FACTOR = re.compile(r"(Add|Sub|Mul|Div|Neg|Sum|Mean|ToCopy|Stack|View|Squeeze)Backward")


def is_heavy(name: str) -> bool:
    """Whether it is a matrix product, a convolution, attention or a fused recurrent layer."""
    return _HEAVY.match(name) is not None


def is_linear(name: str) -> bool:
    """Whether it can be part of a linear layer, with its reshaping, casts and dropout."""
    return _LINEAR.match(name) is not None


def keeps_factor(name: str) -> bool:
    """Whether it is arithmetic by which a loop combines or reweights losses that it has scaled."""
    return _KEEPS_FACTOR.match(name) is not None


def is_embedding(name: str) -> bool:
    return name.startswith("Embedding")


def is_reentrant_checkpoint(name: str) -> bool:
    return name.startswith("CheckpointFunction")


def is_module_backward_hook(name: str) -> bool:
    return name.startswith("BackwardHookFunction")


def is_cpp_function(name: str) -> bool:
    """Whether it is a custom autograd function that was written in C++."""
    return "CppNode" in name
