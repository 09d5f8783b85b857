"""A policy changes training passes alone. All else equals a copy of the model without gradsift."""

import contextlib
import copy
import io
import warnings

import pytest
import torch
from torch import nn

import gradsift
from tests import zoo
from tests.reference import everything
from tests.timings import store_as_a_real_run


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.rnn, self.head = nn.Linear(3, 4), nn.GRUCell(4, 4), nn.Linear(4, 1)
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(3)
        )

    def forward(self, x):
        x = self.stem(x)
        for branch in self.branches:
            x = x + branch(x)
        return self.head(x)


class Recurrent(Net):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 3)

    def forward(self, x):
        return super().forward(self.rnn(x)[0])


X = torch.linspace(-1, 1, 18).view(6, 3)
FIRST = ["stem", "branches.0"]
RULES = {
    "freeze": {"kind": "freeze", "layers": FIRST, "after": 2},
    "freeze with flags": {"kind": "freeze", "layers": FIRST},
    "branch_drop": {"kind": "branch_drop", "rate": 1},
    "periodic": {"kind": "periodic", "layers": FIRST, "skip_every": 2},
    "magnitude": {"kind": "magnitude", "layers": FIRST, "threshold": 100},
    "fisher": {"kind": "fisher", "layers": FIRST, "fraction": 1, "update_every": 3},
    "highway in depth": {"kind": "highway", "layers": "branches", "k": 0},
    "highway in time": {"kind": "highway", "layers": "rnn", "k": 0},
}


@pytest.fixture(autouse=True)
def slower_is_expected(tidy):
    warnings.filterwarnings("ignore", "Rule 1 makes training slower")


def start(kind=Net):
    torch.manual_seed(0)
    model = kind()
    if kind is Net:
        del model.rnn
    return model, torch.optim.AdamW(model.parameters(), 1e-2)


def step(model, optimizer, **options):
    optimizer.zero_grad()
    model(X).square().mean().backward(**options)
    optimizer.step()


def of_input(model, **options):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, **options)[0], x


def second_derivative(model):
    slope, x = of_input(model, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


def of_parameters(model):
    return torch.autograd.grad(model(X).sum(), list(model.parameters()))


def backward_with(model, **options):
    model.zero_grad()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model(X).sum().backward(**options)
    return [parameter.grad.detach() for parameter in model.parameters()]


def functional(model):
    def loss(parameters):
        return torch.func.functional_call(model, parameters, X).sum()

    return torch.func.grad(loss)(dict(model.named_parameters()))


def traced(model):
    with warnings.catch_warnings(action="ignore"):
        script = torch.jit.trace(model, X, check_trace=False)
    return of_input(script)[0], "detach" in str(script.inlined_graph)


def saved_after_validation(model):
    model.eval()(X)
    model.train()(X)
    torch.save(model, file := io.BytesIO())
    return of_parameters(torch.load(io.BytesIO(file.getvalue()), weights_only=False))


USES = {
    "grad of the input": lambda model: of_input(model)[0],
    "second derivative": second_derivative,
    "grad of the parameters": of_parameters,
    "inputs=": lambda model: backward_with(model, inputs=list(model.parameters())),
    "create_graph": lambda model: backward_with(model, create_graph=True),
    "jacrev": lambda model: torch.func.jacrev(model)(X),
    "jvp": lambda model: torch.func.jvp(model, (X,), (torch.ones_like(X),)),
    "vmap": lambda model: torch.vmap(model)(X[None]),
    "func.grad": functional,
    "jit.trace": traced,
    "export": lambda model: of_input(torch.export.export(model, (X,)).module())[0],
    "a saved copy": saved_after_validation,
}
#: torch has no such transform of a GRU.
NOT_FOR_GRU = {"vmap", "export"}


@pytest.mark.parametrize("rule", RULES)
def test_every_other_use_of_the_model_is_unchanged(rule, policy):
    recurrent = rule == "highway in time"
    model, optimizer = start(Recurrent if recurrent else Net)
    with gradsift.apply(model, optimizer, policy(RULES[rule])):
        for number in range(5):
            for name, use in USES.items():
                if not (recurrent and name in NOT_FOR_GRU) and (name != "export" or number == 3):
                    expected = use(copy.deepcopy(model))
                    torch.testing.assert_close(use(model), expected, msg=name)
            step(model, optimizer)
    assert len(gradsift.load().frame("skips"))


@pytest.mark.parametrize(
    "name", sorted(USES.keys() - {"grad of the parameters", "inputs=", "create_graph"})
)
def test_cleared_flags_rule_out_only_derivatives_of_the_frozen_parameters(name, policy):
    model, optimizer = start()
    with gradsift.apply(model, optimizer, policy(RULES["freeze with flags"])):
        for _ in range(2):
            step(model, optimizer)
        torch.testing.assert_close(USES[name](model), USES[name](copy.deepcopy(model)))


def test_a_late_derivative_of_a_frozen_parameter_is_explained_and_then_works(policy):
    model, optimizer = start()
    with gradsift.apply(model, optimizer, policy(RULES["freeze with flags"])):
        for _ in range(2):
            step(model, optimizer)
        with (
            pytest.warns(gradsift.GradsiftWarning, match="clear_flags: false"),
            pytest.raises(RuntimeError, match="not have been used in the graph"),
        ):
            of_parameters(model)
        step(model, optimizer)
        assert model.stem.weight.grad is None
        torch.testing.assert_close(of_parameters(model), of_parameters(copy.deepcopy(model)))


@pytest.mark.parametrize(
    ("keys", "cleared"),
    [
        ({}, True),
        ({"after": 2}, False),
        ({"after": 2, "clear_flags": True}, True),
        ({"clear_flags": False}, False),
    ],
)
def test_flags_are_cleared_from_step_0_or_on_request_and_only_inside_the_call(
    keys, cleared, policy
):
    model, optimizer = start()
    recorded = []
    model.stem.register_forward_hook(lambda _, __, output: recorded.append(output.requires_grad))
    with gradsift.apply(model, optimizer, policy({"kind": "freeze", "layers": FIRST} | keys)):
        for _ in range(3):
            step(model, optimizer)
        with pytest.raises(RuntimeError):
            model(X[:, :2])
        assert all(parameter.requires_grad for parameter in model.parameters())
    assert recorded[::2] == [True, not cleared]


@pytest.mark.parametrize("rule", ["freeze", "freeze with flags"])
def test_flags_that_the_user_sets_in_mid_run_stay(rule, policy):
    model, optimizer = start()
    with gradsift.apply(model, optimizer, policy(RULES[rule] | {"until": 4})):
        for number in range(6):
            loss = model(X).sum()
            if number == 2:
                model.stem.requires_grad_(False)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert model.stem.weight.grad is None and not model.stem.weight.requires_grad
    assert model.branches[0][0].weight.grad is not None


def test_a_gradient_penalty_is_true_while_its_training_pass_drops_branches(policy):
    model, optimizer = start()
    with gradsift.apply(model, optimizer, policy(RULES["branch_drop"])):
        for _ in range(3):
            optimizer.zero_grad()
            slope = of_input(model, create_graph=True)[0]
            torch.testing.assert_close(slope, of_input(copy.deepcopy(model))[0])
            (model(X).sum() + slope.square().sum()).backward()
            optimizer.step()
    assert set(gradsift.load().frame("skips")["step"]) == {1, 2}


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("option", ["inputs", "create_graph"])
@pytest.mark.parametrize("rule", ["freeze with flags", "branch_drop", "highway in depth"])
def test_a_loop_with_no_training_pass_is_told_once_and_left_alone(rule, option, policy):
    def train(attach):
        model, optimizer = start()
        with attach(model, optimizer):
            for _ in range(4):
                step(model, optimizer, **{option: option != "inputs" or list(model.parameters())})
        return everything(model, optimizer)

    with warnings.catch_warnings(record=True, action="always") as caught:
        found = train(lambda *both: gradsift.apply(*both, policy(RULES[rule])))
    assert sum("nothing is skipped" in str(one.message) for one in caught) == 1
    assert found == train(lambda *_: contextlib.nullcontext())
    assert gradsift.load().frame("skips").empty


@pytest.mark.parametrize("rule", ["freeze", "branch_drop"])
def test_inputs_and_other_models_still_get_their_gradients(rule, policy):
    model, optimizer = start()
    before = nn.Linear(3, 3)
    with gradsift.apply(model, optimizer, policy(RULES[rule])):
        for _ in range(2):
            step(model, optimizer)
        model(before(X)).sum().backward()
        found, before.weight.grad = before.weight.grad, None
        plain = copy.deepcopy(model)
    if rule == "branch_drop":
        del plain.branches[:]
    plain(before(X)).sum().backward()
    torch.testing.assert_close(found, before.weight.grad)


@pytest.mark.parametrize("derivative", [False, True])
def test_the_advisor_clears_flags_only_if_the_profile_saw_no_other_derivative(derivative):
    case = zoo.DEEP
    model = case.new()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with gradsift.profile(model, optimizer, steps=40) as run:
        zoo.train(case, model, optimizer, 35, run)
        if derivative:
            torch.autograd.grad(case.loss(model), list(model.parameters()))
        zoo.train(case, model, optimizer, 5, run)
    store_as_a_real_run("gradsift.db")
    freezes = [rule for rule in gradsift.recommend(goal="fast").rules if rule.kind == "freeze"]
    assert {rule.clear_flags for rule in freezes} == {None if derivative else True}


def test_a_strict_export_is_not_taken_for_compiling(policy):
    model, optimizer = start()
    with gradsift.apply(model, optimizer, policy(RULES["branch_drop"])):
        step(model, optimizer)
        torch.export.export(model, (X,), strict=True)
        step(model, optimizer)
    assert gradsift.load().frame("skips").step.max() == 1
