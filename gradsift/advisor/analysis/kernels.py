"""Each layer's backward kernels, and whether arithmetic or memory limits them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from gradsift.records import Kernel, RunData

Bound = Literal["compute", "bandwidth"]

# FLOPs for each byte at which a typical device's arithmetic and memory are equally busy.
_CPU_BALANCE, _ACCELERATOR_BALANCE = 10, 50


@dataclass(frozen=True)
class LayerKernels:
    """A summary of one layer's backward kernels, for a report."""

    #: None for work outside every module.
    layer: str | None
    total_ms: float
    costliest: str
    #: Over the kernels for which they are known.
    flops: float
    bytes: float
    #: What limits most of the time. None if the work of most of it is unknown.
    bound: Bound | None


def latest_kernels(data: RunData) -> list[Kernel]:
    """The kernels of the latest step that has any."""
    return [kernel for kernel in data.kernels if kernel.step == data.kernels[-1].step]


def bound_of(kernel: Kernel, device: str) -> Bound | None:
    if kernel.flops is None or not kernel.bytes:
        return None
    balance = _CPU_BALANCE if device == "cpu" else _ACCELERATOR_BALANCE
    return "compute" if kernel.flops / kernel.bytes >= balance else "bandwidth"


def summarize_kernels(data: RunData) -> list[LayerKernels]:
    """The costliest layer first."""
    by_layer: dict[str | None, list[Kernel]] = defaultdict(list)
    for kernel in latest_kernels(data):
        by_layer[kernel.layer].append(kernel)
    found = []
    for layer, kernels in by_layer.items():
        ms: dict[Bound | None, float] = defaultdict(float)
        for kernel in kernels:
            ms[bound_of(kernel, data.info.device)] += kernel.total_ms
        found.append(
            LayerKernels(
                layer=layer,
                total_ms=sum(ms.values()),
                costliest=max(kernels, key=lambda kernel: kernel.total_ms).kernel,
                flops=sum(kernel.flops or 0.0 for kernel in kernels),
                bytes=sum(kernel.bytes or 0.0 for kernel in kernels),
                bound=max(ms, key=ms.__getitem__),
            )
        )
    return sorted(found, key=lambda summary: -summary.total_ms)
