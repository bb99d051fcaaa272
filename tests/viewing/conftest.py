"""Scripted clusters behind a real server, and a real terminal."""

import pytest

from tests.viewing.scenes import Served
from tests.viewing.terminal import Terminal


@pytest.fixture
def serve():
    """`serve(**security)` starts an aggregator whose ranks and clock the test drives."""
    started = []

    def start(**security):
        started.append(Served(**security))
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
