import math
import os
import re
import shutil
import signal
import subprocess

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import gradsift
from tests import zoo
from tests.dashboard.names import HOSTILE
from tests.forking import FORKED_PYTHON

expect.set_options(timeout=30_000)

_DISABLED_FEATURES = (
    # Chromium would draw its own hidden address bar for each page, at over a second of CPU time.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "WebUIOmniboxFullPopup", "InitialWebUI"),
    *("WebUIReloadButton", "PreloadTopChromeWebUI"),
    # This list replaces Playwright's own, which keeps Chromium off the network.
    *("AimEnabled", "HttpsUpgrades", "MediaRouter", "NetworkTimeServiceQuerying"),
    *("OptimizationHints", "PreconnectToSearch", "PaintHolding", "DestroyProfileOnBrowserClose"),
)


@pytest.fixture(scope="session")
def zoo_db(runs_db, tmp_path_factory):
    """`runs_db`, then a ResNet (4), a GRU (5), and a diverged MLP with hostile names (6)."""
    db = shutil.copy(runs_db, tmp_path_factory.mktemp("zoo") / "zoo.db")
    for name in ("resnet", "gru"):
        case, model, optimizer = zoo.start(name)
        with gradsift.profile(model, optimizer, db=db, name=name, steps=30) as run:
            zoo.train(case, model, optimizer, 30, run)
    layers = {name: torch.nn.Linear(2, 2) for name in HOSTILE}
    model = torch.nn.Sequential(*layers.values())
    optimizer = torch.optim.SGD(model.parameters())
    with gradsift.profile(layers, optimizer, db=db, name=HOSTILE[0]) as run:
        for step in range(25):
            loss = model(torch.ones(2)).sum() * (math.nan if step >= 20 else 1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(**{HOSTILE[0]: loss})
    return db


@pytest.fixture(scope="session")
def browser():
    names = [os.environ.get("GRADSIFT_CHROMIUM"), "chromium", "chromium-browser", "google-chrome"]
    with sync_playwright() as playwright:
        names.append(playwright.chromium.executable_path)
        path = next((found for name in names if name and (found := shutil.which(name))), None)
        if path is None:
            pytest.skip(
                "No Chromium found. Install it (`apt-get install chromium`, or "
                "`.venv/bin/playwright install chromium`), or set GRADSIFT_CHROMIUM to its path."
            )
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        flags.append(f"--disable-features={','.join(_DISABLED_FEATURES)}")
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser):
    """A page that fails its test on a console error, a failed request, or one to another host."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    faults = []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    local = re.compile(r"(blob:)?http://127\.0\.0\.1:|data:")
    page.on("request", lambda request: local.match(request.url) or faults.append(request.url))
    yield page
    found = list(faults)
    page.close()
    assert found == []


@pytest.fixture
def serve():
    """Starts `gradsift dashboard` on a database, and gives its address."""
    started = []

    def start(db, *options):
        command = [
            FORKED_PYTHON,
            "-m",
            "gradsift",
            "dashboard",
            "--port",
            "0",
            "--db",
            db,
            *options,
        ]
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        said = next(line for line in started[-1].stderr if "the dashboard is at" in line)
        return re.search(r"http://127\.0\.0\.1:\d+\S*", said).group().rstrip("/")

    yield start
    for server in started:
        server.send_signal(signal.SIGINT)
        assert (server.communicate(timeout=30)[1], server.returncode) == ("", 0)
