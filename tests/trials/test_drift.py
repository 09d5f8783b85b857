"""A trial's saving is the policy's, whatever the machine's speed does. The times are made up."""

import dataclasses

import numpy as np
import pytest

from gradsift import advisor
from gradsift.advisor.comparison.runs import control_steps
from gradsift.records import FORWARD_PASS, Series, Skip, Step
from tests.advisor.test_verdicts import arms

STEPS = 1000
AT = np.arange(STEPS)
#: For each step: how many of four layers are skipped, each of which costs a tenth of a step.
POLICIES = {
    "stages": np.searchsorted([100, 310, 520], AT, side="right"),
    "at random": np.random.default_rng(0).integers(0, 5, STEPS) * (AT >= 100),
}
#: For the baseline and the policy's run: how slow the machine is at each step.
DRIFTS = {
    "between the runs": (1, 1.3),
    "slower and slower": (1 + 0.3 * AT / STEPS, 1.3 + 0.3 * AT / STEPS),
    "just as more is skipped": (1, 1 + 0.2 * POLICIES["stages"]),
    "a neighbour during the policy": (1, np.where((AT > 600) & (AT < 900), 1.8, 1)),
    "a neighbour during the baseline": (np.where((AT > 160) & (AT < 430), 1.8, 1), 1),
}


def pair(skipped, slow=(1, 1), seed=0, noise=0.01, rule="freeze", overhead=0.0, forward=0.3):
    """The baseline, the policy's run, and the true saving. Batches differ, and grow in size."""
    random = np.random.default_rng(seed)
    batches = 100 * random.uniform(0.5, 1.5, STEPS) * (1 + AT / STEPS)
    work = batches, batches * (1 - 0.1 * skipped + overhead)
    runs = []
    for [data], ms, factor, share in zip(arms(([1], [1])), work, slow, (0, overhead), strict=True):
        factor = factor * np.exp(random.normal(0, noise, STEPS))
        steps = map(Step, range(STEPS), ms * factor, share * batches * factor, np.ones(STEPS))
        passes = forward * batches * factor * np.exp(random.normal(0, noise, STEPS))
        series = {FORWARD_PASS: Series(AT, passes[:, None], np.isfinite(passes)[:, None])}
        runs.append(dataclasses.replace(data, steps=list(steps), series=data.series | series))
    skips = [Skip(n, rule, np.arange(4) < count) for n, count in enumerate(skipped) if count]
    weighted = work * np.broadcast_to(slow[0], STEPS)
    return (
        [runs[0]],
        [dataclasses.replace(runs[1], skips=skips)],
        1 - np.divide(*weighted.sum(1)[::-1]),
    )


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("drift", DRIFTS)
def test_drift_enters_neither_the_saving_nor_the_controls_steps(policy, drift):
    *runs, saving = pair(POLICIES[policy], DRIFTS[drift], overhead=0.01)
    by_clock, found = advisor.compare(*runs), advisor.compare(*runs, without_drift=True)
    assert abs(by_clock.measured_saving - saving) > 0.1
    assert found.measured_saving == pytest.approx(saving, abs=0.02)
    assert control_steps(*runs, STEPS, without_drift=True) == round(
        STEPS * (1 - found.measured_saving)
    )
    assert f"By the clock, the policy saved {by_clock.measured_saving:.1%}" in str(found)


def test_noise_on_a_steady_machine_is_seldom_taken_for_drift():
    changed = 0
    for seed in range(10):
        *runs, _ = pair(POLICIES["stages"], seed=seed, noise=0.3)
        by_clock = control_steps(*runs, STEPS)
        changed += abs(control_steps(*runs, STEPS, without_drift=True) - by_clock) > 5
    assert changed <= 1


def test_a_speed_that_swings_all_through_both_runs_is_taken_out():
    for seed in range(5):
        swings = np.exp(np.random.default_rng(seed).normal(0, 0.2, (2, 25))).repeat(40, axis=1)
        *runs, saving = pair(POLICIES["stages"], swings * [[1], [1.3]], seed)
        found = advisor.compare(*runs, without_drift=True)
        assert found.measured_saving == pytest.approx(saving, abs=0.02)


@pytest.mark.parametrize("hidden", [1, 1.03])
def test_a_policys_own_cost_is_not_taken_for_drift(hidden):
    *runs, _ = pair(POLICIES["stages"], (1, hidden), overhead=0.05)
    assert control_steps(*runs, STEPS, without_drift=True) == control_steps(*runs, STEPS)


def test_savings_that_differ_from_seed_to_seed_get_a_note():
    [a], [b], _ = pair(POLICIES["stages"])
    [c], [d], _ = pair(POLICIES["stages"] // 3)
    assert "is uncertain" in str(advisor.compare([a, c], [b, d], without_drift=True))
    assert "is uncertain" not in str(advisor.compare([a, c], [b, b], without_drift=True))


def test_highways_own_forward_pass_is_not_taken_for_drift():
    *runs, _ = pair(1 * (AT >= 100), (1, np.where(AT >= 100, 0.5, 1)), rule="highway")
    assert control_steps(*runs, STEPS, without_drift=True) == control_steps(*runs, STEPS)


def test_without_forward_times_the_warm_up_shows_the_drift():
    *runs, saving = pair(POLICIES["stages"], (1, 1.3), forward=np.nan)
    found = advisor.compare(*runs, without_drift=True)
    assert found.measured_saving == pytest.approx(saving, abs=0.01)


def test_with_no_warm_up_either_it_goes_by_the_clock_and_says_so():
    *runs, _ = pair(np.full(STEPS, 3), (1, 1.2), forward=np.nan)
    found = advisor.compare(*runs, without_drift=True)
    assert found.measured_saving == pytest.approx(1 - 0.7 * 1.2, abs=0.01)
    assert "cannot be told from the saving" in str(found)
