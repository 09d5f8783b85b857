import contextlib
import dataclasses
import json
import re
import shlex
import sqlite3
from urllib.parse import urlencode

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import gradsift
from gradsift.advisor.cost.affected import rules_touching
from gradsift.advisor.cost.pricing import predict
from gradsift.dashboard.pages import highway as highway_page
from gradsift.dashboard.pages import policy as policy_page
from gradsift.dashboard.run_cache import CachedRun
from gradsift.dashboard.ui.links import Links
from gradsift.dashboard.ui.page_builder import PageBuilder
from gradsift.policy.schema import from_text
from gradsift.records import RecurrentTiming
from gradsift.store import documents, locate, read_run
from tests import zoo
from tests.dashboard.browsing import download, drawn, figure, open_tab, until, visit
from tests.rows.cases import CASES
from tests.rows.test_profile import profiled, with_large_products

PHONE = {"width": 390, "height": 800}


def parts(run, draw=policy_page.draw, db="runs.db", **query):
    """The text of each part of a page, without a browser."""

    def text(node):
        if isinstance(node, list):
            return "".join(map(text, node))
        return text(node.children) if hasattr(node, "children") else node or ""

    builder = PageBuilder(query, Links(), locate(db))
    draw(builder, run)
    return {name: text(part) for (kind, name), part in builder.parts.items() if kind == "text"}


@pytest.fixture(scope="module")
def profile(runs_db):
    return CachedRun(read_run(runs_db, 1))


@pytest.mark.browser
@pytest.mark.filterwarnings("ignore:The predicted saving is unreliable")
def test_steps_outlive_a_goal_errors_use_labels_and_a_branch_shows_its_rate(
    dashboard, page, zoo_db
):
    visit(page, f"{dashboard}/runs/1/policy?goal=balanced")
    page.get_by_label("Steps in the run").fill("200")
    page.get_by_role("link", name="fast").click()
    expect(page.locator(".pill[aria-current=true]")).to_have_text("fast")
    expect(page.get_by_label("Steps in the run")).to_have_value("200")
    expect(page.locator(".trial-command")).to_contain_text("--total-steps 200 ")
    advised = gradsift.recommend(zoo_db, run=1, goal="fast", total_steps=200)
    assert from_text(download(page), "yaml", "It") == advised

    page.get_by_label("Fewest steps between skips").fill("0")
    expect(page.locator(".outcome")).to_contain_text("“Fewest steps between skips”: must be")
    expect(page.locator(".trial-command pre")).to_have_count(0)

    page.set_viewport_size(PHONE)
    start = gradsift.Policy(format=1, rules=[{"kind": "branch_drop", "rate": 0.4}])
    visit(page, f"{dashboard}/runs/1/policy?{urlencode({'from': policy_page._pinned(start)})}")
    drawn(page)
    rows = dict(zip(*(figure(page, "skip-map", f"data[0].{key}") for key in "yz"), strict=True))
    for layer in ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.up", "mlp.down"):
        assert np.mean(rows[f"blocks.1.{layer}"][2:]) == pytest.approx(0.4, abs=0.05)


@pytest.mark.browser
def test_the_chart_the_headline_and_the_policy_agree_on_k(dashboard, page):
    page.set_viewport_size(PHONE)
    visit(page, f"{dashboard}/runs/1/policy?highway.k=9")
    open_tab(page, "Highway")
    ks = []
    for cosine in ("0.6", "0.9999"):
        page.get_by_label("Required cosine").fill(cosine)
        expect(page.locator(".advice .headline")).to_contain_text(f"a cosine of {cosine} ")
        until(page, "cosines", f"plot.layout.shapes[0].label.text === '{cosine}'")
        ks.append(k := int(re.search(r"k = (\d+)", page.locator(".advice").text_content())[1]))
        line, mark = figure(page, "cosines", "layout.shapes")
        points = (zip(t["x"], t["y"], strict=True) for t in figure(page, "cosines", "data"))
        assert min(x for one in points for x, y in one if y >= line["y0"]) == mark["x0"] == k
    assert ks[0] < ks[1]
    open_tab(page, "Policy")
    rule = page.locator(".rule", has_text="Highway-BP")
    expect(rule).to_contain_text(f"k = {k} reaches the required cosine of 0.9999")
    rule.get_by_role("switch").press("Space")
    expect(rule.get_by_label("k", exact=True).first).to_have_value(str(k))


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ({"steps": "0"}, "“Steps in the run” must be a whole number"),
        ({"min_gap": "5", "periodic.on": "true"}, "raise “Skip one step in”, or lower “Fewest"),
        ({"fisher.on": "true", "fisher.update_every": "1"}, "“fisher”, “Train one step in”: must"),
        ({"fisher.on": "true", "max_skipped": "0"}, "raise “Most weights skipped per step”"),
        ({"magnitude.on": "true", "magnitude.threshold": "0"}, "“Threshold, × the average”: 0 is"),
        ({"fisher.on": "true", "fisher.layers": "[]"}, "Rule “fisher”: “Layers” is empty"),
        ({"1.after": "80"}, "“End” is not later than “Start”"),
        ({"highway.on": "true"}, "Rules “branch_drop” and “highway”"),
        ({"fisher.on": "true", "fisher.after": "5"}, "The “Warm-up” guard holds rule “fisher”"),
        ({"fisher.on": "true", "fisher.layers": '["min_gap"]'}, "no layer is named 'min_gap'"),
    ],
)
def test_no_message_names_a_key_of_the_file(query, words, profile):
    start = gradsift.Policy(format=1, rules=[{"kind": "branch_drop", "rate": 0.5, "until": 0.6}])
    said = parts(profile, **query, **{"from": policy_page._pinned(start)})["outcome"]
    assert words in said
    assert not re.search(r"(?<!')min_gap|_every|max_skipped|warmup|guards|[Rr]ules? \d", said)


@pytest.mark.parametrize(("exact_ms", "exact"), [(9.0, False), (1.0, True)])
def test_a_faster_recurrent_layer_gets_the_same_k_on_both_pages(exact_ms, exact, zoo_db):
    data = read_run(zoo_db, 5)
    races = (RecurrentTiming("rnn", 10.0, exact_ms, 1.0, 0.1),)
    probes = [dataclasses.replace(probe, races=races) for probe in data.probes]
    run = CachedRun(dataclasses.replace(data, probes=probes))
    for cosine in ("0.6", "0.9999"):
        told = parts(run, highway_page.draw, cosine=cosine)["advice"]
        text = parts(run, cosine=cosine, **{"highway.on": "true"})["yaml"]
        [rule] = [one for one in from_text(text, "yaml", "It").rules if one.kind == "highway"]
        assert f"so use k: {rule.k}." in told and rule.exact == exact
        assert told.startswith("The exact setting" if exact else f"Here k = {rule.k} ")


def test_the_command_keeps_the_users_text_as_it_is(profile):
    arguments = ["my train.py", "--steps={steps}", "$(touch x); `y`", json.dumps({"a": "it's"})]
    query = {"script": shlex.join(["python3", *arguments]), "pattern": r"it's (\S+) $"}
    model = dataclasses.replace(profile.data.model, ranks=4)
    run = CachedRun(dataclasses.replace(profile.data, model=model))
    assert shlex.split(parts(run, db="/a b/$HOME.db", steps="70", **query)["trial-command"]) == [
        *("torchrun", "--nproc-per-node", "4", "-m", "gradsift", "trial"),
        *("--policy", "policy.yaml", "--total-steps", "70", "--db", "/a b/$HOME.db"),
        *("--metric", "val_loss", "--pattern", query["pattern"], *arguments),
    ]
    assert "secret" not in parts(profile, db="postgresql://me:secret@db/runs")["trial-command"]
    for script, words in {"a.py '": "not closed", "a.py": "needs", "python": "needs"}.items():
        assert words in parts(profile, script=script)["trial-command"]


@pytest.mark.browser
def test_exact_savings_stand_apart_from_lossy_ones(serve, page, policy):
    case, db = CASES["pre_ln"], locate("runs.db")
    data = with_large_products(profiled(case, db)[1])
    with contextlib.closing(sqlite3.connect(db)) as connection, connection:
        graph = documents.dump(data.graph)
        connection.execute("UPDATE documents SET body = ? WHERE name = 'graph'", [graph])
    data, rows = read_run(db), gradsift.Policy(format=1, rules=[{"kind": "rows"}])
    address = serve(db)
    visit(page, f"{address}/runs/1/policy?{urlencode({'from': policy_page._pinned(rows)})}")
    outcome, alone = page.locator(".outcome"), predict(rows, data, 10_000)
    expect(outcome).to_contain_text(re.compile(f"save {alone:.1%} .* It is exact"))
    page.get_by_text(re.compile(r"rows saves work in \d+ layers")).click()
    expect(page.locator(".not-skipped").get_by_text("blocks.0.attn.qkv")).to_be_visible()
    expect(page.locator(".chart.skip-map")).to_contain_text("No layer is skipped")
    page.locator(".rule", has_text="branch_drop").get_by_role("switch").press("Space")
    expect(outcome.locator("dd").first).to_have_text(f"{alone:.1%}")
    texts = outcome.locator(".headline, dd").all_inner_texts()
    total, exact, lossy = (float(re.search(r"([\d.]+)%", text)[1]) for text in texts)
    assert lossy > 0 and total == pytest.approx(exact + lossy)
    page.get_by_role("slider", name="Added variance").press("ArrowRight")
    expect(page.locator(".rule .badge").first).to_have_text("lossy")
    expect(outcome).to_contain_text("leaves out the time that sampling rows saves")

    for chosen in (policy(), rows):
        model = case.new()
        optimizer = torch.optim.AdamW(model.parameters())
        with gradsift.apply(model, optimizer, chosen, total_steps=4, db=db) as run:
            zoo.train(case, model, optimizer, 4, run)
    visit(page, f"{address}/compare")
    expect(page.locator(".verdict .headline")).to_contain_text("This policy is exact")
    expect(page.locator(".verdict")).not_to_contain_text("unverified")
    expect(page.locator(".not-skipped .badge")).to_have_text("exact")
    expect(page.locator(".chart.skip-map")).to_contain_text("No layer is skipped")
    assert not rules_touching(rows, data.model, "blocks.0.norm1", data.graph)
    assert rules_touching(rows, data.model, "blocks.0.mlp", data.graph)
