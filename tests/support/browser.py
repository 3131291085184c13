"""A page in Debian's Chromium."""

import contextlib
import os
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 740}


@contextlib.contextmanager
def page(**options):
    assert shutil.which("chromium"), "install chromium, as `make test` does"
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        own, errors = chromium.new_page(viewport=DESKTOP, locale="en-US", **options), []
        own.on("pageerror", lambda error: errors.append(error))
        yield own
        assert errors == []


def sign_in(page, url, token):
    page.goto(url)
    page.get_by_label("Your token").fill(token)
    page.keyboard.press("Enter")


def check_widths(page, name):
    """FLEETSPEC_TEST_SCREENSHOTS names a directory for a picture of the page at each width."""
    for size in (PHONE, DESKTOP):
        page.set_viewport_size(size)
        if directory := os.environ.get("FLEETSPEC_TEST_SCREENSHOTS"):
            page.screenshot(path=Path(directory, f"{name}-{size['width']}.png"), full_page=True)
        assert page.locator("html").evaluate("root => root.scrollWidth") <= size["width"]
        for tile in page.locator(".tile").all():
            assert tile.evaluate("tile => tile.scrollWidth <= tile.clientWidth")
