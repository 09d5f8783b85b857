"""The ways in which a GRU's passes are computed, which depend on its shape and its layout."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gradsift.attach.compat.recurrent import Recurrence
from gradsift.highway import gru_forward, recurrent
from gradsift.records import Level


def call_of(layer, x, first):
    options = (layer.bias, layer.num_layers, 0.0, True, layer.bidirectional, layer.batch_first)
    return Recurrence(torch.gru, x, [first], list(layer.parameters()), *options)


def ours(call, k=None, gamma=0.0):
    return recurrent.run(call, recurrent.MutableLevel(Level(k, gamma)))


@given(
    length=st.integers(1, 12),
    batch=st.sampled_from([1, 2, 3, 16, 33]),
    inputs=st.sampled_from([1, 7, 32]),
    size=st.sampled_from([1, 5, 16, 48, 67]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    flags=st.tuples(*[st.booleans()] * 4),
    layers=st.integers(1, 2),
    layout=st.sampled_from(["plain", "unaligned", "transposed", "expanded"]),
)
def test_the_forward_pass_rounds_as_torchs_own(
    length, batch, inputs, size, dtype, flags, layers, layout
):
    bias, batch_first, bidirectional, trained = flags
    layer = nn.GRU(inputs, size, layers, bias, batch_first, bidirectional=bidirectional).to(dtype)
    layer.requires_grad_(trained)
    steps = (batch, length) if batch_first else (length, batch)
    x = torch.randn(*steps, inputs, dtype=dtype, requires_grad=True)
    first = torch.randn(layers * (1 + bidirectional), batch, size, dtype=dtype)
    first = {
        "plain": first,
        "unaligned": torch.cat([first.flatten()[:1], first.flatten()])[1:].view_as(first),
        "transposed": first.mT.contiguous().mT,
        "expanded": first[:, :1].expand_as(first),
    }[layout]
    call = call_of(layer, x, first)
    found = [ours(call)]
    with mock.patch.object(gru_forward, "_NARROW", 0):
        assert gru_forward.covers(call) or layout in ("transposed", "expanded")
        found.append(ours(call))
    torch.testing.assert_close(found, [layer(x, first)] * 2, rtol=0, atol=0, check_stride=True)


def test_and_so_it_does_when_threads_share_a_step():
    layer, x, first = nn.GRU(3, 37), torch.randn(2, 1001, 3), torch.randn(1, 1001, 37)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        found, expected = ours(call_of(layer, x, first)), layer(x, first)
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kept", [True, False], ids=["gates kept", "gates recomputed"])
@pytest.mark.parametrize(("k", "gamma"), [(None, 0.0), (70, 0.2)])
def test_a_large_layer_has_the_float64_gradient_in_each_backward_pass(monkeypatch, kept, k, gamma):
    """Its products are large enough for oneDNN, and its last span is a short one."""
    monkeypatch.setattr("gradsift.highway.spans._CPU_SPAN", 1 << 16)
    monkeypatch.setattr(gru_forward, "covers", lambda call: kept)
    torch.manual_seed(0)
    layer = nn.GRU(48, 64, batch_first=True, bidirectional=True)
    x, first = torch.randn(16, 70, 48, requires_grad=True), torch.randn(2, 16, 64)
    leaves, seed = [x, first.requires_grad_(), *layer.parameters()], torch.randn(16, 70, 128)
    call = call_of(layer, x, first)
    wide = call.on([tensor.double() for tensor in call.tensors()])
    expected = torch.autograd.grad(wide.native()[0], leaves, seed.double())
    output = ours(call, k, gamma)[0]
    for _ in range(2):
        found = torch.autograd.grad(output, leaves, seed, retain_graph=True)
        for one, true in zip(found, expected, strict=True):
            assert (one - true).norm() < 2e-6 * true.norm()


def test_it_saves_less_for_the_backward_pass_than_torch_does():
    call = call_of(nn.GRU(8, 8), torch.randn(100, 32, 8), torch.zeros(1, 32, 8))

    def saved(forward):
        tensors = []
        with torch.autograd.graph.saved_tensors_hooks(tensors.append, lambda _: None):
            forward(call)
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
        return sum(storage.nbytes() for storage in storages.values())

    assert saved(ours) < saved(Recurrence.native)
