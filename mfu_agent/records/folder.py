"""A folder of records, one file for each run. Any call may block, as on a hung NFS mount."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from mfu_agent.records import format as record_format
from mfu_agent.records.format import Record, RecordError

VARIABLE = "MFU_AGENT_RECORDS"
_OFF = ("off", "0", "no", "false", "none")
_MAX_FILE_BYTES = 64 * 2**20
_HEAD_BYTES = 4096  # A file with a longer first line is read whole.
_SPARE_NAMES = 9  # A run whose file can't be read is recorded beside that file.
_OWN_FILE = re.compile(r"[\w-]*-[0-9a-f]{16}(\.\d)?\.json")
_UNFINISHED_FILE = re.compile(r"\.[0-9a-f]{32}\.part")
_DAY_SECONDS = 86_400


class Listing(NamedTuple):
    heads: list[Record]  # The newest first.
    skipped: list[str]  # A sentence for each file that can't be read.


def choose_folder(given: str, environ: Mapping[str, str]) -> Folder | None:
    """`given` is the value of --records. None if recording is off."""
    if given.strip().lower() in _OFF:
        return None
    if given.strip():
        return Folder(Path(os.path.expanduser(given)))
    state = environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):  # The XDG specification says to ignore a relative path.
        state = os.path.expanduser("~/.local/state")
    if not os.path.isabs(state):  # The user has no home folder.
        return None
    return Folder(Path(state, "mfu-agent", "records"), is_default=True)


def read_record(path: Path | str) -> Record:
    """Raises RecordError, or OSError."""
    return record_format.decode(_read(path, _MAX_FILE_BYTES)[0])


class Folder:
    """Several aggregators may share it with no lock, since a file is only ever replaced whole."""

    def __init__(self, path: Path, *, is_default: bool = False) -> None:
        self.path, self.is_default = path, is_default

    def locate(self, run: str) -> tuple[Path, Record | None, list[str]]:
        """The run's file, its record so far, and the files passed over. Raises OSError."""
        digest = hashlib.sha256(run.encode(errors="replace")).hexdigest()[:16]
        stem = f"{re.sub(r'[^A-Za-z0-9_]+', '-', run).strip('-')[:60] or 'run'}-{digest}"
        skipped: list[str] = []
        for number in range(1, _SPARE_NAMES + 1):
            path = self.path / (f"{stem}.json" if number == 1 else f"{stem}.{number}.json")
            try:
                return path, read_record(path), skipped
            except FileNotFoundError:
                # The file that was passed over may have been deleted since.
                if not os.path.exists(self.path / f"{stem}.{number + 1}.json"):
                    return path, None, skipped
            except RecordError as error:
                skipped.append(f"{path} {error}")
        raise OSError(skipped[-1])

    def find(self, run: str) -> tuple[Record | None, list[str]]:
        """The run's record, even in a file that was renamed, and the files that can't be read."""
        _, record, skipped = self.locate(run)
        if record is None:
            skipped = []
            for path, head in self._heads(skipped):
                if head["run"] == run:
                    try:
                        return read_record(path), skipped
                    except RecordError as error:
                        skipped.append(f"{path} {error}")
        return record, skipped

    def write(self, path: Path, record: Record) -> None:
        data = record_format.encode(record)
        self.path.mkdir(0o700 if self.is_default else 0o777, parents=True, exist_ok=True)
        unfinished = self.path / f".{uuid.uuid4().hex}.part"
        try:
            with unfinished.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                unfinished.unlink()
            raise

    def listing(self) -> Listing:
        """Raises OSError."""
        skipped: list[str] = []
        heads = [head for _, head in self._heads(skipped)]
        return Listing(sorted(heads, key=lambda head: -head["updated_at"]), skipped)

    def prune(self, days: float, megabytes: float) -> None:
        """Deletes the oldest records beyond the limits. A file that can't be read stays."""
        now, own = time.time(), []
        for entry in self._entries():
            with contextlib.suppress(OSError):
                if _OWN_FILE.fullmatch(entry.name):
                    own.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
                elif _UNFINISHED_FILE.fullmatch(entry.name) and (
                    now - entry.stat().st_mtime > _DAY_SECONDS
                ):
                    os.unlink(entry.path)
        room = megabytes * 2**20
        for index, (written_at, size, path) in enumerate(sorted(own, reverse=True)):
            room -= size
            if (room < 0 and index) or now - written_at > days * _DAY_SECONDS:
                with contextlib.suppress(OSError, RecordError):
                    _read_head(path)
                    os.unlink(path)

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self.path) as entries:
                return list(entries)
        except FileNotFoundError:
            return []

    def _heads(self, skipped: list[str]) -> Iterator[tuple[str, Record]]:
        for entry in self._entries():
            if entry.name.endswith(".json") and not entry.name.startswith("."):
                try:
                    yield entry.path, _read_head(entry.path)
                except FileNotFoundError:
                    continue  # Another aggregator has just pruned it.
                except RecordError as error:
                    skipped.append(f"{entry.path} {error}")
                except OSError as error:
                    skipped.append(f"{entry.path} can't be read: {error.strerror}")


def _read_head(path: str) -> Record:
    start, size = _read(path, _HEAD_BYTES)
    head = record_format.decode_head(start[: start.find(b"\n") + 1], size)
    return head or record_format.head_of(
        record_format.decode(start) if len(start) == size else read_record(path)
    )


def _read(path: Path | str, most_bytes: int) -> tuple[bytes, int]:
    """The file's start, and its size. Opening a named pipe must not wait for a writer."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
            raise RecordError(f"is not a record: it is no file of under {_MAX_FILE_BYTES >> 20} MB")
        data, wanted = b"", min(most_bytes, status.st_size)
        while len(data) < wanted and (more := os.read(descriptor, wanted - len(data))):
            data += more
        return data, status.st_size
    finally:
        os.close(descriptor)
