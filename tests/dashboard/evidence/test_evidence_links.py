"""What a sick run's pages open with, and where each kind of finding leads."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from gradsift import advisor
from gradsift.advisor.findings import CHECKS
from gradsift.dashboard.evidence.quantities import place_of
from gradsift.dashboard.run_cache import RunCache
from gradsift.records import Finding, Metric, Series
from gradsift.store import locate, read_run
from tests.command import cli
from tests.dashboard.evidence.subject import BLOCKS, links, parts, text, with_report
from tests.diagnosis.loops import network, trained

STEP, LAYERS = 14, tuple(f"{BLOCKS}.{n}.attn.query" for n in range(2, 8))
#: The chart that shows each page's evidence by step, and the table that shows it by layer.
VIEWS = {
    "timeline": ("timeline", "leaders"),
    "redundancy": ("heat-map", "layers"),
    "activations": ("heat-map", "outputs"),
    "model": (None, "flagged"),
    "timing": ("steps", "modules"),
}


@pytest.fixture
def run(cache):
    """With every quantity measured, as no single real run has."""
    run = cache.get(1)
    data, steps = run.data, run.data.series["std"].steps
    shape = (len(steps), len(data.model.modules))
    for name, series in data.series.items():
        if series.values.shape[1] == shape[1]:
            data.series[name] = Series(steps, np.full(shape, 0.5), np.ones(shape, bool))
    columns = dict.fromkeys(("data_ms", "page_faults", "communication_ms", "lag_ms"), 5)
    steps = [one._replace(**columns) for one in data.steps]
    model = dataclasses.replace(data.model, ranks=2, engine="DDP")
    run.data = dataclasses.replace(data, steps=steps, model=model)
    return run


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.kind)
def test_every_kind_leads_to_its_quantity_at_its_step_and_layers(cache, run, check):
    with_report(run, findings=(Finding(check.kind, "info", LAYERS, "Seen.", "Try.", STEP),))
    offered = links(parts(cache, "/runs/1")["findings"])
    page, title = place_of(check.statistic)
    assert offered["Evidence"].startswith(f"/runs/1/{page}?")
    shown, (chart, table) = parts(cache, offered["and 2 more"]), VIEWS[page]
    assert all(one in text(shown["repeated"]) for one in (check.title, "Seen.", "Try."))
    assert {row["key"][1:] for row in shown[table]} == set(LAYERS)
    if check.also:
        other = links(shown["repeated"])[place_of(check.also)[1]]
        assert check.title in text(parts(cache, other)["repeated"])
    if chart is None:
        return
    figure = shown["waits" if check.statistic in ("communication_ms", "lag_ms") else chart]
    assert [one["x0"] for one in figure["layout"]["shapes"] if one.get("name") == "step"] == [STEP]
    if chart == "heat-map":
        assert figure["layout"]["uirevision"].startswith(f"view {check.statistic} ")
        assert tuple(figure["data"][-1]["y"]) == LAYERS
    elif check.statistic != "backward_ms":
        drawn = str([figure["layout"], [one["name"] for one in figure["data"]]]).lower()
        assert title.lower().split()[-1] in drawn


def test_two_findings_of_a_kind_have_a_link_each_and_a_lost_one_says_so(cache, run):
    found = [Finding("not_updating", "info", LAYERS[:1], f"Seen {n}.", "", 0) for n in (1, 2)]
    with_report(run, findings=tuple(found))
    for number, row in enumerate(parts(cache, "/runs/1")["findings"], 1):
        assert f"Seen {number}." in text(parts(cache, links(row)["Evidence"])["repeated"])
    assert "no longer has" in text(parts(cache, "/runs/1/timing?finding=dead")["repeated"])


def test_an_error_opens_the_report_with_the_fix_for_its_cause():
    model = network()
    cause, error = trained(model, 25, optimizer=torch.optim.SGD(model.parameters(), 50.0))
    report = advisor.report(read_run(locate(None)))
    assert report.verdict == (
        f"NaN or infinite values, from step {error.first_step}. The likely cause is "
        f'"Updates that are too large", from step {cause.first_step}. {cause.advice}'
    )
    assert cli("report").split("\n\n")[1] == report.verdict


def test_a_warning_comes_before_a_saving_everywhere(runs_db):
    assert "should save" in advisor.report(read_run(runs_db, 1)).verdict
    cache = RunCache(runs_db)
    run = cache.get(1)
    run.data.series["grad_norm"].values[30] *= 1000
    report = run.report
    assert report.verdict.startswith("Spikes in the loss or the gradient, from step 30.")
    assert "sav" not in report.verdict and "should save" in report.advice
    shown = parts(cache, "/runs/1")
    assert "sav" not in text(shown["verdict"]) and "should save" in text(shown["advice"])
    assert cache.compute_verdict(run.info) == report.verdict


def test_a_policys_run_that_diverged_claims_no_saving(runs_db):
    data = read_run(runs_db, 3)
    losses = [Metric(step, "loss", 1.0 if step < 30 else math.nan) for step in range(40)]
    report = advisor.report(dataclasses.replace(data, metrics=losses))
    assert report.verdict.startswith("This run diverged: its loss is NaN or infinite from step 30.")
    assert "skipped work" in report.advice
