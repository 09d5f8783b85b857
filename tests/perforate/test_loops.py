"""In every kind of loop, a policy equals the same skipping done by hand in plain PyTorch."""

import functools
import warnings

import pytest
from torch import nn
from torch.ao import quantization

import gradsift
from tests import zoo
from tests.profiler.test_loops import LOOPS, STEPS, adam, plain
from tests.reference import everything, seed_everything

#: `apply` refuses these, as tests/perforate/test_run.py shows.
REFUSED = {"lbfgs", "autograd_grad"}
# Their loop is the plain one, and tests/perforate/test_rules.py has them.
SLOW = {"gpt2", "bert", "vit", "llama"}


def quantizing_midway(case, model, optimizers, seen):
    """Quantization-aware training swaps each linear layer for another with the same weights."""
    updated, done = seen.updated, []

    def after_update():
        done.append(1)
        if len(done) == STEPS // 2:
            seen.stop()  # The swap would copy its hooks to the new layers, for good.
            for module in model.modules():
                if isinstance(module, nn.Linear):
                    module.qconfig = quantization.get_default_qat_qconfig("x86", version=0)
            with warnings.catch_warnings(action="ignore"):
                quantization.prepare_qat(model, inplace=True)
        updated()

    seen.updated = after_update
    plain(case, model, optimizers, seen)


TABLE = {name: loop for name, loop in LOOPS.items() if name not in REFUSED | SLOW}
TABLE["quantization"] = (zoo.ZOO["pre_ln"], adam, quantizing_midway)
TABLE["one_autocast_region_residual"] = (zoo.ZOO["pre_ln"], *LOOPS["evaluation_under_autocast"][1:])
RESIDUAL = [n for n, (case, *_) in TABLE.items() if case.branches or n.startswith("checkpoint")]
#: They take turns within one run.
RULES = [
    {"kind": "freeze", "until": 4},
    {"kind": "periodic", "skip_every": 2, "after": 5, "until": 10},
    {"kind": "magnitude", "threshold": 100, "after": 10, "until": 14},
    {"kind": "fisher", "fraction": 1, "update_every": 3, "after": 14, "until": 19},
]


class ByHand:
    """Skips the layers of a table `skips` with `requires_grad` and `detach`, step by step."""

    def __init__(self, model, skips=None):
        self.model, self.step, self.undo = model, -1, []
        self.rows = [] if skips is None else skips[["step", "layer", "rule"]].to_numpy().tolist()
        self.updated()

    def gradients(self, scale=1.0):
        pass

    def stop(self):
        while self.undo:
            self.undo.pop()()

    def updated(self):
        self.stop()
        self.step += 1
        for _, layer, rule in (row for row in self.rows if row[0] == self.step):
            module = self.model.get_submodule(layer)
            if rule == "branch_drop":
                self.undo.append(module.register_forward_hook(detach).remove)
                continue
            for parameter in module.parameters(recurse=False):
                if parameter.requires_grad:
                    parameter.requires_grad, parameter.grad = False, None
                    self.undo.append(functools.partial(setattr, parameter, "requires_grad", True))


def detach(module, args, output):
    return (output[0].detach(), *output[1:]) if isinstance(output, tuple) else output.detach()


def start(name):
    case, make_optimizers, loop = TABLE[name]
    seed_everything()
    model = case.new()
    optimizers = make_optimizers(model)
    return model, optimizers, functools.partial(loop, case, model, optimizers)


def assert_equals_by_hand(name, rules_for, policy):
    model, optimizers, train = start(name)
    rules = rules_for(model)
    with gradsift.apply(model, optimizers, policy(*rules)):
        train(ByHand(model))
    found, skips = everything(model, *optimizers), gradsift.load().frame("skips")
    assert set(skips["rule"]) == {rule["kind"] for rule in rules}

    # By hand, a reentrant checkpoint whose input needs no gradient gives none to its layers.
    model, optimizers, train = start(name.removesuffix("_reentrant"))
    train(ByHand(model, skips))
    expected = everything(model, *optimizers)
    if name.startswith("checkpoint"):  # BatchNorm counts each recomputation as a batch.
        for key, _ in model.named_buffers():
            del found[key], expected[key]
    assert found == expected


def first_layers(model):
    owners = [n for n, one in model.named_modules() if n and list(one.parameters(recurse=False))]
    return owners[: max(1, len(owners) // 2)]


@pytest.mark.parametrize("clear_flags", [False, True])
@pytest.mark.parametrize("name", TABLE)
def test_skipping_parameters(name, clear_flags, policy):
    warnings.filterwarnings("ignore", "Rule . skips head.weight along with")

    def rules(model):
        freeze, *others = (rule | {"layers": first_layers(model)} for rule in RULES)
        return [freeze | {"clear_flags": clear_flags}, *others]

    assert_equals_by_hand(name, rules, policy)


@pytest.mark.parametrize("name", RESIDUAL)
def test_dropping_branches_alone_and_above_frozen_layers(name, policy):
    def rules(model):
        frozen = {"kind": "freeze", "layers": first_layers(model), "after": 14}
        return [{"kind": "branch_drop", "rate": 0.5}, frozen]

    assert_equals_by_hand(name, rules, policy)
