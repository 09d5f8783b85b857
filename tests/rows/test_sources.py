"""A layer takes its zero rows from other layers only where that is certain."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradsift.attach.compat.backward.products import linear_of
from gradsift.attach.graph.ops import walk
from gradsift.attach.graph.zero_rows import row_sources
from gradsift.attach.model.target import Target
from tests.rows.cases import CASES, REAL


def proved(model, loss):
    """How many linear nodes there are, and how many have sources. It checks those on real rows."""
    ops, nodes = walk([loss], Target(model, torch.optim.SGD(model.parameters())))
    sources, rows = row_sources(ops, nodes), {}
    for op, node in enumerate(nodes):
        if linear_of(node):
            node.register_prehook(lambda got, op=op: rows.update({op: got[0].ne(0).any(1)}))
    loss.backward()
    for op, others in sources.items():
        assert not (rows[op] & ~torch.stack([rows[other] for other in others]).any(0)).any()
    return len(rows), len(sources)


@pytest.mark.parametrize(("name", "counted"), [("gpt2", 1), ("bert", 3), ("llama", 3)])
def test_only_the_head_and_the_inputs_of_attention_need_a_count(name, counted):
    model = CASES[name].new()
    linear, known = proved(model, CASES[name].loss(model))
    assert linear - known == 1 + 2 * counted


BETWEEN = {
    "gelu": (F.gelu, True),
    "gate": (lambda x: F.silu(x) * x / 2 - x, True),
    "layer norm": (lambda x: F.layer_norm(x, [8]), True),
    "rms": (lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt(), True),
    "a gate from its own half": (lambda x: x * x[..., 4:].sum(-1, keepdim=True), True),
    "the last position": (lambda x: x + x[:, -1:], False),
    "a norm across positions": (lambda x: F.layer_norm(x, [8, 8]), False),
    "a mean across positions": (lambda x: x - x.mean(1, keepdim=True), False),
    "a sum that lines up by chance": (lambda x: x + x.sum(-1), False),
    "transpose": (lambda x: x.transpose(0, 1).contiguous(), False),
    "shift": (lambda x: x + x.roll(1, 1), False),
    "softmax across positions": (lambda x: x.softmax(1), False),
    "other rows": (lambda x: F.layer_norm(x.view(-1, 64), [64]).view(x.shape), False),
}


@pytest.mark.parametrize("name", [*BETWEEN, "a second loss"])
def test_an_operation_that_mixes_rows_ends_the_proof(name):
    torch.manual_seed(0)
    between, keeps = BETWEEN.get(name, (F.gelu, False))
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
    hidden = model[0](torch.randn(8, 8, 8))
    loss = (model[1](between(hidden)) * REAL[..., None]).square().sum()
    loss = loss + hidden.square().mean() if name == "a second loss" else loss
    assert proved(model, loss) == (2, keeps)
