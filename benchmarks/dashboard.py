"""How fast the dashboard's pages are drawn in Chromium, and how much they are sent.

Each size has a profile of a narrow GPT and a run with a policy. Both repeat the records of short
real runs (`tasks/long_runs.py`). A page is timed from the click on its link until its charts and
grids are painted. "First" is on a server that has not yet read the run. A first visit also has a
new browser, which has to fetch and compile the scripts.
"""

import argparse
import contextlib
import functools
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

#: Steps, and blocks of twelve parameters.
SIZES = {"usual": (1000, 25), "watch": (100_000, 25), "long": (100_000, 25), "wide": (1000, 250)}
VIEWPORT = {"width": 1280, "height": 900}
FLAGS = ["--disable-background-networking"]
PAGES = {
    "Overview": "/runs/1",
    "Timeline": "/runs/1/timeline",
    "Redundancy": "/runs/1/redundancy",
    "Activations": "/runs/1/activations",
    "Model": "/runs/1/model",
    "Layer": "/runs/1/layer",
    "Timing": "/runs/1/timing",
    "Highway": "/runs/1/highway",
    "Policy": "/runs/1/policy",
    "Overview of the run with a policy": "/runs/2",
    "Compare": "/compare?a=1&b=2",
    "Runs": "/runs",
}
PAINTED = """async (ready) => {
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  const limit = performance.now() + 60000;
  while (!ready()) {
    if (performance.now() > limit) throw new Error(`${location.href} was never drawn`);
    await frame();
  }
  await frame();
}"""
DRAWN = """() => document.querySelector('.sheet')
  && [...document.querySelectorAll('.chart')]
    .every((one) => one.querySelector('.js-plotly-plot')?._fullLayout)
  && [...document.querySelectorAll('.grid')]
    .every((one) => one.querySelector('.ag-row, .ag-overlay-no-rows-center'))"""
OPEN = f"""async (href) => {{
  const old = document.querySelector('.sheet'), started = performance.now();
  const link = Object.assign(document.body.appendChild(document.createElement('a')), {{href}});
  link.click();
  await ({PAINTED})(() => !old.isConnected && ({DRAWN})());
  return performance.now() - started;
}}"""
ADJUST = f"""async ([slider, key]) => {{
  const file = () => document.querySelector('.yaml').textContent;
  const old = file(), started = performance.now();
  slider.dispatchEvent(new KeyboardEvent('keydown', {{key, bubbles: true}}));
  await ({PAINTED})(() => file() !== old);
  return performance.now() - started;
}}"""
ZOOM = f"""async (from) => {{
  const plot = document.querySelector('.heat-map .js-plotly-plot');
  const old = plot.layout.uirevision, started = performance.now();
  plot.dispatchEvent(new PointerEvent('pointerdown'));
  Plotly.relayout(plot, {{'xaxis.range': [from, from + 500]}});
  await ({PAINTED})(() => plot._fullLayout.uirevision !== old);
  return performance.now() - started;
}}"""


class Server:
    def __init__(self, db, port="0"):
        command = [sys.executable, "-m", "gradsift", "dashboard", "--port", port, "--db", db]
        started = time.perf_counter()
        self._process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.address = re.search(r"http://[\d.:]+", self._process.stderr.readline()).group()
        self.start_ms = 1e3 * (time.perf_counter() - started)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()


def load(page, address):
    started = time.perf_counter()
    page.goto(address, wait_until="commit")
    page.wait_for_function(DRAWN, timeout=120_000)
    return 1e3 * (time.perf_counter() - started)


def summary(ms):
    return f"{statistics.median(ms):.0f} ({min(ms):.0f}–{max(ms):.0f})"


def first_visit(launch, db):
    """From when the command prints its address until the overview is painted."""
    with contextlib.closing(launch()) as browser:
        page = browser.new_page(viewport=VIEWPORT)
        with Server(db) as server:
            return load(page, server.address), server.start_ms


def measure(launch, db, rounds):
    browser = launch()
    page, answers = browser.new_page(viewport=VIEWPORT), []
    page.on("response", lambda one: "_dash-update-component" in one.url and answers.append(one))
    first, sent, again = {}, {}, {name: [] for name in PAGES}
    with Server(db) as server:
        load(page, server.address + "/nowhere")
        port = server.address.rpartition(":")[2]
        for _ in range(rounds + 1):
            for name, path in PAGES.items():
                again[name].append(page.evaluate(OPEN, path))
        page.evaluate(OPEN, PAGES["Policy"] + "?magnitude.on=true")
        slider = page.locator(".rule [role=slider]:visible").first.element_handle()
        adjusted = [page.evaluate(ADJUST, [slider, "ArrowRight"]) for _ in range(rounds)]
        page.evaluate(OPEN, PAGES["Redundancy"])
        zoomed = [page.evaluate(ZOOM, 100 * number) for number in range(rounds)]
        page.evaluate(OPEN, "/nowhere")
    for name, path in PAGES.items():
        with Server(db, port):
            answers.clear()
            first[name] = page.evaluate(OPEN, path)
            sent[name] = len(answers[0].body())
            page.evaluate(OPEN, "/nowhere")
    browser.close()
    print("| Page | First, ms | Again, ms | Sent, KB |\n|---|---|---|---|")
    for name in PAGES:
        print(
            f"| {name} | {first[name]:.0f} | {summary(again[name][1:])} | {sent[name] / 1e3:.0f} |"
        )
    print(f"A policy control: {summary(adjusted)} ms. A heat map's zoom: {summary(zoomed)} ms.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sizes", nargs="*", default=list(SIZES), metavar="|".join(SIZES))
    parser.add_argument("--keep", type=Path, help="A folder that keeps the runs for next time.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--first-visit", action="store_true", help="Measure only that.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        launch = functools.partial(
            playwright.chromium.launch, executable_path=shutil.which("chromium"), args=FLAGS
        )
        for size in options.sizes:
            db, (steps, blocks) = Path(options.keep or folder) / f"{size}.db", SIZES[size]
            if not db.exists():
                from tasks import long_runs  # It loads torch.

                profile, applied = long_runs.record(blocks)
                long_runs.extend(profile, db, steps, watch=size == "watch")
                long_runs.extend(applied, db, steps)
            print(f"\n{size}: {steps:,} steps, {12 * blocks + 6:,} parameters")
            visits, starts = zip(
                *(first_visit(launch, db) for _ in range(options.rounds)), strict=True
            )
            print(f"A first visit: {summary(visits)} ms, after {summary(starts)} ms to start.")
            if not options.first_visit:
                measure(launch, db, options.rounds)


if __name__ == "__main__":
    main()
