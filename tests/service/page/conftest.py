"""The page, end to end in headless Chromium. With MESHPLAN_SCREENSHOTS set to a folder, it leaves pictures there."""

import os
import shutil
from pathlib import Path

import pytest

PATIENCE_MS = 60_000
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="module")  # Playwright's event loop must not outlast these tests
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not on PATH: scripts/install_test_tools.sh installs it")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser, server, request):
    """Fails the test on a script error, a dialog, a blocked resource, or a request to anywhere else."""
    faults = []
    with browser.new_context(base_url=server.url, viewport={"width": 1280, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1", "data:")) or faults.append(sent.url))
        yield page
        if folder := os.environ.get("MESHPLAN_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{request.node.name}.png", full_page=True)
    assert faults == []


@pytest.fixture
def error_beside(page):
    return lambda label: page.locator(".field", has=page.get_by_label(label, exact=True)).locator(".error")


@pytest.fixture
def hold(page):
    """A slow server: the first request that matches goes unanswered, until the function that this returns is called."""

    def start(pattern):
        held = []
        page.route(pattern, lambda route: route.continue_() if held else held.append(route))

        def release():
            held[0].continue_()
            page.wait_for_timeout(300)  # nothing is to happen, so there is nothing to wait for

        return release

    return start


@pytest.fixture
def plan(server, job):
    """With a split, recomputed layers and a switch, as a refining search would leave it."""
    job["layout"] = {"pp": 2, "tp": 2, "vpp": 2, "cp": 1, "zero": 1, "micro_batch_size": 1, "recompute": "none"}
    job["layout"] |= {"stage_layers": [9, 9, 9, 5], "recompute_layers": [2, 2], "tp_overlap": False}
    return server.wait(server.start(job))["plans"][0]
