"""A page in Debian's Chromium."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def page(**options):
    assert shutil.which("chromium"), "install chromium, as `make test` does"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            **options
        )
