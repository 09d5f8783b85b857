import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)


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

    def start(db):
        command = [sys.executable, "-m", "gradsift", "dashboard", "--port", "0", "--db", db]
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        said = started[-1].stderr.readline()
        return re.search(r"http://127\.0\.0\.1:\d+", said).group()

    yield start
    for server in started:
        server.send_signal(signal.SIGINT)
        assert (server.communicate(timeout=30)[1], server.returncode) == ("", 0)
