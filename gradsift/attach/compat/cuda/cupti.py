"""Detaches CUPTI, NVIDIA's tracing library, after torch's profiler has used it.

Left attached, it slows every later kernel launch. Kineto, which drives it, detaches it when a trace
ends if `TEARDOWN_CUPTI` is 1. It does so on another thread, during the next CUDA call, and a trace
that starts before then can crash. So only one last, empty trace ends with that setting.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

import torch

_TEARDOWN = "TEARDOWN_CUPTI"
# Before this, detaching crashes a program that uses CUDA graphs.
_SAFE_FROM = (12, 6)
# Nsight's tools load themselves through this, and CUPTI serves only one client.
_INJECTED = "CUDA_INJECTION64_PATH"
_CALLS, _PAUSE_S = 25, 0.01


def why_not_to_attach() -> str | None:
    if _INJECTED in os.environ:
        return "another tool, such as Nsight, is tracing CUDA"
    version = torch.version.cuda
    if version and _TEARDOWN not in os.environ and _release(version) < _SAFE_FROM:
        return (
            f"under CUDA {version}, tracing them would slow down the rest of the run. To trace "
            f"them even so, set {_TEARDOWN}=0"
        )
    return None


@contextlib.contextmanager
def teardown(*, on: bool) -> Iterator[None]:
    """A trace that starts with it on can attach CUPTI again, and one that ends so detaches it."""
    before = os.environ.get(_TEARDOWN)
    os.environ[_TEARDOWN] = "1" if on and before != "0" else "0"
    try:
        yield
    finally:
        del os.environ[_TEARDOWN]
        if before is not None:
            os.environ[_TEARDOWN] = before


def detach() -> None:
    if not torch.version.cuda or os.environ.get(_TEARDOWN) == "0":  # ROCm has no CUPTI.
        return
    with teardown(on=True):
        with torch.autograd.profiler.profile(use_kineto=True, use_device="cuda"):
            pass
        # Nothing tells when it is done, and a process that exits before then can hang.
        for _ in range(_CALLS):
            time.sleep(_PAUSE_S)
            torch.cuda.synchronize()


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
