import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsift
from gradsift import advisor
from gradsift.advisor.cost.memory import freed_bytes
from gradsift.profiler.watches import units
from gradsift.store import locate, read_run
from tests import zoo
from tests.diagnosis.loops import batch, loss_of, network, trained


@pytest.mark.parametrize("piece", [1 << 22, 100])
def test_the_table_equals_float64(piece, monkeypatch):
    monkeypatch.setattr(units, "_PIECE", piece)
    model = network(nn.ReLU(inplace=True))
    model[2].bias.data[:10] = -50
    (x, y), expected = batch(), []
    value = x.double()
    for layer in copy.deepcopy(model).double().requires_grad_(False):
        value = layer(value)
        zeros = value.numpy() == 0
        dead = zeros.all(axis=0).mean() if value.shape[1] > 3 else np.nan
        expected.append(
            [value.mean(), value.std(correction=0), value.abs().max(), zeros.mean(), dead]
        )
    trained(
        model, 1, lambda m, optimizer, _: (F.cross_entropy(m(x), y).backward(), optimizer.step())
    )
    table = gradsift.load().frame("activations").query("layer != ''")
    assert list(table) == [
        *["step", "layer", "mean", "std", "abs_max", "zero_share", "dead_share", "saved_bytes"]
    ]
    np.testing.assert_allclose(table.iloc[:, 2:7], expected, rtol=1e-5, atol=1e-7)
    assert table.dead_share.max() >= 0.25


def saved_bytes(model, loss):
    """What autograd's own hooks are given, without the weights."""
    weights, seen = {one.untyped_storage().data_ptr() for one in model.state_dict().values()}, {}

    def pack(tensor):
        seen[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        kept = loss(model)
    assert kept.requires_grad
    return sum(size for address, size in seen.items() if address not in weights)


@pytest.mark.parametrize("name", ["resnet", "pre_ln"])
def test_saved_bytes_and_what_freezing_frees_equal_autograds_own_count(name, policy):
    case, model, optimizer = zoo.start(name)
    with gradsift.profile(model, optimizer):
        zoo.train(case, model, optimizer, 3)
    data, whole = read_run(locate(None)), saved_bytes(model, case.loss)
    memory = advisor.report(data).memory
    assert memory.saved == pytest.approx(whole, rel=0.01)
    assert memory.optimizers == pytest.approx(2 * memory.weights, rel=0.02)
    held = memory.peak - memory.weights - memory.optimizers
    assert max(memory.saved, memory.gradients) <= held < memory.saved + memory.gradients
    assert gradsift.load().frame("activations").saved_bytes.sum() > 0.9 * whole

    last = max(n for n, layer in enumerate(data.model.layers) if layer.startswith("blocks.0"))
    layers = list(data.model.layers[: last + 1])
    freeze = policy({"kind": "freeze", "layers": layers, "clear_flags": True})
    for layer in layers:
        model.get_submodule(layer).requires_grad_(False)
    assert freed_bytes(data, freeze) == pytest.approx(
        whole - saved_bytes(model, case.loss), rel=0.1
    )


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: F.relu(x - 99 * (torch.arange(40) > 2)), "dead_units"),
        (lambda x: F.relu(x - 99 * (torch.arange(40) > 19)), None),
        (lambda x: (900 * x).tanh(), "saturated_units"),
        (torch.sigmoid, None),
    ],
)
def test_dead_and_saturated_units_are_laid_at_the_layer_before(function, kind):
    found = trained(network(Applied(function)), 16)
    assert [(one.kind, one.layers) for one in found] == ([(kind, ("2",))] if kind else [])


def test_a_confident_last_sigmoid_is_not_saturated_units():
    def take(model, optimizer, step):
        x, _ = batch()
        optimizer.zero_grad()
        output = (200 * model(x)).sigmoid()
        F.mse_loss(output, output.detach().round()).backward()
        optimizer.step()

    assert "saturated_units" not in [one.kind for one in trained(network(), 16, take)]


def test_growth_with_depth_names_the_layer_where_it_is_steepest():
    model = network(nn.Tanh(), nn.Linear(40, 40))
    model[4].weight.data *= 3e4
    first = trained(model, 16)[0]
    assert (first.kind, first.layers, first.first_step) == ("growing_activations", ("4",), 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_only_float16_has_a_limit_to_come_near(dtype):
    def take(model, optimizer, step):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()

    model = network(Applied(lambda x: x * (torch.arange(40) > 0)))
    model[2].bias.data[0] = 30_000
    found = [(one.kind, one.layers) for one in trained(model, 2, take)]
    assert found == [
        ("near_fp16_limit" if dtype == torch.float16 else "growing_activations", ("2",))
    ]
