"""Scripted clusters behind a real server, a real terminal and a real browser."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import program
from tests.viewing.scenes import Served
from tests.viewing.terminal import Terminal

expect.set_options(timeout=60_000)
_OWN_PLACES = ("http://127.0.0.1:", "blob:http://127.0.0.1:", "file:", "data:")
_QUIET = "disable-gpu disable-quic no-first-run disable-background-networking"
_QUIET += " disable-component-update disable-sync no-proxy-server"


@pytest.fixture
def serve():
    """`serve(records, **security)` starts an aggregator whose ranks and clock the test drives."""
    started = []

    def start(records=None, **security):
        started.append(Served(records, **security))
        return started[-1]

    yield start
    for served in started:
        served.stop()


@pytest.fixture
def terminal():
    """`terminal(*arguments)` runs mfu-agent in 80 columns by 24 rows."""
    started = []

    def start(*arguments, **keywords):
        started.append(Terminal(arguments, **keywords))
        return started[-1]

    yield start
    for each in started:
        each.end()


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        flags = [f"--{flag}" for flag in _QUIET.split()]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser):
    """It may raise no error, break no security policy, open no dialog and ask no other host."""
    opened, faults = browser.new_page(viewport={"width": 1280, "height": 900}), []
    opened.set_default_timeout(60_000)

    def unless(expected, text):
        if not text.startswith(expected):
            faults.append(text)

    opened.on("pageerror", faults.append)
    opened.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    opened.on("console", lambda message: unless("Failed to load resource", message.text))
    opened.on("request", lambda request: unless(_OWN_PLACES, request.url))
    yield opened
    opened.close()
    assert not faults
