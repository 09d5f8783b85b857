"""The arithmetic and the memory traffic of an operator, from its arguments' shapes. Pure."""

from __future__ import annotations

import functools
import math

from gradsift.attach.compat.kineto import (
    LOG_SOFTMAX_BACKWARD,
    SOFTMAX_BACKWARD,
    Event,
    is_attention_backward,
)

_MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
# Operators with a few operations for each element, that write as much as their largest argument.
_ELEMENTWISE = {
    "add": 1,
    "add_": 1,
    "sub": 1,
    "mul": 1,
    "mul_": 1,
    "div": 1,
    "neg": 1,
    "threshold_backward": 1,
    "leaky_relu_backward": 2,
    "sigmoid_backward": 3,
    "tanh_backward": 3,
    SOFTMAX_BACKWARD: 4,
    LOG_SOFTMAX_BACKWARD: 4,
    "silu_backward": 8,
    "gelu_backward": 12,
    "native_dropout_backward": 2,
    "native_layer_norm_backward": 12,
    "native_group_norm_backward": 12,
    "native_batch_norm_backward": 12,
    "cudnn_batch_norm_backward": 12,
}


@functools.cache
def is_counted(operator: str) -> bool:
    """Whether `work` knows this kind of operator."""
    name = operator.removeprefix("aten::")
    known = {*_MATRIX_PRODUCTS, *_ELEMENTWISE, "convolution_backward", "sum", "copy_"}
    return name in known or is_attention_backward(name)


def work(event: Event) -> tuple[float, float] | None:
    """FLOPs, and the bytes of reading each argument and writing each result once."""
    if not event.dtypes:
        return None
    name, shapes = event.name.removeprefix("aten::"), event.shapes
    tensors = [(math.prod(s), d.itemsize) for s, d in zip(shapes, event.dtypes, strict=False) if d]
    if not tensors:
        return None
    read, element = sum(count * size for count, size in tensors), tensors[0][1]
    largest = max(count for count, _ in tensors)
    if name in _MATRIX_PRODUCTS:
        left, right = shapes[_MATRIX_PRODUCTS[name] :][:2]
        result = math.prod(left[:-1]) * right[-1]
        return 2 * result * left[-1], read + result * element
    if name == "convolution_backward":
        output, image, weight = map(math.prod, shapes[:3])
        transposed, (to_image, to_weight, _) = event.scalars[7], event.scalars[10]
        each = 2 * (image if transposed else output) * math.prod(shapes[2][1:])
        return each * (to_image + to_weight), read + (
            to_image * image + to_weight * weight
        ) * element
    if is_attention_backward(name):
        # Five products: the scores again, and the gradients of scores, queries, keys and values.
        written = sum(map(math.prod, shapes[1:4])) * element
        return 10 * math.prod(shapes[1]) * shapes[2][-2], read + written
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name] * largest, read + largest * element
    if name == "sum":
        return largest, read
    return (0, read) if name == "copy_" else None
