"""Starts jobs that hang, and collects what the aggregator says of each."""

import json
import sys
import urllib.parse
from typing import NamedTuple

from tests.support.processes import free_port
from tests.support.programs import ROOT
from tests.support.servers import fetch, findings
from tests.support.trainers import MEASURABLE


class Trial(NamedTuple):
    kind: str
    ranks: int
    culprit: int
    port: int

    @property
    def name(self):
        return ":".join(map(str, self))


def start_trials(processes, aggregator, cases, *flags, env=()):
    """`cases` has each job's kind of hang, its number of ranks, and its culprit."""
    trials = [Trial(*case, free_port()) for case in cases]
    env = {**aggregator.env, **MEASURABLE, "PYTHONPATH": ROOT, **dict(env)}
    names = [trial.name for trial in trials]
    launcher = processes.start(sys.executable, "-m", "tests.hangs.jobs", *flags, *names, env=env)
    return trials, launcher


def wait_for_stall(aggregator, trial, seconds=180):
    """The finding, and the run in detail, once every rank's stack has come."""

    def detail():
        query = urllib.parse.urlencode({"name": trial.name})
        return json.loads(fetch(f"{aggregator.url}/api/v1/run?{query}"))

    def is_whole(run):
        groups = detail()["stacks"] if findings(run, "stalled") else []
        return sum(group["count"] for group in groups if group["frames"]) == trial.ranks

    aggregator.wait_for_run(is_whole, trial.name, seconds)
    run = detail()
    return findings(run, "stalled")[0], run
