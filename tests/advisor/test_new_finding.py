"""A kind of finding that is defined here alone, and listed, shows up everywhere."""

import json

import pytest

import gradsift
from gradsift.advisor.findings import CHECKS
from gradsift.advisor.findings.check import Observation, check
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import router
from gradsift.dashboard.ui.links import Links
from gradsift.store import locate
from tests import zoo
from tests.command import cli


@check("Very large weights", statistic="weight_norm")
def large_weights(run):
    if found := run.flagged_by_median(run.series("weight_norm"), lambda norm: norm > 100):
        yield Observation(
            "warning",
            f"These layers have a weight norm of {min(found.values):.0f} or more.",
            "Check their initialisation, or add weight decay.",
            found,
        )


@pytest.fixture(autouse=True)
def listed():
    CHECKS.append(large_weights)
    yield
    CHECKS.remove(large_weights)


def profile_with_middle_layer_norm(norm):
    case, model, optimizer = zoo.start("mlp", lr=1e-4)
    model[2].weight.data *= norm / model[2].weight.data.norm()
    with gradsift.profile(model, optimizer, detail="full", probes=False):
        zoo.train(case, model, optimizer, 12)
    findings = json.loads(cli("report", "--json"))["findings"]
    return [finding for finding in findings if finding["kind"] == "large_weights"]


def test_it_is_reported_with_its_title_and_a_link_to_its_statistic():
    assert profile_with_middle_layer_norm(500) == [
        {
            "kind": "large_weights",
            "severity": "warning",
            "layers": ["2"],
            "evidence": "These layers have a weight norm of 500 or more.",
            "advice": "Check their initialisation, or add weight decay.",
            "first_step": 0,
            "time_at_stake": None,
            "explains": [],
        }
    ]
    assert "warning: Very large weights [large_weights], from step 0\nLayers: 2\n" in cli("report")
    cache = RunCache(locate(None))
    overview = str(router.draw(cache, Links(), "/runs/1").content)
    assert "Very large weights" in overview
    assert "/runs/1/redundancy?statistic=weight_norm" in overview
    assert "add weight decay" in str(router.draw(cache, Links(), "/runs/1/layer?name=2").content)


def test_it_is_not_reported_for_a_run_without_the_problem():
    assert profile_with_middle_layer_norm(5) == []


def test_the_listed_checks_have_distinct_kinds():
    assert len({one.kind for one in CHECKS}) == len(CHECKS)
