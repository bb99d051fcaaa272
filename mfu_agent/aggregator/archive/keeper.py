"""Decides when each run of a cluster is recorded."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from mfu_agent.aggregator.archive.filing import Slot
from mfu_agent.aggregator.archive.journal import Journal
from mfu_agent.aggregator.archive.writer import RecordWriter
from mfu_agent.aggregator.runs.cluster import Cluster
from mfu_agent.aggregator.runs.run import Run
from mfu_agent.records.folder import Folder
from mfu_agent.records.pruning import Limits

_EVERY_SECONDS = 55.0  # With a review's delay, a record is at most a minute old.
_RECORDS_PER_SECOND = 20  # Thousands of live runs are each recorded less often.


class RecordKeeper:
    """All but `writer` belongs to the cluster's thread, and does no I/O."""

    def __init__(
        self,
        cluster: Cluster,
        folder: Folder,
        owner: str = "",
        unix_clock: Callable[[], float] = time.time,
    ) -> None:
        """`owner` is whoever gave the cluster's limits on records."""
        settings, is_shared = cluster.settings, not cluster.ends_with_job
        limits = Limits(settings.record_days, settings.record_megabytes, owner, is_shared)
        self.folder, self.writer = folder, RecordWriter(folder, limits, settings.max_runs)
        self._cluster, self._unix_clock = cluster, unix_clock
        self._journals: dict[Run, tuple[Journal, Slot]] = {}

    def follow(self, *, final: bool = False) -> Iterator[None]:
        """Yields after each run. Iterate over it after each review, and with `final` to stop."""
        cluster = self._cluster
        self.writer.watch()
        for run in cluster.runs.values():
            identity = run.current.lead.identity
            if run not in self._journals and not (self.folder.is_default and identity.simulated):
                journal = Journal(run, cluster.clock(), self._unix_clock())
                self._journals[run] = journal, Slot(identity.run)
        every = 0.0 if final else max(_EVERY_SECONDS, len(self._journals) / _RECORDS_PER_SECOND)
        for run, (journal, slot) in list(self._journals.items()):
            now, is_held = cluster.clock(), cluster.runs.get(run.name) is run
            with cluster.guard.around("records", run.name):
                if is_held and slot.name and slot.name != run.name:
                    cluster.rename(run, slot.name)
                if record := slot.first_record:
                    slot.first_record = None
                    journal.restore(record, now, cluster.settings.retention_seconds)
                if journal.is_due(now, every):
                    self.writer.put(slot, journal.describe(now, slot.settled_ids))
            if not is_held:
                slot.is_closed = True
                self._journals.pop(run, None)
            yield
