"""A model that changes in mid-run is followed, with right values, and is left as it was."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import gradsift
from gradsift import advisor
from gradsift.attach.model.target import Target
from gradsift.profiler.run import ProfileRun
from gradsift.store import locate, read_run
from tests.reference import (
    Reference,
    assert_matches,
    by_step_and_parameter,
    everything,
    seed_everything,
)

CHANGE, STEPS = 4, 13


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(10, 14), nn.Linear(14, 10)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def start():
    seed_everything()
    model = nn.Sequential(nn.Linear(6, 10), Block(), Block(), nn.Linear(10, 3))
    return model, torch.optim.AdamW(model.parameters(), 1e-2)


def loss_of(forward):
    x = torch.randn(9, 6)
    return F.cross_entropy(forward(x), x[:, :3].argmax(1))


def hold(optimizer, module):
    optimizer.add_param_group({"params": list(module.parameters())})


def new_head(model, optimizer):
    model[3] = nn.Linear(10, 5)
    hold(optimizer, model[3])


def appended(model, optimizer):
    hold(optimizer, model.append(nn.Linear(3, 4))[-1])


def new_weight(model, optimizer):
    del optimizer.state[model[0].weight]
    model[0].weight = nn.Parameter(torch.randn(10, 6))
    optimizer.param_groups[0]["params"][0] = model[0].weight


def new_block(model, optimizer):
    model[1] = nn.Sequential(Block(), nn.LayerNorm(10))
    hold(optimizer, model[1])


def quantized(model, optimizer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
        torch.ao.quantization.prepare_qat(model, inplace=True)


def train(change, detail="full", *, by_grad=False):
    model, optimizer = start()
    seen, forward = Reference(model), model
    with gradsift.profile(model, optimizer, detail=detail) if detail else contextlib.nullcontext():
        for step in range(STEPS):
            if step == CHANGE:
                before = dict(model.named_parameters())
                forward = change(model, optimizer) or model
                seen.forget(n for n, p in model.named_parameters() if p is not before.get(n))
            optimizer.zero_grad()
            if by_grad:
                weights = list(model.parameters())
                gradients = torch.autograd.grad(loss_of(forward), weights)
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight.grad = gradient
            else:
                loss_of(forward).backward()
            seen.gradients()
            optimizer.step()
            seen.updated()
    return seen, everything(model, optimizer)


def stored():
    return read_run(locate(None))


@pytest.mark.parametrize("change", [new_head, appended, new_weight, new_block, quantized])
def test_a_changed_model_has_right_values_and_trains_as_unwatched(change):
    reference, state = train(change, None)
    assert train(change)[1] == state
    assert_matches(gradsift.load(), reference)
    data = stored()
    assert f"The model or its optimizer changed before step {CHANGE}." in data.info.notes
    assert not any("No step was timed" in note for note in data.info.notes)
    first = [name for name, _ in start()[0].named_parameters()]
    assert [parameter.name for parameter in data.model.parameters][: len(first)] == first
    assert len(data.model.branches) == 2
    assert data.probes[-1].step > CHANGE
    kinds = {finding.kind for finding in advisor.report(data).findings}
    assert not kinds & {"no_gradient", "not_in_optimizer"}


def test_new_modules_get_timings_and_kernels():
    train(new_block, "standard")
    for table in ("timings", "kernels"):
        rows = gradsift.load().frame(table)
        assert rows[rows["layer"] == "1.0.up"]["step"].min() > CHANGE
        assert rows[rows["layer"] == "1.up"]["step"].max() < CHANGE


def test_a_change_is_followed_in_a_loop_without_backward():
    reference, _ = train(appended, by_grad=True)
    assert_matches(gradsift.load(), reference)


def test_a_parameter_that_moves_keeps_its_history_under_its_new_name():
    def remove_block(model, optimizer):
        del model[1]

    reference, _ = train(remove_block)
    ours, theirs = by_step_and_parameter(gradsift.load()), reference.frame()
    assert ours.index.is_unique
    for now, earlier in (("1.up.weight", "2.up.weight"), ("2.bias", "3.bias")):
        expected = [theirs["grad_norm"][n, earlier if n < CHANGE else now] for n in range(STEPS)]
        np.testing.assert_allclose(ours["grad_norm"][:, now], expected, rtol=1e-5)
    assert list(ours["grad_norm"][:, "1.up (removed).weight"].index) == list(range(CHANGE))
    advisor.report(stored())


def test_a_parametrized_layer_is_followed():
    def normalized(model, optimizer):
        hold(optimizer, parametrizations.weight_norm(model[3]).parametrizations)

    reference, _ = train(normalized)
    assert_matches(gradsift.load(), reference)


@pytest.mark.parametrize("held", [True, False])
def test_whether_the_optimizer_holds_a_layer_is_judged_by_the_latest_state(held):
    model, _ = start()
    optimizer = torch.optim.SGD(model[:3].parameters(), 0.01)
    with gradsift.profile(model, optimizer):
        for step in range(STEPS):
            if step == CHANGE and held:
                hold(optimizer, model[3])
            model.zero_grad()
            loss_of(model).backward()
            optimizer.step()
    kinds = {finding.kind for finding in advisor.report(stored()).findings}
    assert ("not_in_optimizer" in kinds) != held


def compiled_whole(model, optimizer):
    return torch.compile(model, backend="eager")


def compiled_in_place(model, optimizer):
    model[1].compile(backend="eager")


def compiled_forward(model, optimizer):
    model[1].forward = torch.compile(model[1].forward, backend="eager")


def compiled_function(model, optimizer):
    return torch.compile(lambda x: model(x) * 1, backend="eager")


@pytest.mark.parametrize(
    "change", [compiled_whole, compiled_in_place, compiled_forward, compiled_function]
)
def test_after_compiling_in_mid_run_the_layers_are_timed_eagerly(change):
    torch.compiler.reset()
    reference, _ = train(change)
    assert_matches(gradsift.load(), reference)
    assert set(gradsift.load().frame("timings")["step"]) == {2, CHANGE + 3, CHANGE + 8}
    assert stored().graph.eager and len(stored().model.branches) == 2


def test_a_model_that_never_settles_keeps_its_numbers_and_few_notes():
    model, optimizer = start()
    heads = [model[3], nn.Linear(10, 3)]
    hold(optimizer, heads[1])
    with gradsift.profile(model, optimizer):
        for step in range(30):
            model[3] = heads[step % 2]
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
    data = stored()
    assert data.series["grad_norm"].measured.shape == (30, 12)
    assert data.series["grad_norm"].measured.all()
    assert len(data.info.notes) == 11


def test_a_run_is_told_once_before_the_forward_pass_and_never_of_stand_ins(monkeypatch):
    events = []
    monkeypatch.setattr(ProfileRun, "_on_model_changed", lambda _: events.append("changed"))
    model, optimizer = start()
    model[0].register_forward_hook(lambda *_: events.append("forward"))

    def functional(x):
        return torch.func.functional_call(model, {"0.bias": 2 * model[0].bias}, x)

    with gradsift.profile(model, optimizer, detail="light"):
        for step in range(4):
            if step in (0, 2):
                new_head(model, optimizer)
            optimizer.load_state_dict(optimizer.state_dict())
            loss_of(functional if step else model).backward()
            optimizer.step()
    assert events == ["changed", "forward", "forward", "forward", "changed", "forward"]


def test_a_reader_who_follows_the_run_sees_its_series_grow():
    model, optimizer = start()
    with gradsift.profile(model, optimizer) as run:
        for step in range(STEPS):
            if step == CHANGE:
                assert run._writer.flush(10)
                known = stored()
                appended(model, optimizer)
            loss_of(model).backward()
            optimizer.step()
    followed, whole = read_run(locate(None), known=known), stored()
    for name, series in whole.series.items():
        np.testing.assert_array_equal(followed.series[name].values, series.values)
    assert whole.series["grad_norm"].measured[:, -1].tolist() == [n >= CHANGE for n in range(STEPS)]


def test_an_unchanged_model_is_not_walked_again(monkeypatch):
    monkeypatch.setattr(Target, "refresh", lambda _: pytest.fail("It was walked."))
    train(lambda *_: None)
