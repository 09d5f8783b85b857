"""The names of autograd's nodes, which torch generates and does not promise to keep."""

from __future__ import annotations

import functools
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
#: Our own name for a recurrent call whose nodes are taken as one.
FOLDED = "FoldedRnnBackward"
RELU = "ReluBackward0"
#: The ranges of the functions that saturate. Like a ReLU's, their nodes save only the result.
BOUNDED = {"TanhBackward0": (-1.0, 1.0), "SigmoidBackward0": (0.0, 1.0)}
#: For a node that takes logits: its loss, and the node and name of the function that it applies.
TAKES_LOGITS = {
    "LogSoftmaxBackward0": ("cross_entropy or log_softmax", "SoftmaxBackward0", "softmax"),
    "BinaryCrossEntropyWithLogitsBackward0": (
        "binary_cross_entropy_with_logits",
        "SigmoidBackward0",
        "sigmoid",
    ),
}

_REARRANGES = re.compile(
    r"(T|Transpose|Permute|View|UnsafeView|Reshape\w*|Clone|ToCopy|Slice|Select|(S|Uns)queeze|Alias)"
    r"Backward"
)
_HEAVY = re.compile(
    r"(Addmm|Mm|Bmm|Baddbmm|Matmul|Mv|Addmv|Linear|Trilinear)Backward|.*(Convolution|Attention|Rnn)"
)
_LINEAR = re.compile(
    r"(Addmm|Mm|Bmm|Convolution|T|Transpose|Permute|View|UnsafeView|Reshape\w*|Expand|Clone|ToCopy"
    r"|Mul|NativeDropout)Backward"
)
_RESHAPES = re.compile(r"(View|UnsafeView|ReshapeAlias)Backward0")
_POINTWISE = re.compile(
    r"(Add|Sub|Mul|Div|Neg|Pow|Rsqrt|Gelu|Silu|Relu|Tanh|Sigmoid|NativeDropout|ToCopy|Clone|Alias"
    r"|Slice)Backward\d|(Mean|Sum)Backward1"
)
_ROW_NORM = re.compile(r"(NativeLayerNorm|FusedRmsNorm)Backward0")
_KEEPS_FACTOR = re.compile(r"(Add|Sub|Mul|Div|Neg|Sum|Mean|ToCopy|Stack|View|Squeeze)Backward")


@functools.cache
def is_heavy(name: str) -> bool:
    """Whether it is a matrix product, a convolution, attention or a fused recurrent layer."""
    return _HEAVY.match(name) is not None


def is_linear(name: str) -> bool:
    """Whether it can be part of a linear layer, with its reshaping, casts and dropout."""
    return _LINEAR.match(name) is not None


def only_rearranges(name: str) -> bool:
    """Whether its result holds its input's values, or some of them."""
    return _REARRANGES.match(name) is not None


def only_reshapes(name: str) -> bool:
    """Whether its result holds all of its input's values, in their order."""
    return _RESHAPES.fullmatch(name) is not None


def is_pointwise(name: str) -> bool:
    """Whether it mixes elements only along the dimensions in which it changes the shape."""
    return _POINTWISE.fullmatch(name) is not None


def is_row_norm(name: str) -> bool:
    """Whether it is a layer norm or an RMS norm."""
    return _ROW_NORM.fullmatch(name) is not None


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
