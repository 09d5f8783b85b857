"""What all pages share in a browser: the connection, pending edits, zoom, links and width."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from gradsift.dashboard.figures import lines
from gradsift.dashboard.pages import RUN_PAGES
from gradsift.dashboard.ui.links import Links
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.records import Metric, Model, Parameter, Row, Step, StepRecord
from gradsift.store import Writer, locate
from tests.dashboard.browsing import (
    CALLBACK,
    choose,
    download,
    drag,
    drawn,
    figure,
    labels,
    open_tab,
    until,
    visit,
)
from tests.store import runs

pytestmark = pytest.mark.browser
STEPS, LAYERS = 3000, 230
LOSS = 5 + np.sin(np.arange(STEPS))


def notice(page):
    return page.locator(".notice p:visible")


def threshold(page):
    return page.locator(".rule").get_by_label("Threshold")


@pytest.fixture(scope="module")
def large_db(tmp_path_factory):
    """More steps than a chart draws, and more layers than a heat map has rows."""
    db, names = tmp_path_factory.mktemp("large") / "large.db", [f"l{n}" for n in range(LAYERS)]
    parameters = tuple(Parameter(f"{name}.weight", 1, True) for name in names)
    model = Model("Net", parameters, ("", *names), tuple(names))
    writer = Writer(db, kind="profile", name=None, model=model, device="cpu", planned_steps=STEPS)
    for step, loss in enumerate(LOSS.tolist()):
        norms = Row(np.full(LAYERS, loss), np.ones(LAYERS, bool))
        writer.put(StepRecord(Step(step, 1.0, 0.1, 0.2), {"grad_norm": norms}))
        writer.put(Metric(step, "loss", loss))
    runs.finish(writer)
    return db


def test_a_live_run_catches_up_after_the_network_was_lost(serve, page, failing_requests):
    writer = runs.writer(locate(None))
    runs.put(writer, range(3))
    visit(page, f"{serve('gradsift.db')}/runs/1")
    expect(page.locator(".run-title")).to_contain_text("3 of 9")
    drawn(page)
    page.context.set_offline(True)
    expect(notice(page)).to_contain_text("does not answer")
    runs.put(writer, range(3, 9))
    runs.finish(writer)
    expect(page.locator(".run-title")).to_contain_text("3 of 9")
    page.context.set_offline(False)
    expect(page.locator(".run-title")).to_contain_text(re.compile("finished.* 9 steps"))
    expect(notice(page)).to_have_count(0)


def test_without_the_server_or_the_sign_in_nothing_stale_is_downloaded(
    serve, server, page, failing_requests, runs_db
):
    visit(page, f"{serve(runs_db)}/runs/1/policy?magnitude.on=true")
    drawn(page)
    files = []
    page.once("download", lambda file: files.append(file))
    for value, lose, problem in (
        ("0.25", server.stop, "does not answer"),
        ("0.35", lambda: serve(runs_db, token="sesame"), "no longer signed in"),
    ):
        lose()
        threshold(page).fill(value)
        page.get_by_role("button", name="Download policy.yaml").click()
        expect(notice(page)).to_contain_text(problem)
    page.get_by_role("button", name="Sign in again").click()
    page.get_by_label("Token").fill("sesame")
    page.keyboard.press("Enter")
    expect(threshold(page)).to_have_value("0.35")
    assert files == []
    assert "threshold: 0.35" in download(page)


def test_an_edit_counts_at_once_and_outlives_a_visit_to_another_tab(serve, page, runs_db):
    visit(page, f"{serve(runs_db)}/runs/1/policy")
    page.locator(".rule:has(input[id*=magnitude])").get_by_role("switch").press("Space")

    def type_and_click(text, selector):
        """With no time at all between the two."""
        threshold(page).select_text()
        page.evaluate(
            """([text, selector]) => {
              document.execCommand("insertText", false, text);
              document.querySelector(selector).click();
            }""",
            [text, selector],
        )

    with page.expect_download() as started:
        type_and_click("0.25", "[data-download]")
    assert "threshold: 0.25" in started.value.path().read_text()
    type_and_click("0.35", ".tabs a[href$=highway]")
    page.get_by_label("Required cosine").fill("0.75")
    open_tab(page, "Policy")
    expect(threshold(page)).to_have_value("0.35")
    expect(page.locator(".yaml")).to_contain_text("threshold: 0.35")
    expect(page).to_have_url(re.compile("cosine=0.75"))


def test_a_page_that_could_not_be_shown_is_not_remembered(dashboard, page):
    visit(page, f"{dashboard}/runs/1/layer?name=haed")
    visit(page, f"{dashboard}/runs/1/highway")
    open_tab(page, "Layer")


def test_a_slow_answer_is_given_up_for_a_later_click(serve, page, runs_db):
    visit(page, f"{serve(runs_db)}/runs/1/highway")
    held = []
    page.route(CALLBACK, lambda route: route.continue_() if held else held.append(route))
    with page.expect_request(CALLBACK):
        page.locator(".tabs").get_by_role("link", name="Timing").click()
    with page.expect_event("requestfailed"):
        open_tab(page, "Overview")
    expect(notice(page)).to_have_count(0)


def test_a_zoom_fetches_every_step_and_outlives_a_change_of_scale_and_a_link(serve, page, large_db):
    visit(page, f"{serve(large_db)}/runs/1")
    drawn(page)
    assert len(figure(page, "loss", "data[0].x")) < STEPS / 2
    drag(page, "loss", (0.4, 0.2), (0.6, 0.8))
    until(page, "loss", "plot.data[0].x[0] > 0")
    ranges = [figure(page, "loss", f"_fullLayout.{axis}axis.range") for axis in "xy"]
    steps = list(range(int(ranges[0][0]), int(ranges[0][1]) + 2))
    assert figure(page, "loss", "data[0].x") == steps
    assert figure(page, "loss", "data[0].y") == pytest.approx(LOSS[steps], rel=1e-3)
    page.get_by_label("Scale", exact=True).first.click()
    page.get_by_role("option", name=re.compile("^log", re.I)).click()
    for _ in range(2):
        until(page, "loss", "plot._fullLayout.yaxis.type === 'log'")
        x, y = (figure(page, "loss", f"_fullLayout.{axis}axis.range") for axis in "xy")
        assert [*x, *10 ** np.array(y)] == pytest.approx([*ranges[0], *ranges[1]])
        page.evaluate("sessionStorage.clear()")
        visit(page, page.url)
    drawn(page)
    page.locator(".chart.loss .nsewdrag").dblclick()
    until(page, "loss", "plot.data[0].x[0] < 8")
    assert "zoom" not in page.url


def test_a_resize_does_not_hide_the_zoom_before_it(serve, page, large_db):
    visit(page, f"{serve(large_db)}/runs/1")
    drawn(page)
    page.locator(".chart.loss .js-plotly-plot").evaluate("""(plot) => {
      plot.dispatchEvent(new PointerEvent("pointerdown"));
      Plotly.relayout(plot, { "xaxis.range": [100, 200] });
      Plotly.relayout(plot, { autosize: true });
    }""")
    expect(page).to_have_url(re.compile(r"zoom\.loss\.x=100_200"))


@pytest.mark.parametrize(
    ("query", "x", "y"),
    [
        ({"x": "2_4", "y": "10_100"}, [2, 4], [1, 2]),
        ({"x": "2_4", "y": "10_100", "of": "another metric"}, [2, 4], None),
        ({"y": "-5_100"}, None, [None, 2]),
        ({"x": "1_1", "y": "nan_2"}, None, None),
        ({"x": "a_b", "y": "1_2_3", "y9": "1_2"}, None, None),
        ({"x": "1e300_2e300"}, [1e300, 2e300], None),
    ],
)
def test_the_zoom_in_an_address(query, x, y):
    builder = PageBuilder({f"zoom.loss.{key}": text for key, text in query.items()}, Links())
    line = lines.Line("loss", np.arange(9), np.arange(1.0, 10), "red")
    chart = lines.curves([line], "step", "loss", span=builder.zoom("loss"), log=True)
    layout = builder.chart("loss", chart).figure["layout"]
    assert (layout["xaxis"].get("range"), layout["yaxis"].get("range")) == (x, y)


def test_a_name_on_an_axis_is_a_link_and_the_picker_has_every_layer(serve, page, large_db):
    visit(page, f"{serve(large_db)}/runs/1/redundancy?filter=l22")
    labels(page, "heat-map").first.click()
    picker = page.get_by_label("Layer", exact=True).first
    expect(picker).to_have_value("l22")
    choose(page, "Layer", f"l{LAYERS - 1}")
    expect(page).to_have_url(re.compile(f"name=l{LAYERS - 1}"))


def test_no_page_is_wider_than_a_phone(dashboard, page):
    page.set_viewport_size({"width": 390, "height": 800})
    paths = [f"runs/1/{slug}" for slug in RUN_PAGES]
    for path in (*paths, "runs/6", "runs/3/policy", "compare?a=2&b=3", "runs"):
        visit(page, f"{dashboard}/{path}")
        drawn(page)
