"""Headless Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def open_page(url, width=1200, **settings):
    """The page's `problems` are its errors, and its requests to anywhere else."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800}, **settings)
        page.set_default_timeout(120_000)
        page.problems = problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: said.type == "error" and problems.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(url) or problems.append(sent.url))
        page.goto(url)
        yield page
        browser.close()
