"""Headless Chromium."""

import contextlib
import os
import shutil

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@contextlib.contextmanager
def chromium():
    """The system's, or else Playwright's own."""
    path = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    # Chromium calls home by itself. This way it can resolve no name.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


def photograph(page, name):
    """Saves a picture, if $BALLAST_SCREENSHOTS names a folder."""
    if folder := os.environ.get("BALLAST_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)
