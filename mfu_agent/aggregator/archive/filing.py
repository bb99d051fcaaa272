"""Chooses the name and the file that a run is recorded under, and writes it there."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mfu_agent.aggregator.runs.namesakes import numbered
from mfu_agent.channel.process import is_running
from mfu_agent.records.adding import Entry, combine
from mfu_agent.records.folder import Folder, RunFiles, read_head, read_record
from mfu_agent.records.format import SILENT_SECONDS, Record, RecordError
from mfu_agent.records.merging import LISTED_ATTEMPTS, find_twin, merge
from mfu_agent.records.run_states import FINISHED

_WRITE_SECONDS = 0.2
_OVERLAP_SECONDS = 2.0  # A job that was alive this long after another began ran beside it.
# A run is looked for among this many numbered names below the first free one, and above it.
_NAMES_BELOW, _NAMES_ABOVE = 256, 8


@dataclass(eq=False)
class Slot:
    """One run's place in the folder. Its fields are replaced whole, for two threads to share."""

    reported_name: str  # What the run's agents call it.
    name: str | None = None  # Of its record, once that has been written.
    path: Path | None = None
    other_files: list[Record] = field(default_factory=list)  # As they were when last read.
    first_record: Record | None = None  # For the run to be restored from. Its taker clears it.
    settled_ids: frozenset[str] = frozenset()  # Those attempts need not be described again.
    unsettled: list[Entry] = field(default_factory=list)  # As they were last written.
    is_closed: bool = False  # The aggregator has forgotten the run.


class Filer:
    """A writer has a file of its own: a new one, or that of a writer that has stopped."""

    def __init__(self, folder: Folder, is_shared: bool, warn: Callable[[str], None]) -> None:
        self.origin = {"host": socket.gethostname(), "pid": os.getpid(), "uid": os.geteuid()}
        self._folder, self._is_shared, self._warn = folder, is_shared, warn
        self._slots: dict[str, Slot] = {}  # By their records' names.

    def write(self, slot: Slot, described: Record) -> None:
        """Raises OSError."""
        log = described["attempt_log"]
        new = {**described, "written_from": {**self.origin, "shared": self._is_shared}}
        new["attempt_log"] = [entry for entry in log if entry["id"] not in slot.settled_ids]
        is_first = slot.name is None
        record = self._write_own_file(slot, new) or self._write_any_file(slot, new)
        slot.settled_ids = frozenset(entry["id"] for entry in log if entry.get("settled"))
        unsettled_ids = {entry["id"] for entry in log} - slot.settled_ids
        slot.unsettled = [entry for entry in record["attempt_log"] if entry["id"] in unsettled_ids]
        if is_first:
            self._slots[record["run"]] = slot
            slot.name, slot.first_record = record["run"], combine([*slot.other_files, record])

    def _write_own_file(self, slot: Slot, new: Record) -> Record | None:
        """Hundreds of jobs may share a name, so their files are read again only for a reason.

        That is when this one has been taken, or old attempts that they may replace are summed.
        """
        if slot.path is None:
            return None
        try:
            old = read_record(slot.path)
        except (FileNotFoundError, RecordError):
            return None
        is_full = len(old["attempt_log"]) + len(new["attempt_log"]) > LISTED_ATTEMPTS
        if is_full or old.get("writer") != new["writer"]:
            return None
        record = merge(old, slot.other_files, {**new, "run": slot.name})
        return record if self._folder.replace(slot.path, old, record) else None

    def _write_any_file(self, slot: Slot, new: Record) -> Record:
        lost_files: set[Path] = set()  # Another writer was quicker to these.
        while True:
            name = slot.name or self._choose_name(slot, new)
            files = self._folder.files_of(name)
            for problem in files.skipped:
                self._warn(f"{problem}. It is left as it is.")
            path = self._choose_file(files, new, lost_files)
            others = [record for other, record in files.records.items() if other != path]
            record = merge(files.records.get(path), others, {**new, "run": name}, slot.unsettled)
            if self._folder.replace(path, files.records.get(path), record):
                slot.path, slot.other_files = path, others
                return record
            if path in lost_files:
                raise OSError(f"{path.name} can't be created")
            lost_files.add(path)
            time.sleep(_WRITE_SECONDS)  # What the other one writes may bear on the name.

    def _choose_file(self, files: RunFiles, new: Record, lost: set[Path]) -> Path:
        usable = {
            path: record
            for path, record in files.records.items()
            if path not in lost and (record.get("written_from") or {}).get("uid") == os.geteuid()
        }
        own = (path for path, record in usable.items() if record.get("writer") == new["writer"])
        left = (
            path
            for path, record in usable.items()
            if record["info"].get("owner") == new["info"]["owner"]
            and self._has_stopped(record, new["updated_at"])
        )
        return next(itertools.chain(own, left), files.free)

    def _has_stopped(self, record: Record, now: float) -> bool:
        """A wrong guess loses nothing: a writer that finds its file taken moves to another."""
        if record["ended_at"] or now - record["updated_at"] > SILENT_SECONDS:
            return True
        origin = record.get("written_from")
        if not origin or origin["host"] != self.origin["host"]:
            return False
        # In a container, a restarted aggregator gets the same process id.
        return bool(origin["pid"] == self.origin["pid"] or not is_running(origin["pid"]))

    def _choose_name(self, slot: Slot, new: Record) -> str:
        """The aggregator's name for a run stands unless the records know better."""
        self._slots = {name: other for name, other in self._slots.items() if not other.is_closed}
        base, taken = slot.reported_name, set(self._slots)
        free_number = self._find_free_number(base)
        numbers = range(max(free_number - _NAMES_BELOW, 1), free_number + _NAMES_ABOVE)
        names = dict.fromkeys((new["run"], *(numbered(base, n) for n in reversed(numbers))))
        alike = {
            name: combine(list(files.records.values()))
            for name in names
            if name not in taken and self._may_be_same_experiment(name, base, new["experiment"])
            if (files := self._folder.files_of(name)).records
        }
        if resumed := _find_resumed(new["attempt_log"][0], alike):
            return resumed
        for name, record in alike.items():
            if self._is_restart(record, new) if new["experiment"] else name == new["run"]:
                return name
        fresh = (numbered(base, number) for number in itertools.count(free_number))
        return next(
            name
            for name in itertools.chain([new["run"]], fresh)
            if name not in taken
            and (self._is_free(name) or (name == base and not new["experiment"]))
        )

    def _may_be_same_experiment(self, name: str, base: str, experiment: str) -> bool:
        with contextlib.suppress(OSError, RecordError):
            # Format version 1 does not say. A name that the user gave continues any record.
            recorded = read_head(self._folder.file_of(name)).get("experiment")
            return recorded in (None, experiment) or (name == base and not experiment)
        return False

    def _is_restart(self, record: Record, new: Record) -> bool:
        last_seen = record["ended_at"] or record["updated_at"]
        is_earlier = last_seen < new["attempt_log"][0]["began_at"] + _OVERLAP_SECONDS
        is_over = is_earlier and self._has_stopped(record, new["updated_at"])
        return bool(new["resumes_experiment"] or (is_over and record["state"] != FINISHED))

    def _is_free(self, name: str) -> bool:
        files = self._folder.files_of(name)
        return not files.records and files.free == self._folder.file_of(name)

    def _find_free_number(self, base: str) -> int:
        """By bisection, since a sweep may have recorded thousands of runs under one name."""

        def is_free(number: int) -> bool:
            return not os.path.lexists(self._folder.file_of(numbered(base, number)))

        limit = next(2**power for power in itertools.count() if is_free(2**power))
        return bisect_left(range(limit), True, lo=limit // 2 + 1, key=is_free)


def _find_resumed(entry: Entry, records: dict[str, Record]) -> str | None:
    """The record that an earlier aggregator kept of this very launch.

    Jobs that share a name can share a key too, and then their starts tell them apart.
    """
    distances = {}
    for name, record in records.items():
        twin = find_twin(entry, record["attempt_log"])
        if twin and (entry["resumed"] or twin["process"] == entry["process"]):
            distance = abs(twin["began_at"] - entry["began_at"])
            distances[name] = (twin["process"] != entry["process"], distance)
    return min(distances, key=distances.__getitem__, default=None)
