import pytest
import torch

import gradsift
from gradsift.advisor.cost.affected import rules_touching
from gradsift.advisor.cost.preview import preview, skipped
from gradsift.store import locate, read_run
from tests import zoo


@pytest.mark.parametrize(
    ("name", "branch", "weightless", "outside"),
    [
        ("pre_ln", "blocks.0.mlp.down", ["blocks.0.mlp", "blocks.0"], ["blocks.0.attn"]),
        ("resnet", "blocks.0.bn2", ["blocks.0.relu"], ["blocks.0.down", "blocks.1.relu"]),
        (
            "post_ln",
            "encoder.layers.0.linear2",
            ["encoder.layers.0.dropout"],
            ["encoder.layers.0.dropout1"],
        ),
    ],
)
def test_a_dropped_branch_touches_the_layers_that_lose_their_gradient(
    name, branch, weightless, outside, policy
):
    case, model, optimizer = zoo.start(name)
    dropping, without = policy({"kind": "branch_drop", "layers": branch, "rate": 0.5}), []
    with gradsift.apply(model, optimizer, dropping, total_steps=12):
        for _ in range(12):
            optimizer.zero_grad()
            case.loss(model).backward()
            grads = ((key, one.grad) for key, one in model.named_parameters())
            without.append(
                {
                    key.rpartition(".")[0]
                    for key, grad in grads
                    if grad is None or not torch.any(grad)
                }
            )
            optimizer.step()
    data, inside = read_run(locate(None)), set.union(*without)
    assert len(inside) > 1
    for skips in (skipped(data), preview(dropping, data, 12).skips):
        assert set(skips.layers) == inside
    assert skipped(data).shares.tolist() == [list(map(bool, without))] * len(inside)
    assert preview(dropping, data, 10_000).skips.shares.mean(axis=1) == pytest.approx(0.5, abs=0.05)
    asked = {*filter(None, data.model.layers), *weightless, *outside}
    touched = {module for module in asked if rules_touching(dropping, data.model, module)}
    assert touched == {*inside, *weightless}
