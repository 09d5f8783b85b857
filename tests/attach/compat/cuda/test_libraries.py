"""What gradsift asks of CUPTI and cuDNN. `tests/devices/test_cuda.py` has what they answer."""

import os
import types

import pytest
import torch
from torch import nn

from gradsift.attach.compat.cuda import cudnn, cupti
from gradsift.attach.compat.recurrent import Recurrence
from gradsift.attach.device.backends import Streamed
from tests.attach.compat.naming import uses


@pytest.fixture
def cuda(monkeypatch):
    """Lists the traces that end and the CUDA calls, each with the setting that it saw."""
    seen = []

    class Trace:
        def __init__(self, **_): ...
        def __enter__(self): ...
        def __exit__(self, *_):
            seen.append(("trace", os.environ["TEARDOWN_CUPTI"]))

    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.autograd.profiler, "profile", Trace)
    monkeypatch.setattr(
        torch.cuda, "synchronize", lambda: seen.append(("call", os.environ["TEARDOWN_CUPTI"]))
    )
    monkeypatch.setattr(cupti, "_PAUSE_S", 0)
    return seen


def test_cupti_is_detached_by_a_last_trace_and_the_setting_does_not_stay(cuda):
    cupti.detach()
    assert cuda[0] == ("trace", "1") and set(cuda[1:]) == {("call", "1")}
    assert "TEARDOWN_CUPTI" not in os.environ


def test_a_user_who_keeps_cupti_attached_is_obeyed(cuda, monkeypatch):
    monkeypatch.setenv("TEARDOWN_CUPTI", "0")
    with cupti.teardown(on=True):
        assert os.environ["TEARDOWN_CUPTI"] == "0"
    cupti.detach()
    assert (cuda, os.environ["TEARDOWN_CUPTI"]) == ([], "0")


@pytest.mark.parametrize(
    ("version", "variables", "why"),
    [
        ("12.10", {}, None),
        ("12.4", {}, "under CUDA 12.4"),
        ("12.4", {"TEARDOWN_CUPTI": "0"}, None),
        ("13.0", {"CUDA_INJECTION64_PATH": "tool.so"}, "another tool"),
    ],
)
def test_cupti_is_attached_only_where_that_is_harmless(version, variables, why, cuda, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", version)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    found = cupti.why_not_to_attach()
    assert found is None if why is None else found.startswith(why)


@uses("_cudnn_rnn_flatten_weight", "_use_cudnn_rnn_flatten_weight")
def test_one_layer_of_a_stack_is_flattened_as_a_module_of_one_layer_would_be(monkeypatch):
    names = [one.name for one in torch.ops.aten._cudnn_rnn_flatten_weight.default._schema.arguments]
    calls = []
    assert torch._use_cudnn_rnn_flatten_weight() in (True, False)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    monkeypatch.setattr(cudnn.rnn, "get_cudnn_mode", str)
    monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: True)
    monkeypatch.setattr(
        torch,
        "_cudnn_rnn_flatten_weight",
        lambda *args, **kwargs: calls.append(dict(zip(names, args, strict=False)) | kwargs),
    )
    layer = nn.GRU(3, 5, bidirectional=True)
    tensors = [torch.ones(7, 2, 3), torch.zeros(2, 2, 5), *layer.parameters()]
    stack = Recurrence(torch.gru, tensors[0], [], [], True, 2, 0.0, True, True, False)
    packed = cudnn.with_own_buffer(stack.one_layer().on(tensors))
    with monkeypatch.context() as patch:
        patch.setattr(nn.Parameter, "is_cuda", True)
        patch.setattr(torch.cuda, "device_of", lambda _: torch.no_grad())
        layer.flatten_parameters()
    (copies, *ours), (weights, *torchs) = ([call[name] for name in names] for call in calls)
    assert ours == torchs
    assert {*map(id, copies)} == {*map(id, packed.weights)}.difference(map(id, weights))
    torch.testing.assert_close(packed.native(), layer(tensors[0]))


def test_an_event_of_a_split_model_follows_every_device_and_holds_none_up(monkeypatch):
    class Stream:
        def __init__(self, device):
            self.device, self.follows = device, []

        def wait_stream(self, other):
            self.follows.append(other)

    class Event:
        def __init__(self, enable_timing): ...
        def record(self, stream):
            self.stream = stream

    devices = [torch.device("cuda", index) for index in range(3)]
    current = {device: Stream(device) for device in devices}
    properties = types.SimpleNamespace(name="A card")
    fakes = {"Stream": Stream, "Event": Event, "current_stream": current.get}
    for name, fake in (fakes | {"get_device_properties": lambda _: properties}).items():
        monkeypatch.setattr(torch.cuda, name, fake)
    backend = Streamed(devices[0])
    assert backend.record_event([]).stream is current[devices[0]]
    stream = backend.record_event(devices[1:]).stream
    assert (stream.device, stream.follows) == (devices[0], list(current.values()))
    assert not any(one.follows for one in current.values())


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_torch_has_the_functions_of_the_device_interface(kind):
    assert [name for name in Streamed.NEEDS if not hasattr(getattr(torch, kind), name)] == []
    assert callable(torch.mps.recommended_max_memory) and callable(
        torch.mps.current_allocated_memory
    )
