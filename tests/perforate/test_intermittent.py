"""The intermittent rules, against loops that do the same by hand with plain autograd."""

import functools

import pytest
import torch
from torch import nn

import gradsift
from tests import zoo
from tests.perforate.test_rules import backward_products
from tests.reference import everything
from tests.zoo import ModelCase

STEPS = 14


def layers_of(model):
    layers = {}
    for name, parameter in model.named_parameters():
        layers.setdefault(name.rpartition(".")[0], []).append(parameter)
    return layers


def norm(parameter):
    return parameter.grad.double().norm().item()


class Periodic:
    rule = (("kind", "periodic"), ("skip_every", 3))

    def __init__(self, layers):
        self.layers = layers

    def skipped_layers(self, step):
        return list(self.layers) if step % 3 == 2 else []

    def see(self, step, skipped_layers):
        pass


class Magnitude(Periodic):
    rule = (("kind", "magnitude"), ("threshold", 1.05))

    def __init__(self, layers):
        super().__init__(layers)
        self.last, self.average, self.run = {}, {}, dict.fromkeys(layers, 0)

    def skipped_layers(self, step):
        def length(values, name):
            return sum(values.get(p, 0) ** 2 for p in self.layers[name]) ** 0.5

        quiet = (n for n in self.layers if length(self.last, n) < 1.05 * length(self.average, n))
        return [name for name in quiet if self.run[name] < 4]

    def see(self, step, skipped_layers):
        for name, parameters in self.layers.items():
            self.run[name] = self.run[name] + 1 if name in skipped_layers else 0
            for p in () if name in skipped_layers else parameters:
                self.last[p] = norm(p)
                self.average[p] = 0.99 * self.average.get(p, norm(p)) + 0.01 * norm(p)


class Fisher(Periodic):
    rule = (("kind", "fisher"), ("fraction", 0.5), ("update_every", 3))

    def __init__(self, layers):
        super().__init__(layers)
        self.fisher = {}

    def skipped_layers(self, step):
        ranked = sorted(self.fisher, key=self.fisher.get)
        return ranked[: (len(ranked) + 1) // 2] if step % 3 else []

    def see(self, step, skipped_layers):
        for name, parameters in self.layers.items() if step % 3 == 0 else ():
            mean = sum(norm(p) ** 2 for p in parameters) / sum(p.numel() for p in parameters)
            self.fisher[name] = 0.9 * self.fisher.get(name, mean) + 0.1 * mean


class ByHand:
    """Stands in for the optimizer, and freezes and fills in as a rule should."""

    def __init__(self, optimizer, chooser, stale):
        self.optimizer, self.chooser, self.stale = optimizer, chooser, stale
        self.count, self.kept, self.skips = 0, {}, set()

    def zero_grad(self):
        self.optimizer.zero_grad()
        self.skipped_layers = self.chooser.skipped_layers(self.count)
        self.skips |= {(self.count, name) for name in self.skipped_layers}
        for name, parameters in self.chooser.layers.items():
            for parameter in parameters:
                parameter.requires_grad_(name not in self.skipped_layers)

    def step(self):
        self.chooser.see(self.count, self.skipped_layers)
        for name, parameters in self.chooser.layers.items():
            for parameter in parameters if self.stale else ():
                if name in self.skipped_layers:
                    parameter.grad = self.kept[parameter].clone()
                else:
                    self.kept[parameter] = parameter.grad.clone()
        self.optimizer.step()
        self.count += 1


BODIES = {
    "resnet": "blocks",
    "pre_ln": "blocks",
    "gru": "rnn",
    "gpt2": "transformer.h",
    "llama": "model.layers",
    "bert": "bert.encoder",
}


@pytest.mark.parametrize("fill", ["none", "stale"])
@pytest.mark.parametrize("chooser", [Periodic, Magnitude, Fisher])
@pytest.mark.parametrize("name", BODIES)
def test_a_rule_equals_doing_it_by_hand_and_the_skipped_work_does_not_run(
    name, chooser, fill, policy
):
    body = BODIES[name]
    case, model, optimizer = zoo.start(name, lr=1e-2)
    layers = {layer: own for layer, own in layers_of(model).items() if layer.startswith(body)}
    by_hand = ByHand(optimizer, chooser(layers), fill == "stale")
    expected_work = [backward_products(case, model, by_hand) for _ in range(STEPS)]
    expected = everything(model, optimizer)

    case, model, optimizer = zoo.start(name, lr=1e-2)
    with gradsift.apply(model, optimizer, policy(dict(chooser.rule, layers=body, fill=fill))):
        work = [backward_products(case, model, optimizer) for _ in range(STEPS)]
    skips = gradsift.load().frame("skips")
    assert set(zip(skips["step"], skips["layer"], strict=True)) == by_hand.skips != set()
    assert everything(model, optimizer) == expected
    assert work == expected_work
    # A convolution's backward is one operation, whichever of its gradients it computes.
    assert min(work) < work[0] or name == "resnet"


@pytest.mark.parametrize("keep_zeros", [False, True])
@pytest.mark.parametrize(("fill", "moves"), [("none", False), ("stale", True)])
def test_with_no_fill_neither_momentum_nor_weight_decay_moves_a_skipped_layer(
    fill, moves, keep_zeros, policy
):
    case, model, _ = zoo.start("mlp")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
    chosen, moved = policy({"kind": "periodic", "layers": 0, "skip_every": 2, "fill": fill}), []
    with gradsift.apply(model, optimizer, chosen):
        for _ in range(4):
            before = model[0].weight.clone()
            optimizer.zero_grad(set_to_none=not keep_zeros)
            case.loss(model).backward()
            optimizer.step()
            moved.append(not model[0].weight.equal(before))
    assert moved == [True, moves] * 2


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_keeps_growing_changes_no_decision_and_no_stale_gradient(fused, policy):
    def weights(scaler):
        case, model, _ = zoo.start("mlp")
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=fused)
        chosen = policy({"kind": "magnitude", "exclude": 4, "threshold": 0.9, "fill": "stale"})
        with gradsift.apply(model, optimizer, chosen):
            for _ in range(32):
                optimizer.zero_grad()
                scaler.scale(case.loss(model)).backward()
                scaler.step(optimizer)
                scaler.update()
        assert len(gradsift.load().frame("skips"))
        return dict(model.named_parameters())

    growing = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    torch.testing.assert_close(
        weights(growing), weights(torch.amp.GradScaler("cpu", enabled=False))
    )


def test_a_sparse_gradient_fills_in(policy):
    case = ModelCase(
        lambda: nn.Sequential(nn.Embedding(30, 4, sparse=True), nn.Linear(4, zoo.VOCABULARY)),
        zoo.tokens,
    )
    model, seen = case.new(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    chosen = policy({"kind": "periodic", "layers": 0, "skip_every": 2, "fill": "stale"})
    with gradsift.apply(model, optimizer, chosen):
        for _ in range(2):
            zoo.train(case, model, optimizer, 1)
            seen.append(model[0].weight.grad.to_dense())
    assert seen[0].equal(seen[1])


def test_a_layer_that_the_user_freezes_gets_no_stale_gradient(policy):
    case, model, optimizer = zoo.start("mlp")
    chosen = policy({"kind": "periodic", "layers": 0, "skip_every": 2, "fill": "stale"})
    with gradsift.apply(model, optimizer, chosen):
        zoo.train(case, model, optimizer, 3)
        before = model[0].requires_grad_(False).weight.clone()
        zoo.train(case, model, optimizer, 3)
    assert model[0].weight.equal(before) and not model[0].weight.requires_grad


def test_two_optimizers_resume_bit_for_bit(policy):
    chosen = policy({"kind": "magnitude", "exclude": 4, "threshold": 1.05, "fill": "stale"})

    def train(spans):
        case, model, _ = zoo.start("mlp")
        adam = functools.partial(torch.optim.Adam, lr=1e-2)
        optimizers, state = [adam(model[2:].parameters()), adam(model[0].parameters())], None
        for span in spans:
            with gradsift.apply(model, optimizers, chosen) as run:
                if state is not None:
                    run.load_state_dict(state)
                for _ in range(span):
                    model.zero_grad()
                    case.loss(model).backward()
                    for optimizer in optimizers:
                        optimizer.step()
                state = run.state_dict()
        return everything(model, *optimizers)

    assert train([1] * 12) == train([12])
    assert set(gradsift.load().frame("skips")["layer"]) == {"0", "2"}
