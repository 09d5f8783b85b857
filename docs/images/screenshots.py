"""Redraws the pictures here from `gradsift demo`, served on a new database."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

#: The address, the theme and the height.
PICTURES = {
    "overview": ("/runs/1", "light", 825),
    "timeline": ("/runs/1/timeline", "light", 1000),
    "model": ("/runs/1/model", "light", 720),
    "redundancy": ("/runs/1/redundancy?statistic=snr", "dark", 1440),
    "layer": ("/runs/1/layer", "light", 900),
    "timing": ("/runs/1/timing", "light", 1030),
    "highway": ("/runs/1/highway", "light", 1190),
    "policy": ("/runs/1/policy", "light", 1000),
    "compare": ("/compare", "light", 1110),
}

address = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8050"
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
    )
    for name, (path, theme, height) in PICTURES.items():
        page = browser.new_page(viewport={"width": 1280, "height": height}, color_scheme=theme)
        page.goto(address + path, wait_until="networkidle")
        page.locator(".sheet").wait_for()
        expect(page.locator(".chart:not(:has(.main-svg))")).to_have_count(0, timeout=30_000)
        page.screenshot(path=Path(__file__).with_name(f"{name}.png"))
        page.close()
