"""From a finding to its evidence and its layers, in a browser."""

import dataclasses
import re

import pytest
from playwright.sync_api import expect

from gradsift import Policy
from gradsift.dashboard.run_cache import CachedRun
from tests.command import cli
from tests.dashboard.browsing import choose, drawn, figure, labels, open_tab, until, visit
from tests.dashboard.evidence.subject import BLOCKS, SPIKE, SPIKED

pytestmark = pytest.mark.browser
_CUT_OFF = """cells => cells.filter((cell) => cell.scrollWidth > cell.clientWidth).length"""


def names(page, grid):
    return page.locator(f".grid.{grid} .ag-cell a")


def click_point(page, chart, step, value, axis):
    area = page.locator(f".chart.{chart} .js-plotly-plot")
    at = "(a, v) => a._offset + a.d2p(v))(plot._fullLayout"
    x, y = (area.evaluate(f"plot => ({at}.{a}, {v})") for a, v in (("xaxis", step), (axis, value)))
    area.hover(position={"x": x, "y": y}, force=True)
    expect(area.locator(".hovertext")).to_be_visible()
    area.click(position={"x": x, "y": y}, force=True)


def test_from_the_overview_to_a_findings_layers(serve, page, sick_db):
    visit(page, f"{serve(sick_db)}/runs/1")
    worst = page.locator(".verdict")
    expect(worst.locator(".headline")).to_have_text("Parameters without a gradient, from step 0.")
    expect(worst).to_contain_text("What to doLook for an unused module")
    expect(worst).not_to_contain_text("sav")
    worst.get_by_role("link", name="and 7 more").click()
    expect(page.locator(".repeated")).to_contain_text("no gradient arrived")
    rows = labels(page, "heat-map")
    expect(rows).to_have_text([re.compile(rf"\D{n}\.spare$") for n in range(11)])

    page.get_by_role("link", name="Close").click()
    expect(page.locator(".repeated")).to_have_count(0)
    page.get_by_label("Filter by name").fill("blocks.1")
    expect(rows).to_have_text([re.compile(r"\D1\.")] * 4)
    assert len(set(rows.all_text_contents())) == 4
    expect(names(page, "layers").last).to_have_text(re.compile(r"\D1(\.attn)?$"))
    assert page.locator(".grid.layers .ag-cell-value").evaluate_all(_CUT_OFF) == 0
    page.get_by_label("Filter by name").fill("attn")
    choose(page, "Group by", "block")
    expect(rows).to_have_count(11)
    rows.nth(1).click()
    expect(rows).to_have_text([re.compile(rf"\D1\.attn\.{one}$") for one in ("query", "proj")])


def test_a_click_on_the_timeline_shows_which_layers_led(serve, page, sick_db):
    visit(page, f"{serve(sick_db)}/runs/1")
    drawn(page)
    click_point(page, "loss", SPIKE, 0, "yaxis2")
    expect(page.locator(".step")).to_contain_text(f"led by {BLOCKS}.{SPIKED}")
    expect(names(page, "leaders").first).to_contain_text(SPIKED)
    drawn(page)
    click_point(page, "timeline", 7, figure(page, "timeline", "data[0].y[7]"), "yaxis")
    expect(page.locator(".step")).to_contain_text("Step7Loss")
    until(page, "timeline", "plot.layout.shapes.at(-1).x0 === 7")
    page.get_by_role("link", name=f"spike at {SPIKE}").click()
    expect(page.locator(".step")).to_contain_text("led by")


def test_times_agree_and_every_page_fits_a_phone(serve, page, sick_db):
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, f"{serve(sick_db)}/runs/1")
    assert "The backward pass is 40% of a step." in cli("report", "--db", sick_db)
    for tab in ("Overview", "Timeline", "Redundancy", "Activations", "Model", "Layer", "Timing"):
        open_tab(page, tab)
        expect(page.locator(".sheet")).not_to_contain_text(re.compile(r"e\+\d+ m?s\b|`"))
        if tab in ("Overview", "Timing"):
            expect(page.locator(".tiles").first).to_contain_text(
                "30,034 msBackward share of a step40%"
            )
    expect(page.locator(".chart.icicle")).to_contain_text("backward12,000 ms · 40%")
    page.get_by_label("Filter by name").fill("type:Attention blocks.4")
    expect(names(page, "modules")).to_have_text([re.compile(r"4\.attn$")])


def test_from_the_tree_to_the_rule_for_a_module_in_a_dropped_branch(
    serve, page, sick_db, monkeypatch
):
    rule = {"kind": "branch_drop", "layers": f"{BLOCKS}.2.attn.proj", "rate": 0.5}
    report = CachedRun.report.fget

    def with_the_rule(run):
        return dataclasses.replace(report(run), policy=Policy(format=1, rules=[rule]))

    monkeypatch.setattr(CachedRun, "report", property(with_the_rule))
    visit(page, f"{serve(sick_db)}/runs/1/model")
    names(page, "tree").filter(has_text="0–10").click()
    names(page, "copies").nth(2).click()
    expect(page.locator(".path")).to_contain_text("blocks / 2")
    names(page, "tree").filter(has_text="norm").click()
    expect(page.locator(".treatment")).to_contain_text("Rule 1, branch drop")
    visit(page, page.url.replace("2.norm", "3.norm"))
    expect(page.locator(".treatment")).to_contain_text("No recommended rule touches")
