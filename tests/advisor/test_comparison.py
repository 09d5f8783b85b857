import dataclasses

import pytest

import gradsift
from gradsift import advisor
from gradsift.records import Metric, Step
from gradsift.store import read_run


def timed(data, wall_ms, overhead_ms=0.0, traced=(), count=100, loss=lambda step: step):
    steps = [
        Step(n, 999.0 if n == 0 or n in traced else wall_ms, overhead_ms, 1.0, traced=n in traced)
        for n in range(count)
    ]
    metrics = [Metric(n, "loss", loss(n)) for n in range(count)]
    return dataclasses.replace(data, steps=steps, metrics=metrics)


def test_the_profilers_cost_does_not_flatter_a_policy_but_the_policys_own_counts(runs_db):
    watched = timed(read_run(runs_db, 1), 120.0, 20.0, traced=(2, 7))
    faster = timed(read_run(runs_db, 3), 75.0, 5.0)
    found = advisor.compare([watched], [faster])
    assert found.measured_saving == pytest.approx(0.25)
    assert found.predicted_saving == gradsift.recommend(runs_db).predicted.time_saved
    assert found.b.metrics == {"loss": 89.5}


def test_a_policy_written_by_hand_is_priced_on_the_profile(runs_db):
    by_hand = '{"format": 1, "rules": [{"kind": "branch_drop", "rate": 0.5}]}'
    faster = dataclasses.replace(read_run(runs_db, 3), policy=by_hand)
    assert 0 < advisor.compare([read_run(runs_db, 1)], [faster]).predicted_saving < 0.5
    assert advisor.compare([read_run(runs_db, 2)], [faster]).predicted_saving is None


@pytest.mark.parametrize("sign", [1, -1])
def test_time_to_a_target_goes_by_the_mean_of_twenty_steps(sign, runs_db):
    baseline = timed(read_run(runs_db, 2), 100.0, loss=lambda step: sign * (100 - step))
    faster = timed(read_run(runs_db, 3), 50.0, loss=lambda step: sign * (110 - step))
    mode = "min" if sign > 0 else "max"
    found = advisor.compare([baseline], [faster], mode=mode)
    assert found.target == sign * 20.5
    assert (found.a.seconds_to_target, found.b.seconds_to_target) == pytest.approx((9.0, 5.0))
    found = advisor.compare([baseline], [faster], mode=mode, target=sign * 15)
    assert (found.a.seconds_to_target, found.b.seconds_to_target) == (pytest.approx(9.6), None)
