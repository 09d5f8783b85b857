"""Policies beside checkpoints, scalers, hooks, the compiler, and a model that changes."""

import copy
import gc
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn

import gradsift
from tests import zoo
from tests.perforate.test_other_passes import RULES, X, start, step
from tests.perforate.test_rules import PREFIXES, backward_products, freeze_by_hand
from tests.reference import everything


@pytest.mark.parametrize("clear_flags", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_frozen_prefix_ends_the_pass_under_transformers_checkpoints(
    reentrant, clear_flags, policy
):
    case, model, optimizer = zoo.start("llama")
    freeze_by_hand(model, PREFIXES["llama"])
    zoo.train(case, model, optimizer, 3)
    expected = everything(model, optimizer)

    case, model, optimizer = zoo.start("llama")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    rule = {"kind": "freeze", "layers": PREFIXES["llama"], "clear_flags": clear_flags}
    with gradsift.apply(model, optimizer, policy(rule)):
        work = [backward_products(case, model, optimizer) for _ in range(3)]
    assert everything(model, optimizer) == expected
    assert work[1] == work[2] < 0.6 * work[0]
    assert len(calls) == 3 + 1  # Only the first step recomputes the frozen block.


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("frozen_first", [False, True])
def test_a_scaler_survives_an_optimizer_with_no_gradient(frozen_first, fused, unscale, policy):
    model, _ = start()
    parts = [model.stem, nn.ModuleList([model.branches, model.head])][:: 1 if frozen_first else -1]
    optimizers = [torch.optim.AdamW(part.parameters(), fused=fused) for part in parts]
    scaler, moved = torch.amp.GradScaler("cpu"), []
    rule = {"kind": "freeze", "layers": "stem", "after": 2, "until": 4}
    with gradsift.apply(model, optimizers, policy(rule)):
        for _ in range(5):
            before = model.stem.weight.clone()
            model.zero_grad()
            scaler.scale(model(X).mean()).backward()
            for optimizer in optimizers:
                if unscale:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
            scaler.update()
            moved.append(not model.stem.weight.equal(before))
    assert moved == [True, True, False, False, True]


def test_a_run_that_outlasts_its_plan_is_told_once(policy):
    model, optimizer = start()
    with gradsift.apply(model, optimizer, policy(RULES["freeze"]), total_steps=3):
        for _ in range(3):
            step(model, optimizer)
        with pytest.warns(gradsift.GradsiftWarning, match="total_steps=3") as caught:
            for _ in range(3):
                step(model, optimizer)
    assert len(caught) == 1


@pytest.mark.parametrize("rule", ["freeze", "branch_drop"])
def test_a_kept_loss_holds_no_activation_of_a_skipped_layer(rule, policy):
    model, optimizer = start()
    held = []
    model.branches[0][1].register_forward_hook(
        lambda _, __, output: held.append(weakref.ref(output.untyped_storage()))
    )
    with gradsift.apply(model, optimizer, policy(RULES[rule])):
        for _ in range(2):
            step(model, optimizer)
        loss = model(X).sum()
        loss.backward(retain_graph=True)
        assert held[-1]() is not None
        loss.backward()
        gc.collect()
        assert held[-1]() is None


@pytest.mark.parametrize("rule", ["freeze", "branch_drop"])
def test_the_users_hooks_are_never_handed_none(rule, policy):
    model, optimizer = start()
    model.branches[0][0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))

    def watch(module, args, output):
        output.register_hook(lambda gradient: gradient * 1)

    model.branches[0][0].register_forward_hook(watch)
    with gradsift.apply(model, optimizer, policy(RULES[rule])):
        for _ in range(3):
            step(model, optimizer)
        seen = []
        model.branches[0][0].register_full_backward_hook(lambda _, __, out: seen.append(out[0] * 1))
        with pytest.warns(gradsift.GradsiftWarning, match="module backward hooks"):
            step(model, optimizer)
    assert len(seen) == 1 and model.branches[0][0].weight.grad is None


@pytest.mark.parametrize("compiled_at", [None, 0, 3])
def test_a_compiled_model_is_frozen_by_its_flags(compiled_at, policy):
    def train(model, optimizer, called, before=lambda number: None):
        for number in range(7):
            before(number)
            step(fast if called is not None and number >= called else model, optimizer)
        return everything(model, optimizer)

    def freeze(number):
        model.stem.requires_grad_(not 2 <= number < 6)

    def backend(graph, inputs):
        trained.append(sum(isinstance(x, nn.Parameter) and x.requires_grad for x in inputs))
        return graph

    model, optimizer = start()
    expected = train(model, optimizer, None, freeze)
    torch.compiler.reset()
    trained, (model, optimizer) = [], start()
    fast = torch.compile(model, backend=backend)
    rule = {"kind": "freeze", "layers": "stem", "after": 2, "until": 6}
    with gradsift.apply(fast if compiled_at is None else model, optimizer, policy(rule)):
        assert train(model, optimizer, compiled_at or 0) == expected
    assert sorted(trained) == [14, 16]


def test_compiling_in_mid_run_ends_the_other_rules_with_one_warning(policy):
    model, optimizer = start()
    with gradsift.apply(model, optimizer, policy(RULES["branch_drop"])):
        for _ in range(2):
            step(model, optimizer)
        fast = torch.compile(model, backend="eager")
        with pytest.warns(gradsift.GradsiftWarning, match="compiled.*branch_drop") as caught:
            for _ in range(3):
                step(fast, optimizer)
                assert all(parameter.grad is not None for parameter in model.parameters())
    assert len(caught) == 1 and set(gradsift.load().frame("skips")["step"]) == {1}


def test_new_layers_are_skipped_by_their_names_and_the_state_resumes(policy):
    chosen = policy(
        {"kind": "freeze", "layers": "stem", "after": 2},
        {"kind": "magnitude", "layers": "branches", "threshold": 1, "fill": "stale"},
    )
    model, optimizer = start()
    with gradsift.apply(model, optimizer, chosen) as run:
        for _ in range(3):
            step(model, optimizer)
        model.stem = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4))
        model.head, model.branches[0][0] = nn.Linear(4, 2), nn.Linear(4, 4)
        new = nn.ModuleList([model.stem, model.head, model.branches[0][0]])
        optimizer.add_param_group({"params": new.parameters()})
        before = copy.deepcopy(model)
        for _ in range(3):
            step(model, optimizer)
        assert everything(model.stem) == everything(before.stem)
        assert not model.head.weight.equal(before.head.weight)
        state = run.state_dict()
    frozen = gradsift.load().frame("skips").query("rule == 'freeze' and step == 3")
    assert set(frozen["layer"]) == {"stem.0", "stem.1"}
    optimizer = torch.optim.AdamW(before.parameters())
    with gradsift.apply(before, optimizer, chosen) as run:
        run.load_state_dict(state)
        step(before, optimizer)
    assert gradsift.load().frame("steps")["step"].tolist() == [6]


def test_a_policy_that_no_longer_fits_stops_with_one_warning(policy):
    model, optimizer = start()
    with gradsift.apply(model, optimizer, policy(RULES["branch_drop"] | {"layers": "branches.2"})):
        for _ in range(2):
            step(model, optimizer)
        del model.branches[2]
        with pytest.warns(gradsift.GradsiftWarning, match="model has changed") as caught:
            for _ in range(2):
                step(model, optimizer)
    assert len(caught) == 1 and all(p.grad is not None for p in model.parameters())


@pytest.mark.parametrize("rule", ["freeze", "freeze with flags", "branch_drop", "highway in depth"])
def test_two_threads_each_keep_to_their_own_policy(rule, policy):
    def train(model, optimizer, chosen, db):
        with gradsift.apply(model, optimizer, chosen, db=db):
            for _ in range(30):
                step(model, optimizer)

    warnings.filterwarnings("ignore", "Rule 1 makes training slower")
    policies = [policy(RULES[rule]), policy(RULES["periodic"])]
    alone, together = [start(), start()], [start(), start()]
    for pair, chosen in zip(alone, policies, strict=True):
        train(*pair, chosen, "alone.db")
    threads = [
        threading.Thread(target=train, args=(*pair, chosen, f"{number}.db"))
        for number, (pair, chosen) in enumerate(zip(together, policies, strict=True))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [everything(*pair) for pair in together] == [everything(*pair) for pair in alone]


def test_the_first_step_reads_two_micro_batches_of_any_size(policy, monkeypatch):
    monkeypatch.setattr("gradsift.attach.graph.calls.MOST_CALLS", 3)
    monkeypatch.setattr("gradsift.attach.graph.structure_step.MOST_NODES", 3)
    model, optimizer = start()
    with gradsift.apply(model, optimizer, policy(RULES["branch_drop"])) as run:
        for _ in range(20):
            model(X).sum().backward()
        assert len(run._first_step.graph_tracer.passes) == 2
        optimizer.step()
        step(model, optimizer)
    assert all(parameter.grad is None for parameter in model.branches.parameters())


@pytest.mark.parametrize("rule", ["freeze", "freeze with flags", "branch_drop"])
def test_optimizers_inside_backward_skip_and_thaw_as_one_outside_does(rule, policy):
    chosen = policy(RULES[rule] | {"until": 4})
    model, optimizer = start()
    with gradsift.apply(model, optimizer, chosen):
        for _ in range(6):
            step(model, optimizer)
    expected = everything(model)

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    model, _ = start()
    optimizers = {one: torch.optim.AdamW([one], 1e-2) for one in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    with gradsift.apply(model, list(optimizers.values()), chosen):
        for _ in range(6):
            model(X).square().mean().backward()
    assert everything(model) == expected
    assert gradsift.load().steps == 6
