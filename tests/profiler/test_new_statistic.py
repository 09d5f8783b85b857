"""A statistic that is defined here alone, and listed, is measured, stored and shown."""

import csv
import io

import numpy as np
import pytest

import gradsift
from gradsift.advisor.analysis.layers import by_layer
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import router
from gradsift.dashboard.ui.links import Links
from gradsift.statistics import STATISTICS
from gradsift.statistics.base import Measurement, UpdateStatistic
from gradsift.statistics.combining import MeanOverElements
from gradsift.statistics.labels import Labels
from gradsift.store import locate, read_run
from tests import zoo
from tests.command import cli

STEPS = 4


class MeanMagnitude(UpdateStatistic):
    """The mean absolute value of the gradient's elements."""

    name = "mean_magnitude"
    combine = MeanOverElements()
    labels = Labels(
        title="Mean magnitude",
        description="The mean absolute value of a gradient element.",
        unit="absolute value",
    )

    def measure(self, update):
        return Measurement(update.mean(np.abs(update.gradient)))


@pytest.fixture
def listed():
    STATISTICS.append(MeanMagnitude)
    yield
    STATISTICS.remove(MeanMagnitude)


@pytest.fixture
def gradients(listed):
    """Profiles a run, and gives each step's gradients by name, in float64."""
    case, model, optimizer = zoo.start("mlp")
    steps = []
    with gradsift.profile(model, optimizer, detail="full", probes=False):
        for _ in range(STEPS):
            zoo.train(case, model, optimizer, 1)
            steps.append({n: p.grad.double().numpy().ravel() for n, p in model.named_parameters()})
    return steps


def page(address):
    return router.draw(RunCache(locate(None)), Links(), address).builder.parts


def test_it_is_the_last_column_of_the_table_and_of_the_csv(gradients):
    expected = [np.abs(gradient).mean() for step in gradients for gradient in step.values()]
    frame = gradsift.load().frame("gradients")
    assert frame.columns[-1] == "mean_magnitude"
    np.testing.assert_allclose(frame["mean_magnitude"], expected, rtol=1e-12)
    heading, *rows = csv.reader(io.StringIO(cli("export")))
    assert heading[-1] == "mean_magnitude"
    np.testing.assert_allclose([float(row[-1]) for row in rows], expected, rtol=1e-12)


def test_it_is_combined_by_layer_and_drawn_with_its_labels(gradients):
    expected = [np.abs(np.r_[step["0.weight"], step["0.bias"]]).mean() for step in gradients]
    combined = by_layer(read_run(locate(None)), "mean_magnitude")
    np.testing.assert_allclose(combined.values[:, 0], expected, rtol=1e-12)

    parts = page("/runs/1/redundancy?statistic=mean_magnitude")
    assert {"value": "mean_magnitude", "label": "Mean magnitude"} in parts["choices", "statistic"]
    assert MeanMagnitude.labels.description in str(parts["text", "heat-hint"])
    heat_map = parts["chart", "heat-map"]["data"][0]
    assert heat_map["customdata"][0] == pytest.approx(expected, rel=0.006)
    panels = page("/runs/1/layer?name=0")["chart", "statistics"]["layout"]["annotations"]
    assert "<b>Mean magnitude</b>, absolute value" in [panel["text"] for panel in panels]


def test_a_run_stored_before_it_existed_reads_as_unmeasured(request):
    case, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer, probes=False):
        zoo.train(case, model, optimizer, STEPS)
    request.getfixturevalue("listed")
    rows = list(csv.DictReader(io.StringIO(cli("export"))))
    assert [row["mean_magnitude"] for row in rows] == [""] * STEPS * len([*model.parameters()])
    heat_map = page("/runs/1/redundancy?statistic=mean_magnitude")["chart", "heat-map"]
    assert "Mean magnitude has not been measured" in heat_map["layout"]["annotations"][0]["text"]
    assert "Mean magnitude" not in str(page("/runs/1/layer?name=0")["chart", "statistics"])
