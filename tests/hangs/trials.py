"""Starts jobs that hang, and collects what the aggregator says of each hang."""

import json
import os
import random
import re
import signal
import sys
from typing import NamedTuple

from tests.support.processes import free_port, wait_for
from tests.support.programs import ROOT
from tests.support.servers import fetch, findings
from tests.support.trainers import MEASURABLE

PASSING_KINDS = ("loader", "lock", "gil", "io", "loop", "stopped")
FINAL_KINDS = ("skipped", "mismatch")  # A job can't go on after these.
FIRST_STEP = 7


class Hang(NamedTuple):
    kind: str
    culprit: int
    step: int
    moment: int = 0  # How many of the step's collectives come before it.


class Trial(NamedTuple):
    hang: Hang
    stall: dict
    run: dict  # In detail.
    line: str  # Where the culprit stands, as a pattern. An endless loop has several lines.
    skipped_line: str = ""

    @property
    def names_rank(self):
        return self.stall["ranks"] == [self.hang.culprit]

    @property
    def names_line(self):
        """In the sentence on the culprit."""
        sentences = self.stall["message"].split(". ")
        return any(
            re.search(rf"[Rr]ank {self.hang.culprit} on .*({self.line}) ", s) for s in sentences
        )


def plan_jobs(seed, ranks, moments):
    """Two jobs' hangs, which have each kind once."""
    rng = random.Random(f"{seed} {ranks}")
    passing = rng.sample(PASSING_KINDS, 6)
    for kinds in ([*passing[:3], FINAL_KINDS[0]], [*passing[3:], FINAL_KINDS[1]]):
        steps = (FIRST_STEP + 6 * index + rng.randrange(3) for index in range(4))
        yield [Hang(k, rng.randrange(ranks), next(steps), rng.randrange(moments)) for k in kinds]


class Launcher:
    def __init__(self, processes, aggregator, *flags, env=()):
        env = {**aggregator.env, **MEASURABLE, "PYTHONPATH": ROOT, **dict(env)}
        self.process = processes.start(sys.executable, "-m", "tests.hangs.jobs", *flags, env=env)
        self._aggregator, self._folder = aggregator, processes.folder

    def run(self, name, ranks, hangs, seconds=180):
        """Yields each hang's trial, and lets the job go on to the next hang."""
        self.process.stdin.write(f"{json.dumps([name, ranks, free_port(), hangs])}\n".encode())
        self.process.stdin.flush()
        for hang in hangs:
            note = self._folder / f"{name}-{hang.step}"
            wait_for(note.exists, seconds, lambda: self.process.output[-3000:])
            run = self._wait_for_stall(name, ranks, hang, seconds)
            pid, *lines = note.read_text().split()
            yield Trial(hang, findings(run, "stalled")[0], run, *lines)
            if hang is not hangs[-1]:
                os.kill(int(pid), signal.SIGCONT)

    def _wait_for_stall(self, name, ranks, hang, seconds):
        """The run in detail, as soon as it is stalled with every rank's stack."""
        detail = {}

        def is_whole(run):
            if run["steps"] < hang.step - 2 or not findings(run, "stalled"):
                return False
            detail.update(json.loads(fetch(f"{self._aggregator.url}/api/v1/run?name={name}")))
            seen = sum(group["count"] for group in detail["stacks"] if group["frames"])
            return seen == ranks and findings(detail, "stalled")

        self._aggregator.wait_for_run(is_whole, name, seconds)
        return detail
