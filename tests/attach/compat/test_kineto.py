"""What gradsift assumes of the private parts of torch's profiler."""

import ctypes
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from gradsift.attach.compat import kineto
from tests.attach.compat.naming import uses


def backward_events(output):
    loss = output.sum()
    profiler = kineto.start_profiler(on_cuda=False)
    try:
        loss.backward()
    finally:
        profiler.__exit__(None, None, None)
    return {event.name: event for event in kineto.profiler_events(profiler)}


@uses("kineto_results", "autograd::engine::evaluate_function")
def test_raw_events_have_their_node_and_arguments():
    output = torch.ones(2, 3) @ torch.ones(3, 5, requires_grad=True)
    events = backward_events(output)
    node, product = events[f"{kineto.NODE_PREFIX}MmBackward0"], events["aten::mm"]
    assert node.sequence == output.grad_fn._sequence_nr()
    assert node.start_ns <= product.start_ns <= product.end_ns <= node.end_ns
    assert (product.on_host, product.launched_by, product.thread) == (True, 0, node.thread)
    assert product.shapes == [[3, 2], [2, 5]]
    assert product.dtypes == [torch.float32] * 2


@uses("experimental_event_tree")
def test_a_convolutions_event_has_its_arguments_strides():
    x = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    weight = torch.ones(6, 3, 2, 2, requires_grad=True)
    event = backward_events(F.conv2d(x, weight))["aten::convolution_backward"]
    assert event.strides[1:3] == [list(x.stride()), list(weight.stride())]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_a_type_has_its_name(dtype):
    events = backward_events(torch.ones(2, dtype=dtype, requires_grad=True).tanh())
    assert events["aten::tanh_backward"].dtypes[0] == dtype


@uses("_softmax_backward_data", "_log_softmax_backward_data", "_scaled_dot_product *_backward")
def test_the_private_operators_that_are_counted_have_their_names():
    x = torch.ones(1, 1, 2, 8, requires_grad=True)
    events = backward_events(F.scaled_dot_product_attention(x, x, x).softmax(0).log_softmax(0))
    assert {f"aten::{kineto.SOFTMAX_BACKWARD}", f"aten::{kineto.LOG_SOFTMAX_BACKWARD}"} <= {*events}
    assert any(kineto.is_attention_backward(name.removeprefix("aten::")) for name in events)


@uses("_profiler_enabled", "_is_profiler_enabled")
def test_a_recording_profiler_shows():
    assert not kineto.other_profiler_in_use()
    with torch.autograd.profiler.profile():
        assert torch.autograd._profiler_enabled() and torch.autograd.profiler._is_profiler_enabled
        assert kineto.other_profiler_in_use()


@uses("KinetoStepTracker._step_dict")
def test_a_scheduled_profiler_shows_while_it_waits():
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=9, warmup=1, active=1)):
        assert kineto.other_profiler_in_use()
    assert not kineto.other_profiler_in_use()


@pytest.mark.skipif(sys.platform != "linux", reason="The symbols are those of the Linux build.")
@pytest.mark.parametrize(
    "symbol",
    ["_ZN9libkineto12ConfigLoader8instanceEv", "_ZN9libkineto12ConfigLoader10stopThreadEv"],
)
def test_kinetos_polling_thread_can_be_stopped(symbol):
    assert hasattr(ctypes.PyDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")), symbol)
