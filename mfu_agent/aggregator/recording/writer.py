"""Writes records on a thread of its own, which nothing waits for without a limit."""

from __future__ import annotations

import contextlib
import logging
import re
import threading
import time
from dataclasses import dataclass

from mfu_agent.aggregator.settings import Settings
from mfu_agent.records.folder import VARIABLE, Folder
from mfu_agent.records.format import Record
from mfu_agent.records.merging import find_twin, merge

log = logging.getLogger("mfu_agent.records")

HUNG_SECONDS = 30.0
_RETRY_SECONDS = 60.0
_PRUNE_SECONDS = 3600.0
_MAX_NAME_CLASHES = 8
_MAX_PROBLEMS_LOGGED = 100


@dataclass(eq=False)
class Slot:
    """One run's place in the writer."""

    name: str | None = None  # Of its record, once that has been looked for.
    first_merge: Record | None = None  # For the run to be restored from. Its taker clears it.


class RecordWriter:
    def __init__(self, folder: Folder, settings: Settings) -> None:
        self.failures = 0
        self._folder, self._settings = folder, settings
        self._changed = threading.Condition()
        self._waiting: dict[Slot, Record] = {}  # Only a run's newest description waits.
        self._failed: dict[Slot, Record] = {}
        self._busy_since: float | None = None
        self._is_hung = False
        self._retried_at = time.monotonic()
        self._logged: set[str] = set()
        # These are daemons, so that a hung folder can't keep the process from exiting.
        threading.Thread(target=self._write_all, name="records", daemon=True).start()
        threading.Thread(target=self._prune, name="pruning", daemon=True).start()

    def put(self, slot: Slot, described: Record) -> None:
        with self._changed:
            self._failed.pop(slot, None)
            self._waiting[slot] = described
            for held in (self._waiting, self._failed):
                if len(held) > self._settings.max_runs:
                    del held[next(iter(held))]
            self._changed.notify_all()

    def watch(self) -> None:
        """Tries failed writes again, and notices a hung one. Call it every second or so."""
        now = time.monotonic()
        with self._changed:
            if now - self._retried_at > _RETRY_SECONDS:
                self._waiting, self._failed = {**self._failed, **self._waiting}, {}
                self._retried_at = now
                self._changed.notify_all()
            is_stuck = self._busy_since is not None and now - self._busy_since > HUNG_SECONDS
            if is_stuck:
                self._busy_since, self._is_hung = now, True
        if is_stuck:
            self._fail("it does not answer")

    def wait(self, seconds: float) -> None:
        """Waits for the writes so far, unless the folder is known to hang."""
        with self._changed:
            is_done = self._changed.wait_for(
                lambda: self._is_hung or not (self._waiting or self._busy_since), seconds
            )
        if not is_done:
            log.info("%s is slow, so the run's record may lack its ending.", self._folder.path)

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._busy_since, self._is_hung = None, False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                slot = next(iter(self._waiting))
                described, self._busy_since = self._waiting.pop(slot), time.monotonic()
            try:
                self._write(slot, described)
            except OSError as error:
                self._fail(error.strerror or str(error))
                with self._changed:
                    if slot not in self._waiting:
                        self._failed[slot] = described
            except Exception as error:
                self._fail(f"internal error: {error!r}")

    def _write(self, slot: Slot, described: Record) -> None:
        name = slot.name or self._find_name(described)
        path, old, skipped = self._folder.locate(name)
        for problem in skipped:
            self._log_once(logging.WARNING, f"{problem}. It is left as it is.")
        record = merge(old, {**described, "run": name})
        if slot.name is None:
            slot.name, slot.first_merge = name, record
        self._folder.write(path, record)

    def _find_name(self, described: Record) -> str:
        """Jobs that share a name can swap "NAME" and "NAME#2" when the aggregator restarts."""
        name: str = described["run"]
        entry, stem = described["attempt_log"][0], re.sub(r"#\d+$", "", name)
        clashes = (f"{stem}#{number}" for number in range(2, _MAX_NAME_CLASHES + 1))
        distances = {}  # Such jobs can share a key too, and then their starts tell them apart.
        for candidate in dict.fromkeys((name, stem, *clashes)) if entry["resumed"] else ():
            _, old, _ = self._folder.locate(candidate)
            if old and (twin := find_twin(entry, old["attempt_log"])):
                distance = abs(twin["began_at"] - entry["began_at"])
                distances[candidate] = (twin["process"] != entry["process"], distance)
        return min(distances, key=distances.__getitem__, default=name)

    def _prune(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # The next write says what is wrong.
                self._folder.prune(self._settings.record_days, self._settings.record_megabytes)
            time.sleep(_PRUNE_SECONDS)

    def _fail(self, cause: str) -> None:
        self.failures += 1
        # Nobody asked for the default folder, which a read-only container does not have.
        self._log_once(
            logging.INFO if self._folder.is_default else logging.WARNING,
            f"Runs can't be recorded in {self._folder.path} ({cause}). Set {VARIABLE} to another "
            "folder, or to off.",
        )

    def _log_once(self, level: int, line: str) -> None:
        if line not in self._logged and len(self._logged) < _MAX_PROBLEMS_LOGGED:
            self._logged.add(line)
            log.log(level, "%s", line)
