"""Starts jobs on the harness, for tests."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.megatron.harness import wheels
from tests.support.processes import clean_environment, free_port


@dataclass
class Job:
    folder: Path
    ranks: int

    def log(self, rank):
        return (self.folder / f"rank{rank}.log").read_text()

    def result(self, rank=0):
        """What the rank's script left in `rank<N>.json`."""
        return json.loads((self.folder / f"rank{rank}.json").read_text())


def variables(requirements):
    """What a process needs in its environment to import these libraries."""
    path = [wheels.ROOT, *map(wheels.unpacked, requirements)]
    # Without cached bytecode, every rank would spend seconds compiling Megatron.
    return {"PYTHONPATH": os.pathsep.join(map(str, path)), "PYTHONDONTWRITEBYTECODE": None}


class Machine:
    """One set of pinned libraries, loaded and ready to run jobs."""

    def __init__(self, requirements):
        self._env = clean_environment(**variables(requirements))
        self._server = None

    def run(self, argv, folder, *, ranks=1, env=None):
        """Runs `python ARGV` on each rank, in `folder`, and insists that all succeed."""
        if self._server is None:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "tests.megatron.harness.server"],
                env=self._env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        env = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            **(env or {}),
        }
        env = {name: str(value) for name, value in env.items()}
        request = {"argv": list(map(str, argv)), "folder": str(folder), "ranks": ranks, "env": env}
        try:
            print(json.dumps(request), file=self._server.stdin, flush=True)
            statuses = json.loads(self._server.stdout.readline())
        except BaseException:  # a timeout, say: the next job must not read this one's answer
            self.close()
            raise
        job = Job(folder, ranks)
        assert not any(statuses), job.log(statuses.index(max(statuses, key=_blame)))[-6000:]
        return job

    def close(self):
        if self._server is not None:
            os.killpg(self._server.pid, signal.SIGKILL)
            self._server.communicate()
            self._server = None


def _blame(status):
    return status not in (0, -signal.SIGTERM)
