"""Redraws docs/dashboard.png from a dashboard that `make demo` is serving."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

address = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8050/"
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
    )
    page = browser.new_page(viewport={"width": 1280, "height": 980})
    page.goto(address)
    page.locator("#heat-map .hm image").wait_for()
    page.locator("#verdict").wait_for()
    page.screenshot(path=Path(__file__).with_name("dashboard.png"))
