"""The real server and a real Chromium, for the tests, the screenshot and the page's benchmark."""

import contextlib
import os
import shutil
import subprocess
import sys

from playwright.sync_api import sync_playwright

FLAGS = [
    "--disable-lcd-text",
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-sync",
]


def chromium_path():
    """From the setting TOKROOF_CHROMIUM, or else from PATH."""
    names = (os.environ.get("TOKROOF_CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, filter(None, names))), None)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path(), args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextlib.contextmanager
def ui(**environment):
    """Run `tokroof ui` on a free port, and give its address."""
    command = [sys.executable, "-m", "tokroof", "ui", "--port", "0", "--no-browser"]
    env = os.environ | environment
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def settled(page):
    """Wait until the latest answer is drawn."""
    page.locator("#result[aria-busy=false]").wait_for(state="attached")
