"""What browser tests do with a page."""

import re

from playwright.sync_api import expect

CALLBACK = re.compile("_dash-update-component")
_FOLLOW = """(href) => {
  const link = Object.assign(document.body.appendChild(document.createElement("a")), { href });
  link.click();
  link.remove();
  return document.querySelector(".sheet");
}"""


def visit(page, address):
    """Opens an address as a link would. That spares the second that the scripts take to start."""
    origin = re.match(r"http://[^/]+/?", address).group().rstrip("/")
    if page.url.startswith(f"{origin}/") and page.locator(".sheet").count():
        left = page.evaluate_handle(_FOLLOW, address)
        page.wait_for_function("(sheet) => !sheet.isConnected", arg=left)
    else:
        page.goto(address)
    expect(page.locator("body:not(.waiting) .sheet")).to_be_visible()


def drawn(page):
    """Waits for every chart and grid, and checks that the page fits its window."""
    expect(page.locator("body:not(.waiting) .sheet")).to_be_visible()
    expect(page.locator(".chart:not(:has(.main-svg)), .grid:not(:has(.ag-root))")).to_have_count(0)
    assert page.locator(".problem").all_text_contents() == []
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def open_tab(page, name):
    page.locator(".tabs").get_by_role("link", name=name).click()
    expect(page.locator(".tabs [aria-current=page]")).to_have_text(name)
    drawn(page)


def choose(page, control, option):
    page.get_by_label(control, exact=True).first.click()
    page.get_by_role("option", name=option, exact=True).click()


def labels(page, chart):
    """The vertical axis's labels, from the top down."""
    return page.locator(f".chart.{chart} .ytick text")


def figure(page, chart, expression):
    return page.locator(f".chart.{chart} .js-plotly-plot").evaluate(f"plot => plot.{expression}")


def until(page, chart, condition):
    """Waits for a JavaScript condition on `plot`."""
    plot = f"document.querySelector('.chart.{chart} .js-plotly-plot')"
    page.wait_for_function(f"() => {{ const plot = {plot}; return plot?.data && ({condition}); }}")


def drag(page, chart, start, end):
    """Zooms. Each point is an (x, y) share of the first plot, from its top left corner."""
    area = page.locator(f".chart.{chart} .nsewdrag").first
    area.scroll_into_view_if_needed()
    box, before = area.bounding_box(), page.url
    for (x, y), press in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=2)
        press()
    expect(page).not_to_have_url(before)


def download(page, button="Download policy.yaml"):
    """The text of the file."""
    with page.expect_download() as started:
        page.get_by_role("button", name=button).click()
    return started.value.path().read_text()
