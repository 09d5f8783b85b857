import dataclasses
import math
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

import gradsift
from gradsift.dashboard.run_cache import RunCache
from gradsift.dashboard.server import router
from gradsift.dashboard.ui.links import Links
from gradsift.store import list_runs, locate, read_run
from gradsift.store.trials import list_trials, save_unfinished
from tests.command import cli
from tests.dashboard.browsing import choose, download, drawn, figure, until, visit
from tests.forking import FORKED_PYTHON
from tests.profiler.test_tracing import Clock, Slow

PHONE = {"width": 390, "height": 800}
#: Its second run waits to be killed.
SCRIPT = """
import sys, time, torch
from pathlib import Path
from tests import zoo
steps, seed = map(int, sys.argv[1:3])
assert sys.argv[3] == "it's $HOME"
case, model, optimizer = zoo.start("pre_ln", seed)
zoo.train(case, model, optimizer, steps)
with open("calls", "a") as calls:
    calls.write("x")
if Path("calls").read_text() == "xx":
    time.sleep(600)
print("it's", case.loss(model).item())
"""
MAIN = f"import sys, gradsift.cli; sys.executable = {FORKED_PYTHON!r}; gradsift.cli.main()"


def freezing(after):
    rules = [{"kind": "freeze", "layers": 0, "after": after}]
    return gradsift.Policy(format=1, guards={"warmup": 0, "backoff": False}, rules=rules)


def training(clock, during=lambda run: None):
    """The first layer takes 40% of a step. The third policy diverges, but keeps an accuracy."""

    def train(steps, seed, attach):
        model = torch.nn.Sequential(Slow(clock, 10, 40), Slow(clock, 10, 40))
        optimizer = torch.optim.SGD(model.parameters())
        with attach(model, optimizer) as run:
            for step in range(steps):
                model(torch.ones(4)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                broken = "policy3" in run.name and step > 4
                run.log(loss=math.nan if broken else 9 - step / 2 + seed / 10)
            during(run)
        done = steps * (1 + seed / 50 + broken)
        return {"accuracy": done / 30, "val_error": done}

    return train


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    """A trial of three policies, judged by accuracy. The second is the best."""
    db, clock = tmp_path_factory.mktemp("several") / "runs.db", Clock()
    policies = [freezing(6), freezing(0), freezing(3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "perf_counter", clock)
        options = {"total_steps": 12, "metric": "accuracy", "mode": "max", "seeds": 2, "db": db}
        return db, gradsift.trial(training(clock), policies, **options)


def shown(db, query=""):
    return str(router.draw(RunCache(locate(db)), Links(), f"/compare?{query}").content)


@pytest.mark.browser
def test_a_trial_opens_on_its_best_policy_and_no_control_drops_its_seeds(serve, page, several):
    db, best = several
    page.set_viewport_size(PHONE)
    visit(page, f"{serve(db)}/compare")
    drawn(page)

    def has(**values):
        for label, value in values.items():
            field = page.get_by_label(label.replace("_", " "), exact=True).first
            expect(field).to_have_value(value)

    has(Baseline="1: trial-baseline-seed0", Policy="3: trial-policy2-seed0")
    has(Judge_by="accuracy", Better_is="higher")
    verdict = page.locator(".verdict")
    expect(verdict.locator(".headline")).to_have_text(re.compile("^Worth using"))
    expect(verdict).to_contain_text(best.summary)
    curves = figure(page, "by-step", "data.map((line) => line.y)")
    assert len(curves) == 6

    page.get_by_label("Target").fill("0.3")
    until(page, "to-target", "plot.data.length === 0")
    assert figure(page, "by-step", "data.map((line) => line.y)") == curves
    choose(page, "Better is", "lower")
    expect(verdict).to_contain_text("Not worth using")
    choose(page, "Better is", "higher")
    expect(verdict).to_contain_text("higher counts as better")

    choose(page, "Judge by", "val_error")
    has(Better_is="lower", Target="")
    expect(verdict).to_contain_text(re.compile(r"val_error differs from the control's.*2 seeds"))
    expect(verdict).to_contain_text(f"Control: {best.control.steps} steps")

    page.locator(".rivals").get_by_role("link", name="policy3").click()
    expect(verdict.locator(".headline")).to_have_text(re.compile("^Diverged"))
    expect(verdict.locator("dd").nth(2)).to_have_text("Diverged")
    drawn(page)
    assert not re.search(r"\bnan\b|e\+\d", page.locator(".sheet").inner_text())


def test_a_run_whose_loss_diverged_has_no_accuracy_in_the_terminal_either(several):
    printed = cli("compare", 1, 4, "--db", several[0])
    assert re.search(r"final accuracy +0\.404 +Diverged", printed)
    assert "The policy loses: it diverged on 2 of 2 seeds" in printed
    assert not re.search(r"\bnan\b", printed, re.IGNORECASE)


@pytest.mark.parametrize("target", [-1, 0, 7, 1e9])
def test_only_a_target_among_the_curves_is_drawn_on_them(target, several):
    address = f"/compare?metric=loss&target={target}"
    chart = router.draw(RunCache(several[0]), Links(), address).builder.parts["chart", "by-step"]
    assert len(chart["data"]) == 6
    assert [shape["y0"] for shape in chart["layout"]["shapes"]] == [7] * (target == 7)


@pytest.mark.browser
def test_the_policy_pages_command_runs_and_compare_follows_it_through_a_kill(serve, page, runs_db):
    address = serve(shutil.copy(runs_db, "my runs' $HOME.db"))
    Path("my train.py").write_text(SCRIPT)
    visit(page, f"{address}/runs/3/policy")
    Path("policy.yaml").write_text(download(page))
    page.get_by_label("Your script").fill(r"""'my train.py' {steps} {seed} "it's $HOME" """)
    page.get_by_label("Its pattern").fill(r"it's (\S+)")
    expect(page.locator(".trial-command")).to_contain_text("--pattern")
    copied = page.locator(".trial-command pre").text_content()
    # One seed, as each costs three processes.
    launch = shlex.join([FORKED_PYTHON, "-c", MAIN])
    command = f'gradsift() {{ shift; exec {launch} trial --seeds 1 "$@"; }}; {copied}'

    page.set_viewport_size(PHONE)
    verdict = page.locator(".verdict")
    with subprocess.Popen(["sh", "-c", command]) as trial:
        try:
            while trial.poll() is None and not Path("calls").exists():
                page.wait_for_timeout(50)
            visit(page, f"{address}/compare")
            expect(verdict).to_contain_text("It is at run 2 of 3 (policy, seed 0)")
            expect(page.locator(".trial-runs tbody tr").nth(1)).to_contain_text("40 of 40")
            until(page, "by-step", "plot.data.length === 2")
            drawn(page)
        finally:
            trial.kill()
    expect(verdict).to_contain_text("No verdict: the trial was killed")
    expect(verdict).to_contain_text("give the same gradsift trial command again")

    subprocess.run(["sh", "-c", command], check=True, timeout=120)
    expect(verdict).to_contain_text("One seed cannot tell a real difference from noise")
    expect(verdict.locator(".headline")).to_have_text("No verdict.")
    expect(page.get_by_label("Judge by").first).to_have_value("val_loss")
    expect(page.locator(".trial-list")).to_be_empty()


def test_a_functions_trial_shows_while_it_runs_and_says_why_it_stopped(several):
    db, seen = shutil.copy(several[0], "runs.db"), []

    def during(run):
        seen.append((shown(db), shown(db, "a=1&b=3")))
        if len(seen) == 2:
            raise MemoryError("no room for [1, 2]")

    with pytest.raises(MemoryError):
        gradsift.trial(
            training(Clock(), during), freezing(0), total_steps=5, metric="val_error", db=db
        )
    for number, (default, another) in enumerate(seen, 1):
        assert "the trial is running" in default and f"run {number} of 9" in default
        assert "A trial is running" in another and "Worth using" in another
    assert "stopped early" in (page := shown(db)) and "MemoryError: no room for [1, 2]" in page
    assert "3 policies over 12 steps" in page and len(read_run(locate(db), 1).trials) == 3


def test_a_trial_on_another_machine_is_not_called_killed_or_running_once_it_is_silent(several):
    db = locate(shutil.copy(several[0], "runs.db"))

    def interrupt(run):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gradsift.trial(
            training(Clock(), interrupt), freezing(0), total_steps=5, metric="val_error", db=db
        )
    assert "It was interrupted" in shown(db)
    [(trial, _)] = list_trials(db).unfinished
    save_unfinished(db, trial.key, dataclasses.replace(trial, host="far", stopped=None))
    assert "the trial is running" in shown(db)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: trial.updated + 600)
        assert "has gone quiet" in (page := shown(db)) and "10 minutes ago" in page
    cli("delete", list_runs(db)[-1].id, "--db", db)
    assert "Worth using" in shown(db)
