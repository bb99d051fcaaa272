"""Fixtures for the deployment's tests."""

import pytest

from tests.support.processes import Processes


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Processes that a module's tests share."""
    started = Processes(tmp_path_factory.mktemp("servers"))
    yield started
    started.end_all()
