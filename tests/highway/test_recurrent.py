"""Highway-BP in GRUs and LSTMs."""

import copy
import io
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

import gradsift
from gradsift.highway.scan import Scan
from tests.highway import paths

KINDS = [nn.GRU, nn.LSTM]


@pytest.fixture(autouse=True)
def gates_are_kept(monkeypatch):
    """As they are in a layer of a usual size."""
    monkeypatch.setattr("gradsift.highway.gru_forward._NARROW", 0)


@pytest.fixture
def under(policy):
    """Runs `step`, which calls backward, under a rule or none. Gives its result and gradients."""

    def run(model, step, **rule):
        model.zero_grad()
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        rules = [{"kind": "highway", **rule}] if rule else []
        with gradsift.apply(model, optimizer, policy(*rules)):
            result = step()
            optimizer.step()
        return result, [p.grad for p in model.parameters()]

    return run


def flat(result):
    output, last = result
    return [output, *last] if isinstance(last, tuple) else [output, last]


@given(st.integers(1, 200), st.sampled_from([1, 3, 5000]))
def test_the_scan_solves_the_recurrence(length, width):
    gains = torch.rand(length, width, dtype=torch.float64)
    rows = torch.randn(length + 1, width, dtype=torch.float64)
    expected = rows.clone()
    for step in reversed(range(length)):
        expected[step] += gains[step] * expected[step + 1]
    Scan(rows, gains).run()
    torch.testing.assert_close(rows, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("span", [6, 1 << 18], ids=["in spans", "whole"])
@pytest.mark.parametrize(("k", "gamma"), [(0, 0), (1, 0), (2, 0.3), (2, 1), (5, 0.5)])
def test_the_gradient_is_the_sum_over_paths(under, monkeypatch, kind, span, k, gamma):
    monkeypatch.setattr("gradsift.highway.spans._CPU_SPAN", span)
    torch.manual_seed(0)
    layer, width = kind(2, 3).double(), 3 * (1 + (kind is nn.LSTM))
    x = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    first = torch.randn(width, dtype=torch.float64, requires_grad=True)
    arriving = torch.randn(5, width, dtype=torch.float64)
    arriving[:-1, 3:] = 0  # Only the last cell state can be read.

    def step():
        output, *last = flat(layer(x, first[None].split(3, 1) if width > 3 else first[None]))
        loss = (output[:-1] * arriving[:-1, :3]).sum() + torch.cat(last, 1)[0] @ arriving[-1]
        loss.backward()

    _, found = under(layer, step, k=k, gamma=gamma)
    expected = paths.through_time(list(layer.parameters()), x, first, arriving, k, gamma)
    torch.testing.assert_close((*found, x.grad, first.grad), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_gamma_one_is_backprop_through_the_last_k_steps(under, kind):
    layer, x = kind(2, 3).double(), torch.randn(12, 4, 2, dtype=torch.float64)
    _, found = under(layer, lambda: layer(x)[0][-1].sum().backward(), k=3, gamma=1)
    with torch.no_grad():
        _, state = layer(x[:-4])
    expected = torch.autograd.grad(layer(x[-4:], state)[0][-1].sum(), layer.parameters())
    torch.testing.assert_close(found, list(expected), rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False, "batch_first": True},
        {"num_layers": 3, "dropout": 0.4, "batch_first": True},
        {"num_layers": 2, "dropout": 0.4, "bidirectional": True},
    ],
    ids=str,
)
def test_forward_values_are_torchs_own_and_so_is_the_gradient_at_full_depth(
    under, kind, dtype, options
):
    layer = kind(6, 5, **options).to(dtype)
    x = torch.randn(11, 11, 6, dtype=dtype, requires_grad=True)
    shape = (layer.num_layers * (1 + layer.bidirectional), 11, 5)
    first = [torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(2)]

    def step():
        x.grad = first[0].grad = first[1].grad = None
        results = flat(layer(x, first if kind is nn.LSTM else first[0]))
        # Dropout must have drawn as much as it does without the rule.
        sum((result * torch.randn_like(result)).sum() for result in results).backward()
        return results, [x.grad, *(state.grad for state in first)]

    (values, below), weights = under(layer, step)
    for rule in ({"k": "exact"}, {"k": 11, "gamma": 0.2}, {"k": 10**9}):
        (ours, ours_below), found = under(layer, step, **rule)
        assert list(gradsift.load().frame("skips").rule) == ["highway"]
        torch.testing.assert_close(ours, values, rtol=0, atol=0, check_stride=True)
        close = {"rtol": 0, "atol": 1e-12 if dtype is torch.float64 else 5e-5}
        torch.testing.assert_close([*found, *ours_below], [*weights, *below], **close)


@pytest.mark.parametrize("kind", KINDS)
def test_autocast(under, kind, monkeypatch):
    # Not every processor has oneDNN's bfloat16 LSTM.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    model = nn.Sequential(nn.Linear(4, 8), kind(8, 8, 2))
    x = torch.randn(9, 3, 4)

    def step():
        with torch.autocast("cpu"):
            output = model(x)[0]
            # A plain use of the weights, in the same region.
            extra = nn.functional.linear(output, model[1].weight_hh_l0)
        (output.float().sum() + extra.float().square().sum()).backward()
        return output

    expected, true = under(model, step)
    output, found = under(model, step, k="exact")
    torch.testing.assert_close(output, expected, rtol=0, atol=0)
    for one, other in zip(found, true, strict=True):
        assert paths.agreement([one], [other])[1] < 0.03


class Tagger(nn.Module):
    """A linear layer and then a recurrent one, which is called through `call`."""

    def __init__(self, layer, call):
        super().__init__()
        self.embed, self.rnn, self.call = nn.Linear(4, 4), layer, call
        self.double()

    def step(self):
        self.call(self.rnn, self.embed(torch.randn(6, 3, 4).double())).square().sum().backward()


def _packed(layer, x):
    return layer(rnn.pack_padded_sequence(x, [6, 4, 1]))[0].data


def _penalty(layer, x):
    return torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)[0]


def _carried(layer, x):
    return layer(x[3:], layer(x[:3])[1])[0]


@pytest.mark.parametrize(
    ("layer", "call"),
    [
        (lambda: nn.GRU(4, 5), lambda layer, x: layer(x)[0].relu_()),
        (lambda: nn.GRU(4, 5), lambda layer, x: layer(x)[1]),
        (lambda: nn.LSTM(4, 5), lambda layer, x: layer(input=x[:1], hx=None)[1][1]),
        (lambda: nn.GRU(4, 5), _penalty),
        (lambda: nn.LSTM(4, 5), _carried),
        (lambda: nn.GRU(4, 5).requires_grad_(False), lambda layer, x: layer(x)[0]),
        (lambda: nn.GRU(4, 5, 2, dropout=0.5).eval(), lambda layer, x: layer(x.detach())[0]),
        (lambda: parametrizations.weight_norm(nn.GRU(4, 5), "weight_hh_l0"), _carried),
        (lambda: nn.GRU(4, 5), lambda layer, x: checkpoint(layer, x, use_reentrant=False)[0]),
        (lambda: nn.GRU(4, 5), lambda layer, x: checkpoint(layer, x, use_reentrant=True)[0]),
    ],
)
def test_other_ways_to_use_the_layer(under, layer, call):
    model = Tagger(layer(), call)
    expected = under(model, model.step)
    torch.testing.assert_close(under(model, model.step, k="exact"), expected, rtol=0, atol=1e-12)
    assert list(gradsift.load().frame("skips").layer) == ["rnn"]


@pytest.mark.parametrize(
    ("layer", "call", "why"),
    [
        (lambda: nn.GRU(4, 5), _packed, "packed sequence"),
        (lambda: nn.LSTM(4, 5, proj_size=2), _carried, "projection"),
        (lambda: nn.GRU(4, 5), lambda layer, x: layer.forward(x)[0], "bypasses module hooks"),
    ],
)
def test_what_is_not_covered_runs_unchanged_with_one_notice(under, layer, call, why):
    model = Tagger(layer(), call)

    def twice():
        model.step()
        model.step()

    expected = under(model, twice)
    with pytest.warns(gradsift.GradsiftWarning, match=why) as caught:
        found = under(model, twice, k=0)
    assert len(caught) == 1
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert gradsift.load().frame("skips").empty


def test_the_module_is_untouched_and_its_copies_are_plain(under):
    layer, x = nn.GRU(4, 5), torch.randn(6, 3, 4)
    attributes, parameters = set(vars(layer)), list(layer.parameters())
    native = layer(x)[0].grad_fn.name()

    def step():
        saved = io.BytesIO()
        torch.save(layer, saved)
        assert b"gradsift" not in saved.getvalue()
        for other in (
            copy.deepcopy(layer),
            torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
        ):
            assert other(x)[0].grad_fn.name() == native
        assert (type(layer), set(vars(layer))) == (nn.GRU, attributes)
        assert layer(x)[0].grad_fn.name() != native
        layer(x)[0].sum().backward()

    under(layer, step, k=1)
    assert layer(x)[0].grad_fn.name() == native
    assert list(map(id, layer.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_interrupted_call_leaves_nothing_behind(under, error):
    layer = nn.GRU(4, 5)

    def interrupt(*_):
        raise error

    layer.register_forward_pre_hook(interrupt)
    with pytest.raises(error):
        under(layer, lambda: layer(torch.randn(6, 3, 4)), k=1)
    assert not torch.overrides.has_torch_function([torch.ones(1)])


class Translator(nn.Module):
    """Two recurrent layers, a state handed over, a way round them, dropout and a tied head."""

    def __init__(self, kind):
        super().__init__()
        self.embed = nn.Embedding(7, 6)
        self.encoder = kind(6, 3, bidirectional=True, batch_first=True)
        self.decoder = kind(6, 3, 2, dropout=0.3, batch_first=True)
        self.double()

    def step(self):
        ids = torch.randint(7, (4, 5))
        memory, state = self.encoder(self.embed(ids))
        output = self.decoder(memory + self.embed(ids.flip(1)), state)[0].repeat(1, 1, 2)
        logits = (output + memory) @ self.embed.weight.T
        nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()


@pytest.mark.parametrize("kind", KINDS)
def test_the_probe_measures_what_the_rule_would_give(under, kind):
    model = Translator(kind)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    torch.manual_seed(1)
    with gradsift.profile(model, optimizer, steps=1, detail="full"):
        model.step()
        optimizer.step()
    table = gradsift.load().frame("highway").fillna("").set_index(["k", "gamma", "scope", "layer"])
    _, true = under(model, model.step)
    assert table.relative_error[5].max() < 1e-12
    parts = {
        ("model", ""): slice(None),
        ("branches", ""): slice(1, None),
        ("layer", "embed"): slice(1),
    }
    for k, gamma in itertools.product([0, 2], [0.0, 0.2, 1.0]):
        _, found = under(model, model.step, k=k, gamma=gamma)
        for scope, part in parts.items():
            row = table.loc[(k, gamma, *scope)]
            expected = paths.agreement(found[part], true[part])
            assert (row.cosine, row.relative_error) == pytest.approx(expected, abs=1e-12)
