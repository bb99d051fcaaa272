"""pytest fixtures that run each job once, however many tests and xdist workers ask for it."""

import os
import pickle

import pytest
from filelock import FileLock

from tests.megatron.harness.machine import Machine


class Jobs:
    def __init__(self, folder):
        self._folder = folder
        self._machines = {}

    def machine(self, requirements):
        if requirements not in self._machines:
            self._machines[requirements] = Machine(requirements)
        return self._machines[requirements]

    def once(self, name, run):
        """`run(folder)`, from the first worker that asks for `name`."""
        folder = self._folder / name
        saved = folder / "outcome.pickle"
        with FileLock(self._folder / f"{name}.lock"):
            if not saved.exists():
                if folder.exists():
                    pytest.fail(f"the job {name} failed in an earlier test: see {folder}")
                folder.mkdir()
                try:
                    saved.write_bytes(pickle.dumps(run(folder)))
                except pytest.skip.Exception:
                    folder.rmdir()
                    raise
        return pickle.loads(saved.read_bytes())

    def close(self):
        for machine in self._machines.values():
            machine.close()


_JOBS = pytest.StashKey()


@pytest.fixture(scope="session")
def jobs(request, tmp_path_factory):
    """One for the session, though several conftest files import this fixture."""
    config = request.config
    if _JOBS not in config.stash:
        base = tmp_path_factory.getbasetemp()
        folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "jobs"
        folder.mkdir(exist_ok=True)
        config.stash[_JOBS] = Jobs(folder)
        config.add_cleanup(config.stash[_JOBS].close)
    return config.stash[_JOBS]
