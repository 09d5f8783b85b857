"""The dashboard in a browser, with the databases, proxies and jobs that it meets in the field."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from typer.main import get_command

import gradsift
from gradsift.cli import app
from gradsift.records import Kernel, Step, StepRecord
from gradsift.store import Writer, locate, read_run
from tests import zoo
from tests.dashboard.browsing import drawn, figure, open_tab, visit
from tests.dashboard.servers import dashboard_command, reverse_proxy
from tests.forking import FORKED_PYTHON
from tests.ranks.launch import ROOT, torchrun
from tests.store.conftest import postgres  # noqa: F401
from tests.store.runs import finish

pytestmark = pytest.mark.browser


def test_signing_in_behind_a_proxy_keeps_the_link(page, failing_requests, runs_db, monkeypatch):
    monkeypatch.setenv("GRADSIFT_TOKEN", "open sesame")
    view = "/runs/1/redundancy?group=block&filter=blocks&note=%22%3E%3Cimg+src%3Dx%3E%26"
    with (
        dashboard_command(runs_db, "--root-path", "tools/gradsift/") as direct,
        reverse_proxy(direct) as address,
    ):
        assert address.endswith("/tools/gradsift")
        page.goto(address + view)
        for token, complaints in (("open barley", []), ("open sesame", ["That token is wrong."])):
            expect(page.get_by_role("alert")).to_have_text(complaints)
            expect(page.locator("img")).to_have_count(0)
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Open").click()
        expect(page).to_have_url(address + view)
        drawn(page)
        expect(page.get_by_label("Group by").first).to_have_value("block")
        with page.expect_download() as started:
            page.get_by_role("link", name="Every step as CSV").click()
        assert started.value.path().read_text().startswith("step,")
        page.get_by_role("button", name="Switch between").click()
        open_tab(page, "Timing")
        expect(page.locator("body")).to_have_css("background-color", "rgb(19, 21, 25)")
        fetched = page.evaluate("performance.getEntriesByType('resource').map(one => one.toJSON())")
        assert {(one["name"].startswith(address), one["responseStatus"]) for one in fetched} == {
            (True, 200)
        }
        page.goto("about:blank")


def test_following_the_empty_page_fills_the_database_that_it_reads(serve, page):
    db = Path('it\'s $(a) \\ "b".db').absolute()
    visit(page, serve(db))
    snippet, command = page.locator(".message pre").all_text_contents()
    program, name, *arguments = shlex.split(command)
    options = get_command(app).commands[name].make_context(name, arguments).params
    assert (program, name, options["db"], options["no_serve"]) == (
        "gradsift",
        "demo",
        str(db),
        True,
    )
    model = torch.nn.Linear(2, 2)
    exec(snippet, {"model": model, "optimizer": torch.optim.SGD(model.parameters())})
    expect(page.locator("h1")).to_have_text("Linear-profile")


@pytest.mark.postgres
def test_a_live_run_in_postgresql(serve, page, postgres):  # noqa: F811
    url = postgres.new_database()
    visit(page, serve(url))
    expect(page.locator(".message")).to_contain_text("without its password")
    assert "s3cr" not in page.content()
    with postgres.stopped():
        expect(page.locator(".problem")).to_contain_text("postgresql://tester@")
        assert "s3cr" not in page.content()
    case, model, optimizer = zoo.start("mlp")
    with gradsift.profile(model, optimizer, db=url, steps=30) as run:
        zoo.train(case, model, optimizer, 20, run)
        expect(page.locator(".run-title")).to_contain_text("20 of 30")
        open_tab(page, "Redundancy")
        zoo.train(case, model, optimizer, 10, run)
    expect(page.locator(".run-title")).to_contain_text("finished")
    drawn(page)
    assert len(figure(page, "heat-map", "data[0].z[0]")) == 30


def test_a_job_with_two_ranks(serve, page):
    torchrun(ROOT / "examples/with_torchrun.py", python=FORKED_PYTHON)
    visit(page, f"{serve('gradsift.db')}/runs/1/timing")
    expect(page.locator(".ranks")).to_contain_text("2 ranks trained under DDP")
    drawn(page)
    stored = {step.step: step for step in read_run(locate(None)).steps if not step.traced}
    for trace, field in zip(
        figure(page, "waits", "data"), ("communication_ms", "lag_ms"), strict=True
    ):
        assert len(trace["x"]) > 30
        expected = [getattr(stored[step], field) for step in trace["x"]]
        assert trace["y"] == pytest.approx(expected, rel=1e-3)


def test_the_kernels_of_a_device(serve, page, runs_db):
    """The simulated device traces no kernels, so these are written in the form that CUDA's have."""
    data = read_run(runs_db, 1)
    gemm = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_nt_n_tilesize128x128x64_warpgroupsize1x1x1"
    fill = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<float>>(int)"
    kernels = [
        Kernel(1, "head", gemm, 2, 3.0, 8e9, 1e8),
        # Arithmetic would limit this one on a CPU.
        Kernel(1, "tokens", gemm, 2, 2.0, 2e9, 1e8),
        Kernel(1, None, fill, 1200, 0.5),
    ]
    header = {"kind": "profile", "name": None, "model": data.model, "planned_steps": 3}
    writer = Writer(locate(None), device="NVIDIA H100 80GB HBM3", **header)
    for step in range(3):
        writer.put(StepRecord(Step(step, 10.0, 0.0, 1.0), kernels=kernels * (step == 1)))
    finish(writer)
    visit(page, f"{serve('gradsift.db')}/runs/1/timing")
    drawn(page)
    expect(page.locator(".run-title")).to_contain_text("on NVIDIA H100")
    for column, texts in {
        "kernel": [re.compile(part) for part in ("128x128x64", "128x128x64", "FillFunctor")],
        "calls": ["2", "2", "1,200"],
        "share": ["30.0%", "20.0%", "5.0%"],
        "bound": ["compute", "bandwidth", "–"],
    }.items():
        expect(page.locator(f".grid.kernels .ag-cell[col-id={column}]")).to_have_text(texts)
    expect(page.locator(".costly")).to_contain_text("takes 50% of a step")
