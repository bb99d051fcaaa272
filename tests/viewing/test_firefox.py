"""The page and both kinds of HTML report, in real Firefox, through its WebDriver."""

import json
import urllib.request

import pytest

from tests.profiles.test_files import trained
from tests.profiles.traces import explain
from tests.records.recorded import run_command
from tests.records.test_format import SAMPLE
from tests.support.processes import free_port, wait_for
from tests.support.programs import ROOT, missing
from tests.viewing.scenes import hot_job

pytestmark = pytest.mark.slow
_FIREFOX = ROOT / ".cache/firefox/bin"
_PREFERENCES = {"network.proxy.type": 0, "network.dns.disabled": True}


@pytest.fixture
def text_of(processes):
    """`text_of(url, words)` opens a page, and returns its text once it shows the words."""
    if not (_FIREFOX / "geckodriver").exists():
        missing("Firefox is not installed (`make test-slow` installs it)")
    port = free_port()
    processes.start(_FIREFOX / "geckodriver", "--port", port).wait_for_output("Listening")

    def ask(path, body=None):
        data, method = (b"", "DELETE") if body is None else (json.dumps(body).encode(), "POST")
        url, headers = (
            f"http://127.0.0.1:{port}/session{path}",
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(
            urllib.request.Request(url, data, headers, method=method)
        ) as answer:
            return json.load(answer)["value"]

    options = {
        "binary": str(_FIREFOX / "FirefoxApp/firefox"),
        "args": ["-headless"],
        "prefs": _PREFERENCES,
    }
    session = ask("", {"capabilities": {"alwaysMatch": {"moz:firefoxOptions": options}}})[
        "sessionId"
    ]

    def run(script):
        return ask(f"/{session}/execute/sync", {"script": f"return {script}", "args": []})

    def read(url, words):
        ask(f"/{session}/url", {"url": url})
        wait_for(lambda: words in run("document.body.innerText"), what=words)
        assert run("getComputedStyle(document.querySelector('.card')).borderRadius") == "10px"
        assert run("document.documentElement.scrollWidth <= innerWidth")
        return run("document.body.innerText"), run("document.querySelectorAll('svg path').length")

    yield read
    ask(f"/{session}")


def test_the_status_page_follows_a_run(text_of, serve):
    served = serve()
    hot_job(served, world=128)
    text, lines = text_of(served.url, "GPU overheating")
    assert "40.0%" in text and "128 on 16 hosts" in text and lines == 2


def test_a_runs_report_opens_from_a_file(text_of, tmp_path):
    run_command("report", SAMPLE, "--html", tmp_path / "report.html")
    text, lines = text_of((tmp_path / "report.html").as_uri(), "GPU overheating")
    assert "32.7%" in text and lines == 2


def test_an_explanation_opens_from_a_file(text_of, tmp_path):
    explain(
        tmp_path / "job", trained(0, 2), trained(1, 2), flags=("--html", tmp_path / "account.html")
    )
    text, _ = text_of((tmp_path / "account.html").as_uri(), "From the peak to the MFU")
    assert "The ranks side by side" in text
