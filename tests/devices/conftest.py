import dataclasses
import os
import time

import pytest
import torch

SIMULATED = "GRADSIFT_SIMULATED_DEVICE" in os.environ
REAL = [kind for kind in ("cuda", "xpu") if getattr(torch, kind).is_available()]

if SIMULATED:
    from tests.devices import simulated

    simulated.register()
# `test_simulation.py` runs these in a process that has the simulated device.
collect_ignore = [] if SIMULATED else ["test_waits.py", "test_host_bound.py", "test_rows.py"]
collect_ignore += [] if SIMULATED or REAL else ["test_any_accelerator.py"]


@pytest.fixture
def sim(monkeypatch):
    """The simulated device's state. Its made-up time stands in for the host's."""
    from gradsift.attach.device.backends import backend_of

    monkeypatch.setattr(simulated, "state", state := simulated.State())
    monkeypatch.setattr(time, "perf_counter", state.read_clock)
    backend_of.cache_clear()
    return state


@pytest.fixture
def device(request, monkeypatch):
    if SIMULATED:
        request.getfixturevalue("sim")
        yield "sim"
        return
    # So that two runs have the same bits, and products have float32's precision.
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield REAL[0]


@pytest.fixture
def moved(device):
    """Moves a case of the zoo to the device. Its batches get there without a wait."""

    def move(case):
        return dataclasses.replace(
            case,
            build=lambda: case.build().to(device),
            batch=lambda: [one.to(device, non_blocking=True) for one in case.batch()],
        )

    return move
