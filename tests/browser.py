"""Fixtures for pages in headless Chromium. A test module imports both: `from browser import browser, page`."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_BROWSER = pytest.StashKey()


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture(scope="session")
def browser(pytestconfig):
    if (executable := find_chromium()) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Browser tests need chromium on PATH.")
    # Each module that imports this fixture gets a copy, and a thread can run only one Playwright.
    if _BROWSER not in pytestconfig.stash:
        playwright = sync_playwright().start()
        pytestconfig.add_cleanup(playwright.stop)
        pytestconfig.stash[_BROWSER] = playwright.chromium.launch(executable_path=executable, args=QUIET)
    return pytestconfig.stash[_BROWSER]


@pytest.fixture
def page(browser):
    """A fresh tab. The test fails if the page logs an error, opens a dialog or asks for anything but a local file."""
    context = browser.new_context(viewport={"width": 1400, "height": 900}, offline=True)
    tab, faults = context.new_page(), []
    tab.on("console", lambda message: message.type == "error" and faults.append(message.text))
    tab.on("pageerror", lambda error: faults.append(str(error)))
    tab.on("dialog", lambda dialog: (faults.append(f"dialog: {dialog.message}"), dialog.dismiss()))
    tab.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    yield tab
    context.close()
    assert not faults
