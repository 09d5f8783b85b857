"""The rules really remove work, and what is left equals plain autograd."""

import copy
import functools

import pytest
import torch
from torch.profiler import profile

import gradsift
from tests import zoo
from tests.profiler.test_loops import Checkpointed
from tests.reference import everything
from tests.zoo import ZOO, ModelCase

PREFIXES = {
    "mlp": ["0", "2"],
    "resnet": ["stem", "blocks.0"],
    "post_ln": ["position", "embed", "encoder.layers.0"],
    "lstm": ["embed", "rnn"],
    "llama": ["model.embed_tokens", "model.layers.0"],
    "bert": ["bert.embeddings", "bert.encoder.layer.0"],
}


def backward_products(case, model, optimizer):
    """Train one step, and count the matrix products and convolutions of its backward pass."""
    optimizer.zero_grad()
    loss = case.loss(model)
    with profile() as traced:
        loss.backward()
    optimizer.step()
    costly = ("aten::mm", "aten::bmm", "aten::convolution_backward")
    # The raw events, since `key_averages` would take most of these tests' time.
    return sum(event.name() in costly for event in traced.profiler.kineto_results.events())


def freeze_by_hand(model, prefixes):
    for name, parameter in model.named_parameters():
        if any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes):
            parameter.requires_grad_(False)


def drop_by_hand(model, branches):
    def detach(module, args, output):
        return (output[0].detach(), *output[1:]) if isinstance(output, tuple) else output.detach()

    for branch in branches:
        model.get_submodule(branch).register_forward_hook(detach)


def assert_same_as_by_hand(name, rule, by_hand, policy):
    case, model, optimizer = zoo.start(name)
    all_work = [backward_products(case, model, optimizer) for _ in range(2)]
    by_hand(model)
    less_work = [backward_products(case, model, optimizer) for _ in range(2)]
    expected = everything(model, optimizer)

    case, model, optimizer = zoo.start(name)
    with gradsift.apply(model, optimizer, policy(rule, warmup=2)):
        work = [backward_products(case, model, optimizer) for _ in range(4)]
    assert everything(model, optimizer) == expected
    assert work == all_work + less_work
    assert less_work[0] < all_work[0]
    assert backward_products(case, model, optimizer) == all_work[0]


@pytest.mark.parametrize("name", PREFIXES)
def test_freeze_equals_freezing_by_hand(name, policy):
    rule = {"kind": "freeze", "layers": PREFIXES[name]}
    assert_same_as_by_hand(name, rule, lambda model: freeze_by_hand(model, PREFIXES[name]), policy)


@pytest.mark.parametrize("name", zoo.RESIDUAL)
def test_branch_drop_equals_detaching_by_hand(name, policy):
    branches = ZOO[name].branches[1:3]
    rule = {"kind": "branch_drop", "layers": branches, "rate": 1}
    assert_same_as_by_hand(name, rule, lambda model: drop_by_hand(model, branches), policy)


@pytest.mark.parametrize("keep_zeros", [False, True])
def test_the_recorded_skips_are_the_layers_that_did_not_move(keep_zeros, policy):
    case, model, optimizer = zoo.start("pre_ln")
    chosen = policy(
        {"kind": "branch_drop", "rate": 0.5},
        {"kind": "freeze", "layers": "positions", "after": "50%", "until": 15},
        warmup="20%",
    )
    watched = [*case.branches, "positions"]
    still = set()
    with gradsift.apply(model, optimizer, chosen, total_steps=20):
        for step in range(20):
            before = copy.deepcopy(model.state_dict())
            optimizer.zero_grad(set_to_none=not keep_zeros)
            case.loss(model).backward()
            optimizer.step()
            after = model.state_dict()
            still |= {
                (step, n) for n in watched if after[f"{n}.weight"].equal(before[f"{n}.weight"])
            }
    skips = gradsift.load().frame("skips")
    assert set(zip(skips["step"], skips["layer"], strict=True)) == still
    assert skips.query("rule == 'freeze'")["step"].tolist() == [10, 11, 12, 13, 14]
    assert skips["step"].min() >= 4
    assert 16 < len(skips.query("rule == 'branch_drop'")) < 48


def test_freezing_from_the_first_step_keeps_frozen_gradients_out_of_clipping(policy):
    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                case.loss(model).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
        return everything(model, optimizer)

    case, model, optimizer = zoo.start("mlp")
    freeze_by_hand(model, ["0"])
    expected = train(model, optimizer)
    case, model, optimizer = zoo.start("mlp")
    with gradsift.apply(model, optimizer, policy({"kind": "freeze", "layers": 0})):
        assert train(model, optimizer) == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks_train_as_plain_ones_do(reentrant, policy):
    chosen = policy(
        {"kind": "freeze", "layers": ["stem"]},
        {"kind": "branch_drop", "layers": ["blocks.0"], "rate": 0.5},
    )

    def weights(case):
        model = case.new()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with gradsift.apply(model, optimizer, chosen):
            zoo.train(case, model, optimizer, 8)
        return dict(model.named_parameters())

    checkpointed = ModelCase(functools.partial(Checkpointed, reentrant), zoo.images)
    found = weights(checkpointed)
    torch.testing.assert_close(found, weights(ZOO["resnet"]), rtol=0, atol=0)


def test_a_second_optimizer_leaves_frozen_layers_alone_to_the_last_step(policy):
    case, model, _ = zoo.start("mlp")
    optimizers = [
        torch.optim.AdamW(model[4].parameters()),
        torch.optim.AdamW(model[0].parameters()),
    ]
    moved = []
    with gradsift.apply(
        model, optimizers, policy({"kind": "freeze", "layers": 0, "after": 2, "until": 4})
    ):
        for _ in range(5):
            before = model[0].weight.clone()
            model.zero_grad(set_to_none=False)
            case.loss(model).backward()
            for optimizer in optimizers:
                optimizer.step()
            moved.append(not model[0].weight.equal(before))
    assert moved == [True, True, False, False, True]


def test_the_last_branch_that_trains_is_never_dropped(policy):
    case, model, optimizer = zoo.start("pre_ln")
    chosen = policy(
        {"kind": "freeze", "exclude": "blocks.1.mlp"}, {"kind": "branch_drop", "rate": 1}
    )
    with gradsift.apply(model, optimizer, chosen):
        zoo.train(case, model, optimizer, 3)
    assert model.blocks[1].mlp.up.weight.grad is not None


def test_freezing_a_tied_weight_says_so(policy):
    case, model, optimizer = zoo.start("gpt2")
    before = model.lm_head.weight.clone()
    chosen = policy({"kind": "freeze", "layers": "transformer.wte"})
    with (
        pytest.warns(
            gradsift.GradsiftWarning, match="skips lm_head.weight along with transformer.wte"
        ),
        gradsift.apply(model, optimizer, chosen),
    ):
        zoo.train(case, model, optimizer, 3)
    assert model.lm_head.weight.equal(before)


def test_two_checkpointed_graphs_of_one_step_see_the_same_flags_in_their_backward_passes(policy):
    def weights(case):
        model = case.new()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with gradsift.apply(model, optimizer, policy({"kind": "freeze", "layers": "blocks.0"})):
            for _ in range(3):
                optimizer.zero_grad()
                for loss in [case.loss(model), case.loss(model)]:
                    loss.backward()
                optimizer.step()
        return dict(model.named_parameters())

    checkpointed = ModelCase(functools.partial(Checkpointed, False), zoo.images)
    torch.testing.assert_close(weights(checkpointed), weights(ZOO["resnet"]), rtol=0, atol=0)
