"""Decides when each run of a cluster is recorded."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from mfu_agent.aggregator.recording.journal import Journal
from mfu_agent.aggregator.recording.writer import RecordWriter, Slot
from mfu_agent.aggregator.state.cluster import Cluster
from mfu_agent.aggregator.state.run import Run
from mfu_agent.records.folder import Folder

_EVERY_SECONDS = 55.0  # With a review's delay, a record is at most a minute old.
_RECORDS_PER_SECOND = 20  # Thousands of live runs are each recorded less often.


class RecordKeeper:
    """All but `writer` belongs to the cluster's thread, and does no I/O."""

    def __init__(
        self, cluster: Cluster, folder: Folder, unix_clock: Callable[[], float] = time.time
    ) -> None:
        self.folder, self.writer = folder, RecordWriter(folder, cluster.settings)
        self._cluster, self._unix_clock = cluster, unix_clock
        self._journals: dict[Run, tuple[Journal, Slot]] = {}

    def follow(self, *, final: bool = False) -> Iterator[None]:
        """Yields after each run. Iterate over it after each review, and with `final` to stop."""
        cluster = self._cluster
        self.writer.watch()
        for run in cluster.runs.values():
            is_wanted = not (self.folder.is_default and run.current.lead.identity.simulated)
            if run not in self._journals and is_wanted:
                self._journals[run] = Journal(run, cluster.clock(), self._unix_clock()), Slot()
        every = 0.0 if final else max(_EVERY_SECONDS, len(self._journals) / _RECORDS_PER_SECOND)
        for run, (journal, slot) in list(self._journals.items()):
            now = cluster.clock()
            with cluster.guard.around("records", run.name):
                if record := slot.first_merge:
                    slot.first_merge = None
                    journal.restore(record, now, cluster.settings.retention_seconds)
                if journal.is_due(now, every):
                    self.writer.put(slot, journal.describe(now))
            if cluster.runs.get(run.name) is not run:
                self._journals.pop(run, None)
            yield
