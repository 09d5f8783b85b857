import math
import re
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

import gradsift
from gradsift.store import delete_run, locate
from tests import zoo

pytestmark = pytest.mark.browser


def labels(page, graph):
    """The vertical axis's labels, from the bottom up."""
    return page.locator(f"#{graph} .ytick text")


def test_the_downloaded_policy_is_the_one_shown_and_apply_accepts_it(serve, page, runs_db):
    page.goto(serve(runs_db))
    expect(page.locator("#verdict")).to_contain_text("should save")
    expect(labels(page, "heat-map").last).to_have_text("tokens")
    expect(page.locator("#times .bars .point")).to_have_count(4 * 20 + 1)
    expect(page.locator("#layers")).to_contain_text("blocks.0.attn.qkv")
    page.locator("#statistic").click()
    page.get_by_role("option", name="Cosine").click()
    expect(page.locator("#heat-hint")).to_contain_text("With the step before")

    with page.expect_download() as download:
        page.get_by_role("button", name="Download policy.yaml").click()
    download.value.save_as(download.value.suggested_filename)
    assert Path("policy.yaml").read_text() == page.locator("#policy").text_content()
    animal, model, optimizer = zoo.start("pre_ln")
    with gradsift.apply(model, optimizer, "policy.yaml", total_steps=20):
        zoo.train(animal, model, optimizer, 20)
    kinds = {rule.kind for rule in gradsift.Policy.load("policy.yaml").rules}
    assert set(gradsift.load().frame("skips")["rule"]) == kinds


def test_each_run_has_an_address(serve, page, runs_db):
    address = serve(runs_db)
    page.goto(f"{address}/runs/99")
    expect(page.locator("#message")).to_contain_text("has no run '99'")
    page.locator("#run").click()
    page.get_by_role("option", name="3: faster").click()
    expect(page.locator("#verdict")).to_contain_text("skipped work")
    expect(page).to_have_url(f"{address}/runs/3")
    page.reload()
    skipped = set(gradsift.load(runs_db).frame("skips")["layer"])
    names = [name for name, _ in zoo.start("pre_ln")[1].named_modules()]
    expect(labels(page, "heat-map")).to_have_text([name for name in names if name in skipped][::-1])
    expect(page.locator("#times")).to_be_hidden()


def test_a_choice_of_run_survives_being_overtaken_by_a_poll(serve, page, runs_db):
    address = serve(runs_db)
    page.goto(address)
    expect(page.locator("#verdict")).to_contain_text("should save")
    held = []

    def hold_the_choice(route):
        if held or "run.value" not in route.request.post_data_json["changedPropIds"]:
            route.continue_()
        else:
            held.append(route)

    page.route(re.compile("_dash-update-component"), hold_the_choice)
    page.locator("#run").click()
    page.get_by_role("option", name="2: baseline").click()
    expect(page).to_have_url(f"{address}/runs/2")
    expect(page.locator("#verdict")).to_contain_text("Nothing was skipped")
    assert held
    held[0].continue_()
    page.go_back()
    expect(page.locator("#verdict")).to_contain_text("should save")


def test_an_empty_database_says_how_to_start_and_then_shows_a_run_live(serve, page):
    animal, model, optimizer = zoo.start("mlp")
    gradsift.profile(model, optimizer).close()
    delete_run(locate(None), 1)
    page.goto(serve("gradsift.db"))
    expect(page.locator("#message")).to_contain_text("gradsift.profile(model, optimizer)")

    with gradsift.profile(model, optimizer):
        expect(page.locator("#summary")).to_contain_text("0 of 1000")
        zoo.train(animal, model, optimizer, 5)
        expect(page.locator("#verdict")).to_contain_text("Too few steps to recommend from: 5")
        expect(page.locator("#download")).to_be_disabled()
        expect(labels(page, "heat-map")).to_have_text(["4", "2", "0"])
        zoo.train(animal, model, optimizer, 25)
        expect(page.locator("#summary")).to_contain_text("30 of 1000")
    expect(page.locator("#summary")).to_contain_text("finished")


def test_names_stay_text_in_a_run_that_diverged(serve, page):
    name = "<img src=x onerror=alert(1)><b>&amp;"
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(layer.parameters())
    with gradsift.profile({name: layer}, optimizer, name=name) as run:
        for step in range(6):
            loss = layer(torch.ones(2)).sum() * (math.nan if step == 3 else 1)
            loss.backward()
            optimizer.step()
            run.log(**{name: loss})
    page.goto(serve("gradsift.db"))
    expect(page.locator("#summary")).to_contain_text(
        f"{name}, from step 3. Gradients were NaN or infinite at step 3"
    )
    for place in (
        labels(page, "heat-map"),
        labels(page, "times").last,
        page.locator("#metrics .legendtext"),
    ):
        expect(place).to_have_text(name)
    expect(page.locator("#layers")).to_contain_text(name)
