import contextlib
import functools
import math
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import gradsift
from gradsift.dashboard.server import create_app
from gradsift.store import locate
from tests import zoo
from tests.dashboard.browsing import visit
from tests.dashboard.names import HOSTILE
from tests.dashboard.servers import Server

expect.set_options(timeout=30_000)
_SETTLED = "[data-problem='']:not(.waiting) .sheet"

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


@pytest.fixture(scope="session")
def server():
    with contextlib.closing(Server()) as server:
        yield server


@pytest.fixture(scope="session")
def apps():
    return functools.cache(create_app)


@pytest.fixture
def serve(server, apps, capsys):
    """Serves a database in place of the one before, and gives the address."""
    yield lambda db, **options: server.start(apps(locate(db), **options))
    server.stop()
    assert "Traceback" not in capsys.readouterr().err


@pytest.fixture
def dashboard(serve, zoo_db):
    return serve(zoo_db)


@pytest.fixture(scope="session")
def shared_page(browser):
    """One tab for all tests, and the list of what has gone wrong in it."""
    page, faults = browser.new_page(), []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    local = re.compile(r"(blob:)?http://127\.0\.0\.1:|data:")
    page.on("request", lambda request: local.match(request.url) or faults.append(request.url))
    return page, faults


@pytest.fixture
def page(shared_page, server, serve):
    """A page that fails its test on a console error, a failed request, or one to another host."""
    page, faults = shared_page
    faults.clear()
    page.set_viewport_size({"width": 1280, "height": 900})
    yield page
    found = list(faults)
    page.unroute_all()
    page.context.set_offline(False)
    page.context.clear_cookies()
    if page.url.startswith(server.address) and page.locator(_SETTLED).count():
        serve(Path(__file__).with_name("absent.db"))
        visit(page, f"{server.address}/nowhere")  # A page that does not poll.
    page.evaluate("location.protocol === 'http:' && sessionStorage.clear()")
    if not page.url.endswith("/nowhere"):
        page.goto("about:blank")
    assert found == []


@pytest.fixture
def failing_requests(shared_page, page):
    """For a test that makes requests fail, which the browser reports as errors."""
    yield
    faults = shared_page[1]
    faults[:] = [one for one in faults if not str(one).startswith("Failed to load resource")]
