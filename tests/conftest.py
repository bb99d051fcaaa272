"""Fixtures for the whole suite."""

import os
from uuid import uuid4

import pytest
from hypothesis import settings

from tests.support.nvml import Nvml, build_library
from tests.support.processes import Processes
from tests.support.servers import Aggregator

os.environ["MFU_AGENT_DEBUG"] = "1"  # The guard raises what it would swallow.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _away_from_home(tmp_path_factory):
    """No test reads or writes the user's records, or posts to the user's webhook."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    for name in ("RECORDS", "URL", "WEBHOOK_URL", "WEBHOOK_URL_FILE"):
        os.environ.pop(f"MFU_AGENT_{name}", None)


@pytest.fixture(autouse=True)
def _own_records(_away_from_home, monkeypatch):
    """An aggregator remembers runs by name, so each test has a folder of its own."""
    monkeypatch.setenv("XDG_STATE_HOME", os.path.join(os.environ["XDG_STATE_HOME"], uuid4().hex))


@pytest.fixture
def processes(tmp_path):
    started = Processes(tmp_path)
    yield started
    started.end_all()


@pytest.fixture
def aggregator(processes):
    """A running `mfu-agent aggregator`, which must log no internal error."""
    running = Aggregator(processes).start()
    yield running
    assert "Traceback" not in running.process.output, running.process.output


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("nvml-library"))


@pytest.fixture
def nvml(nvml_library, tmp_path):
    """A driver with no GPUs yet."""
    return Nvml(nvml_library, tmp_path / "nvml")
