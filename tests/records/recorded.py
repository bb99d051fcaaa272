"""An aggregator on a fake clock that keeps real records."""

from click.testing import CliRunner

from mfu_agent.aggregator.archive.keeper import RecordKeeper
from mfu_agent.cli import main
from mfu_agent.records.folder import Folder
from tests.support.reports import Bench, job

EPOCH = 1_790_000_000.0  # The Unix time at which the fake clock reads 0.


class RecordedBench(Bench):
    def __init__(self, path, now=1000.0, epoch=EPOCH, ends_with_job=False, **settings):
        super().__init__(**settings)
        self.cluster.ends_with_job = ends_with_job
        self.now, self.folder, self._epoch = now, Folder(path), epoch
        self.keeper = RecordKeeper(self.cluster, self.folder, "", lambda: epoch + self.now)

    def review(self):
        super().review()
        list(self.keeper.follow())
        self.keeper.writer.wait(60)
        assert not self.cluster.guard.counts

    def finish(self, scripts, kind="EXITED", detail=""):
        self.send(*(script.end(kind, detail) for script in scripts))
        self.wait(2)
        return self

    def train_and_finish(self, run="run", steps=10, world=2, tokens=1000, **profile):
        scripts = job(world, run=run, **profile)
        self.send(*scripts)
        self.train(scripts, steps, tokens=tokens)
        return self.finish(scripts)

    def successor(self, seconds=0, scripts=(), **settings):
        """The next aggregator, after a SIGKILL. `scripts` are ranks that began at 1000 and live."""
        for script in scripts:
            script.identity.process_age_seconds = self.now + seconds + 1 - 1000
        return RecordedBench(self.folder.path, self.now + seconds, self._epoch, **settings)

    def record(self, name="run"):
        return self.folder.find(name)[0]


def run_command(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
