import re
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

import gradsift
from gradsift.advisor.cost.pricing import predict
from gradsift.store import read_run
from tests import zoo
from tests.dashboard.browsing import (
    CALLBACK,
    choose,
    drag,
    drawn,
    figure,
    labels,
    open_tab,
    until,
    visit,
)
from tests.dashboard.names import HOSTILE
from tests.forking import FORKED_PYTHON

pytestmark = pytest.mark.browser
TABS = ["Overview", "Redundancy", "Layer", "Timing", "Highway", "Policy"]


@pytest.mark.parametrize(
    ("run", "first_layer", "highway"),
    [
        (1, "tokens", "4 residual connections"),
        (4, "stem", "2 residual connections"),
        (5, "embed", "time steps"),
    ],
)
def test_every_page_of_a_profile(serve, page, zoo_db, run, first_layer, highway):
    before = Path(zoo_db).read_bytes()
    visit(page, f"{serve(zoo_db)}/runs/{run}")
    expect(page.locator(".chart.step-parts")).to_contain_text("backward")
    open_tab(page, "Redundancy")
    expect(labels(page, "heat-map").first).to_have_text(first_layer)
    page.locator(".grid.layers").get_by_role("link", name=first_layer).click()
    expect(page.get_by_label("Layer", exact=True).first).to_have_value(first_layer)
    expect(page.locator(".chart.statistics")).to_contain_text("Update ratio")
    expect(page.locator(".grid.kernels")).to_contain_text("aten::")
    open_tab(page, "Timing")
    expect(page.locator(".chart.icicle")).to_contain_text("input gradient")
    open_tab(page, "Highway")
    expect(page.locator(".advice")).to_contain_text(highway)
    expect(page.locator(".chart.cosines")).to_contain_text("γ = 0.2")
    open_tab(page, "Policy")
    expect(page.locator(".yaml")).to_contain_text("format: 1")
    assert Path(zoo_db).read_bytes() == before


def test_a_diverged_run_whose_names_stay_text(serve, page, zoo_db):
    visit(page, serve(zoo_db))
    expect(page.locator("h1")).to_have_text(HOSTILE[0])
    expect(page.locator(".verdict")).to_contain_text("NaN or infinite values, from step 20")
    finding = page.locator(".finding").first
    expect(finding).to_contain_text("error")
    expect(page.locator(".chart.loss .shapelayer path")).to_have_count(1)
    finding.get_by_role("link", name="Evidence").click()
    page.locator(".repeated").get_by_role("link", name="Gradient norm").click()
    expect(labels(page, "heat-map")).to_contain_text(["img src=x onerror=alert", *HOSTILE[1:]])
    assert figure(page, "heat-map", "data[1].z[0]") == [None] * 20 + [1] * 5
    box = page.locator(".chart.heat-map .nsewdrag").first.bounding_box()
    page.mouse.click(box["x"] + 20, box["y"] + box["height"] - 10)
    for _ in range(2):
        expect(page.get_by_label("Layer", exact=True).first).to_have_value(HOSTILE[2])
        page.reload()
    for name in TABS:
        open_tab(page, name)
    open_tab(page, "Highway")
    expect(page.locator(".why")).to_contain_text("no residual connection")
    page.locator(".bar").get_by_role("link", name="Runs").click()
    expect(page.locator(".grid.runs")).to_contain_text(HOSTILE[0])
    expect(page.locator("img")).to_have_count(0)


def test_controls_change_the_policy_and_the_download_is_what_is_shown(serve, page, runs_db):
    visit(page, f"{serve(runs_db)}/runs/1/policy")
    expect(page.locator(".outcome")).to_contain_text("It is the recommendation")

    def download():
        with page.expect_download() as started:
            page.get_by_role("button", name="Download policy.yaml").click()
        started.value.save_as(started.value.suggested_filename)
        assert Path("policy.yaml").read_text() == page.locator(".yaml pre").text_content()
        return gradsift.Policy.load("policy.yaml")

    recommended = download()
    assert recommended == gradsift.recommend(runs_db)
    before = figure(page, "skip-map", "data[0].z")
    rule = page.locator(".rule", has_text="magnitude")
    rule.get_by_role("switch").press("Space")
    rule.get_by_label("Threshold").fill("5")
    expect(page.locator(".yaml")).to_contain_text("threshold: 5")
    expect(page.locator(".outcome")).to_contain_text("skips” guard would hold a rule back")
    rule.get_by_role("slider", name="Start").press("ArrowRight")
    expect(page.locator(".outcome")).to_contain_text("“Warm-up” guard holds rule “magnitude”")
    assert figure(page, "skip-map", "data[0].z") != before

    page.reload()
    expect(rule.get_by_label("Threshold")).to_have_value("5")
    edited = download()
    assert edited.rules[:-1] == recommended.rules
    saving = predict(edited, read_run(runs_db, 1), 10_000)
    assert edited.predicted.time_saved == round(saving, 3)
    expect(page.locator(".outcome")).to_contain_text(f"save {saving:.1%}")
    case, model, optimizer = zoo.start("pre_ln")
    with pytest.warns(match="guard held"), gradsift.apply(model, optimizer, edited, total_steps=20):
        zoo.train(case, model, optimizer, 20)
    assert set(gradsift.load().frame("skips")["rule"]) == {rule.kind for rule in edited.rules}

    rule.get_by_label("Layers").first.fill("blokcs")
    page.keyboard.press("Enter")
    expect(page.locator(".outcome")).to_contain_text("no layer is named 'blokcs'")
    expect(page.locator(".yaml")).to_be_empty()
    page.get_by_role("link", name="balanced").click()
    expect(page.locator(".outcome")).to_contain_text("It is the recommendation")
    expect(rule.get_by_role("switch")).not_to_be_checked()


def test_runs_are_searched_picked_and_compared_from_the_keyboard(serve, page, zoo_db):
    visit(page, f"{serve(zoo_db)}/runs")
    expect(page.locator(".ag-row", has_text="watched")).to_contain_text("should save")
    page.get_by_label("Search").fill("apply")
    expect(page.locator(".ag-cell[col-id=name]")).to_have_count(2)
    for name in ("faster", "baseline"):
        page.locator(".ag-cell[col-id=name]", has_text=name).press("Space")
    page.get_by_role("link", name="Compare the selected runs").press("Enter")
    expect(page).to_have_url(re.compile(r"/compare\?a=2&b=3"))
    drawn(page)
    expect(page.locator(".chart.by-time .legendtext")).to_have_text(["baseline", "policy"])
    skipped = set(gradsift.load(zoo_db, run=3).frame("skips")["layer"])
    assert set(figure(page, "skip-map", "data[0].y")) >= skipped
    choose(page, "Control (a shorter run)", "1: watched")
    expect(page.locator(".chart.by-time .legendtext")).to_have_count(3)
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value("apply")
    page.locator(".ag-cell[col-id=name]", has_text="faster").press("Enter")
    expect(page.locator(".verdict")).to_contain_text("skipped work")
    expect(page.locator(".tabs a")).to_have_text(["Overview", "Policy"])
    open_tab(page, "Policy")


def test_an_empty_database_and_then_a_live_run_that_keeps_zoom_and_controls(serve, page):
    visit(page, serve("gradsift.db"))
    expect(page.locator(".message")).to_contain_text("gradsift.profile(model, optimizer")
    assert not Path("gradsift.db").exists()
    case, model, optimizer = zoo.start("pre_ln")
    with gradsift.profile(model, optimizer) as run:
        expect(page.locator(".run-title")).to_contain_text("0 of 1,000")
        for name in TABS:
            open_tab(page, name)
        expect(page.locator(".why")).to_contain_text("Too few steps")
        zoo.train(case, model, optimizer, 25, run)
        expect(page.locator(".run-title")).to_contain_text("25 of")
        page.locator(".rule", has_text="fisher").get_by_role("switch").press("Space")
        expect(page.locator(".yaml")).to_contain_text("kind: fisher")
        zoo.train(case, model, optimizer, 5, run)
        expect(page.locator(".run-title")).to_contain_text("30 of")
        expect(page.locator(".yaml")).to_contain_text("kind: fisher")
        for name in reversed(TABS):
            open_tab(page, name)

        open_tab(page, "Redundancy")
        choose(page, "Group by", "block")
        expect(labels(page, "heat-map").nth(3)).to_have_text("blocks.1")
        answers = []

        def note(response):
            if CALLBACK.search(response.url):
                answers.append(response)

        page.on("response", note)
        zoo.train(case, model, optimizer, 5, run)
        until(page, "heat-map", "plot.data[0].z[0].length === 35")
        page.remove_listener("response", note)
        sent = [one.json()["response"].get('{"chart":"heat-map"}') for one in answers]
        assert {"__dash_patch_update" in one["figure"] for one in sent if one} == {True}
        patched = figure(page, "heat-map", "data[0].z")
        visit(page, page.url)
        drawn(page)
        assert figure(page, "heat-map", "data[0].z") == patched

        drag(page, "heat-map", (0.1, 0.2), (0.45, 0.2))
        until(page, "heat-map", "plot.layout.uirevision.includes('(')")
        zoomed = figure(page, "heat-map", "_fullLayout.xaxis.range")
        assert 0 < zoomed[0] < zoomed[1] < 20
        zoo.train(case, model, optimizer, 5, run)
        expect(page.locator(".run-title")).to_contain_text("40 of")
    expect(page.locator(".run-title")).to_contain_text("finished")
    assert figure(page, "heat-map", "_fullLayout.xaxis.range") == pytest.approx(zoomed)
    expect(page.get_by_label("Group by").first).to_have_value("block")


def test_what_cannot_be_shown_gets_a_message(serve, page, runs_db):
    shutil.copy(runs_db, "broken.db")
    with sqlite3.connect("broken.db") as connection:
        connection.execute("UPDATE documents SET body = '{' WHERE run_id = 2")
    address = serve("broken.db")
    for path, message in {
        "/runs/99": "has no run '99'",
        "/runs/2": "is damaged",
        "/runs/1/layer?name=haed": "nearest names are head",
        "/runs/1/policy?from=xx": "cut short",
        "/compare?a=1&b=77": "has no run '77'",
        "/nowhere": "no page /nowhere",
    }.items():
        visit(page, address + path)
        expect(page.locator(".problem")).to_contain_text(message)
    page.get_by_role("link", name="See all runs").click()
    expect(page.locator(".ag-row[row-id='2']")).to_contain_text("is damaged")


@pytest.mark.parametrize("run", ["1", "3", "6"])
def test_the_offline_report(browser, zoo_db, run):
    command = [FORKED_PYTHON, "-m", "gradsift", "report", "--html", "r.html", "--run", run]
    subprocess.run([*command, "--db", zoo_db], check=True)
    page, faults, address = browser.new_page(offline=True), [], Path("r.html").absolute().as_uri()
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("request", lambda one: one.url.startswith((address, "data:")) or faults.append(one.url))
    page.goto(address)
    expect(page.locator("h1")).to_have_text(gradsift.load(zoo_db, run=run).name)
    links = "a:not(.modebar-btn)"  # In Plotly 6.0, a chart's own buttons are anchors.
    unwanted = f".chart:not(:has(.main-svg)), img, {links}, button.button"
    expect(page.locator(unwanted)).to_have_count(0)
    expect(page.locator(".yaml")).to_contain_text("format: 1")
    if run != "3":
        expect(page.locator(".chart.heat-map .hm image").first).to_be_attached()
        expect(page.locator(".chart.icicle")).to_contain_text("forward")
    page.close()
    assert faults == []
