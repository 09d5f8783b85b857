"""The `rows` rule gives plain autograd's gradients, from fewer rows."""

import contextlib
import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradsift
from gradsift.advisor import report
from gradsift.attach.graph import zero_rows
from gradsift.store import locate, read_run
from tests import zoo
from tests.rows.cases import CASES, REAL, gradients, products_run

ROWS = {"kind": "rows"}
ALL_GUARDS = gradsift.Policy(format=1, rules=[ROWS])


def attach(model, policy=ALL_GUARDS, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    return optimizer, gradsift.apply(model, optimizer, policy, **options)


def one_step(case, policy, prepare=lambda model: None, context=contextlib.nullcontext):
    model = case.new()
    prepare(model)
    optimizer, run = attach(model, policy)
    with run:
        with context():
            loss = case.loss(model)
        with products_run() as products:
            loss.backward()
        found = gradients(model)
        optimizer.step()
    return found, products.flops


def skipped_layers():
    return set(gradsift.load().frame("skips").query("rule == 'rows'").layer)


def both(case, *rules, **options):
    guards = {"warmup": 0, "ramp": 0}
    plain, rows = (
        gradsift.Policy(format=1, rules=r, guards=guards) for r in (rules, [*rules, ROWS])
    )
    return one_step(case, plain, **options), one_step(case, rows, **options)


@pytest.mark.parametrize("name", CASES)
def test_half_the_arithmetic_gives_the_gradients_of_float64(name):
    case = CASES[name]
    reference = case.new().double().eval()
    case.loss(reference).backward()
    (_, plain), (found, fewer) = both(case, prepare=nn.Module.eval)
    torch.testing.assert_close(found, gradients(reference), check_dtype=False, atol=1e-6, rtol=1e-4)
    assert 0.5 <= fewer / plain < 0.55
    leaves = ((n, m) for n, m in reference.named_modules() if not [*m.children()])
    linear = {n for n, m in leaves if type(m).__name__ in ("Linear", "Conv1D")}
    # Nothing under the first block's frozen projections trains.
    idle = {n for n in linear if name == "lora" and "0.self_attn" in n and "lora" not in n}
    idle -= {"model.layers.0.self_attn.o_proj"}
    assert skipped_layers() == ({"", "attention"} if name == "tied" else linear - idle)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpoints(reentrant):
    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    (expected, plain), (found, fewer) = both(CASES["gpt2"], prepare=prepare)
    torch.testing.assert_close(found, expected)
    assert fewer / plain < 0.55


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast(dtype):
    (expected, plain), (found, fewer) = both(
        CASES["pre_ln"], context=lambda: torch.autocast("cpu", dtype)
    )
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-2)
    assert fewer / plain < 0.6


@pytest.mark.parametrize(
    "rule",
    [
        {"kind": "freeze", "layers": ["tokens", "blocks.1.mlp"], "clear_flags": False},
        {"kind": "branch_drop", "rate": 0.5},
        {"kind": "highway", "k": 1},
    ],
)
def test_beside_another_rule(rule, policy, recwarn):
    case, found = CASES["pre_ln"], []
    for rules in ([rule], [rule, ROWS]):
        model = case.new()
        optimizer, run = attach(model, policy(*rules))
        with run:
            zoo.train(case, model, optimizer, 4)
        found.append(model.state_dict())
    torch.testing.assert_close(*found)
    assert "head" in skipped_layers()
    assert all("makes training slower" in str(one.message) for one in recwarn)


def test_ignored_labels_and_a_pooled_last_block_gain_without_padding():
    class FirstPosition(zoo.ModelCase):
        def loss(self, model):
            x, y = self.batch()
            return F.cross_entropy(model(x).logits[:, 0], y[:, 0])

    (expected, _), (found, _) = both(FirstPosition(zoo.bert, zoo.tokens))
    torch.testing.assert_close(found, expected)
    last = ("attention.self.query", "attention.output.dense", "intermediate.dense", "output.dense")
    assert skipped_layers() == {"classifier", *(f"bert.encoder.layer.1.{end}" for end in last)}


def test_only_the_named_layers():
    rule = ROWS | {"layers": ["blocks"], "exclude": ["blocks.*.attn", "blocks.1"]}
    one_step(CASES["pre_ln"], gradsift.Policy(format=1, rules=[rule]))
    assert skipped_layers() == {"blocks.0.mlp.up", "blocks.0.mlp.down"}
    with pytest.raises(gradsift.GradsiftError, match=r"'head\.weight' covers no module"):
        attach(
            CASES["pre_ln"].new(),
            gradsift.Policy(format=1, rules=[ROWS | {"layers": "head.weight"}]),
        )


def layer_gradients(layer, x, seed, rule):
    layer, x = copy.deepcopy(layer), x.clone().requires_grad_()
    with attach(layer)[1] if rule else contextlib.nullcontext():
        layer(x).backward(seed)
    return gradients(layer) | {"input": x.grad}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["gradient", "padded input", "real input", "weight"])
def test_a_value_that_is_not_finite_spreads_as_it_would(where, value, dtype):
    torch.manual_seed(0)
    layer, x = nn.Linear(5, 7).to(dtype), torch.randn(64, 5, dtype=dtype)
    seed = (torch.randn(64, 7) * REAL.reshape(-1, 1)).to(dtype)
    tensor, row = {
        "gradient": (seed, 15),
        "padded input": (x, 15),
        "real input": (x, 0),
        "weight": (layer.weight.data, 1),
    }[where]
    tensor[row, 2] = value
    plain, found = (layer_gradients(layer, x, seed, rule) for rule in (False, True))
    assert not all(one.isfinite().all() for one in plain.values())
    for name in plain:
        torch.testing.assert_close(*(g[name].nan_to_num(9, 9, 9) for g in (found, plain)))


@pytest.mark.parametrize("scale", [1e-30, 0.0])
def test_tiny_and_negative_rows_are_not_zero_and_huge_padding_is_finite(scale):
    torch.manual_seed(0)
    layer, x = nn.Linear(5, 7), torch.randn(64, 5).masked_fill(~REAL.reshape(-1, 1), 3e38)
    seed = -scale * torch.rand(64, 7) * REAL.reshape(-1, 1)
    seed[:, 0] = 0
    plain, found = (layer_gradients(layer, x, seed, rule) for rule in (False, True))
    torch.testing.assert_close(found, plain, atol=1e-36, rtol=1e-4)


class Layouts(nn.Module):
    """Each layout of the two matrices makes autograd multiply in another order."""

    def __init__(self):
        super().__init__()
        self.wide, self.tall = nn.Parameter(torch.randn(5, 7)), nn.Parameter(torch.randn(7, 5))

    def forward(self, x):
        ways = [one @ w for one in (x, x.T.contiguous().T) for w in (self.wide, self.tall.T)]
        return torch.addmm(sum(ways), x, self.wide) + torch.addmm(
            self.wide[0], x, self.wide, alpha=2
        )


def test_any_layout_of_the_matrices():
    torch.manual_seed(0)
    arguments = Layouts(), torch.randn(64, 5), torch.randn(64, 7) * REAL.reshape(-1, 1)
    with products_run() as plain:
        expected = layer_gradients(*arguments, rule=False)
    with products_run() as fewer:
        torch.testing.assert_close(layer_gradients(*arguments, rule=True), expected)
    assert fewer.flops / plain.flops < 0.8


def test_other_derivatives_copies_and_hooks_are_left_alone():
    case, seen = CASES["pre_ln"], []

    def work(model):
        torch.manual_seed(1)
        loss = case.loss(model)
        first = torch.autograd.grad(loss, model.blocks[1].mlp.up.weight, create_graph=True)[0]
        return first, torch.autograd.grad(first.square().sum(), model.head.weight)[0]

    def watch(module, args, output):
        product = output.grad_fn.next_functions[0][0]
        product.register_hook(lambda sent, got: seen.append((got[0].numpy(), torch.cat(got))))

    expected, model = work(case.new()), case.new()
    with attach(model)[1]:
        torch.testing.assert_close(work(model), expected, atol=0, rtol=0)
        torch.save(model, io.BytesIO())
        assert not any(module._forward_hooks for module in copy.deepcopy(model).modules())
        model.head.register_forward_hook(watch)
        case.loss(model).backward()
    [(array, tensor)] = seen
    assert type(tensor) is torch.Tensor and (array == tensor.numpy()).all()


def test_it_stands_aside_without_zero_rows_and_comes_back_for_them(monkeypatch):
    counted, count = [], zero_rows.nonzero_rows
    monkeypatch.setattr(zero_rows, "nonzero_rows", lambda g: counted.append(step) or count(g))
    torch.manual_seed(0)
    layer, x = nn.Linear(4, 4), torch.randn(64, 4)
    twin = copy.deepcopy(layer)
    plain = torch.optim.SGD(twin.parameters(), 0.05)
    optimizer, run = attach(layer)
    with run:
        for step in range(110):
            weights = REAL.reshape(-1, 1) if 55 <= step < 65 else torch.arange(64)[:, None] > 1
            for model, its in ((layer, optimizer), (twin, plain)):
                its.zero_grad()
                (model(x) * weights).square().mean().backward()
                its.step()
            assert step >= 62 or torch.equal(layer.weight, twin.weight)
    assert counted == [0, 1, 2, 31, *range(62, 96)]
    assert gradsift.load().frame("skips").step.tolist() == [62, 63, 64]
    assert "No comparable step" in report(read_run(locate(None))).verdict


def test_a_compiled_model_is_refused():
    model = torch.compile(CASES["pre_ln"].new(), backend="eager")
    with pytest.raises(gradsift.GradsiftError, match="matrix products inside compiled code"):
        attach(model)


def test_a_run_that_starts_late_counts_at_once():
    case = CASES["pre_ln"]
    model = case.new()
    optimizer, run = attach(model, start_step=40)
    with run:
        zoo.train(case, model, optimizer, 5)
    assert gradsift.load().frame("skips").step.unique().tolist() == [*range(40, 45)]
