import numpy as np
import pytest
import torch
from torch import nn

import gradsift
from gradsift import advisor
from gradsift.advisor.analysis.spikes import SpikeDetector
from gradsift.store import locate, read_run
from tests.diagnosis.loops import loss_of, network, trained

CLIPS = {
    "by norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "by the largest element": lambda model: nn.utils.clip_grad_norm_(
        model.parameters(), 0.01, "inf"
    ),
    "one layer": lambda model: nn.utils.clip_grad_norm_(list(model[2].parameters()), 0.01),
    "twice": lambda model: [CLIPS[how](model) for how in ("by norm", "by value")],
}


@pytest.mark.parametrize("how", CLIPS)
def test_norms_before_clipping_equal_plain_autograds_even_with_a_nan(how):
    expected = []

    def take(model, optimizer, step):
        optimizer.zero_grad()
        loss_of(model).backward()
        if step == 3:
            model[2].bias.grad[0] = float("nan")
        clipped = model[2] if how == "one layer" else model
        expected.extend(one.grad.double().norm().item() for one in clipped.parameters())
        CLIPS[how](model)
        optimizer.step()

    found = trained(network(), 4, take, probes=False)
    frame = gradsift.load().frame("gradients")
    stored = (frame.query("layer == '2'") if how == "one layer" else frame).grad_norm_before_clip
    np.testing.assert_allclose(stored, expected, rtol=1e-4)
    assert [(one.kind, one.layers) for one in found] == [("nonfinite", ("2",))]


def test_every_spike_has_its_step_its_layers_and_its_end():
    def take(model, optimizer, step):
        optimizer.zero_grad()
        (loss_of(model) + 9 * (step in (40, 41)) + 20 * (step >= 70)).backward()
        model[2].weight.grad *= 500 if step == 25 else 1
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    [finding] = trained(network(nn.ReLU()), 75, take)
    assert (finding.kind, finding.first_step, finding.layers) == ("spike", 25, ("2",))
    found = advisor.report(read_run(locate(None))).spikes
    assert [(one.step, one.recovered_at) for one in found] == [(25, 26), (40, 42), (70, None)]
    assert [(bool(one.loss), bool(one.gradient)) for one in found] == [(0, 1), (1, 0), (1, 0)]
    assert "At step 70" in finding.evidence and "did not come back" in finding.evidence


@pytest.mark.parametrize("quantity", ["loss", "gradient"])
def test_a_noisy_falling_quantity_has_no_spike(quantity):
    random, detector = np.random.default_rng(0), SpikeDetector(quantity)
    values = (0.2 + 3 / (1 + np.arange(20_000) / 50)) * random.lognormal(0, 0.4, 20_000)
    assert not any(map(detector.add, values.tolist()))
    assert detector.add(40.0)


def test_layers_that_start_to_train_are_no_spike():
    def take(model, optimizer, step):
        model[:3].requires_grad_(step >= 25)
        optimizer.zero_grad()
        loss_of(model).backward()
        if step >= 25:
            model[0].weight.grad *= 30
        optimizer.step()

    assert trained(network(), 35, take) == []


def test_a_run_that_diverges_has_its_cause_first_and_its_effects_folded_in():
    model = network()
    found = trained(model, 40, optimizer=torch.optim.SGD(model.parameters(), 50.0))
    assert [one.kind for one in found] == ["update_too_large", "nonfinite"]
    assert "exploding" in found[0].explains and "also explains" in found[0].evidence
