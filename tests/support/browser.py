"""Headless Chromium, and text that must stay text."""

import shutil
from contextlib import contextmanager, nullcontext

import pytest
from playwright.sync_api import expect, sync_playwright

HOSTILE = "=1+1 </script><img src=x onerror=window.hacked=1><a href=x>\x1b]0;title\x07\x1b[2J"
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=60_000)  # The default, 5 s, would time the machine and not test the page.


@contextmanager
def chromium():
    """While it is open, this thread has a running event loop, so `asyncio.run` cannot be called in it."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        flags = [*_QUIET, "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@contextmanager
def opened(url, width=1200, browser=None):
    """On leaving, it checks that the page had no error, made no element out of text, and loaded nothing else."""
    with nullcontext(browser) if browser else chromium() as running:
        page = running.new_page(viewport={"width": width, "height": 800})
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda said: errors.extend([said.text] * ("Content Security Policy" in said.text)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page
        assert not errors and all(own.startswith(url) for own in requests), (errors, requests)
        assert page.locator("main img, main a, main script").count() == 0
        assert page.evaluate("[window.hacked, document.documentElement.scrollWidth]") == [None, width]
