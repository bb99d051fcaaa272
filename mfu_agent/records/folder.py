"""A folder of records. Any call may block, as on a hung NFS mount.

A run has one file for each aggregator that records it at the same time, and readers add them up.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mfu_agent.records import format as record_format
from mfu_agent.records.adding import combine
from mfu_agent.records.format import Record, RecordError
from mfu_agent.settings.parsers import OFF

OWN_FILE = re.compile(r"([\w-]*-[0-9a-f]{16})(\.\d+)?\.json")
DRAFT_FILE = re.compile(rf"\.({OWN_FILE.pattern}|[0-9a-f]{{32}})\.part")
_MAX_FILE_BYTES = 64 * 2**20
_GAP = 4  # A run's files are numbered. The search for them ends at this many free numbers in a row.


class Listing(NamedTuple):
    heads: list[Record]  # One for each run, the newest first.
    skipped: list[str]  # A sentence for each file that can't be read.


class RunFiles(NamedTuple):
    records: dict[Path, Record]
    free: Path  # Where the run's next file would go.
    skipped: list[str]


def choose_folder(given: str, environ: Mapping[str, str]) -> Folder | None:
    """`given` is the value of --records. None if recording is off."""
    if given.strip().lower() in (*OFF, "none"):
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
    """One file. Raises RecordError, or OSError."""
    with _open(path) as file:
        return record_format.decode(file.read())


def read_head(path: Path | str) -> Record:
    """What a list of runs needs of one file. Raises RecordError, or OSError."""
    with _open(path) as file:
        first_line = file.readline()
        head = record_format.decode_head(first_line, os.fstat(file.fileno()).st_size)
        return head or record_format.head_of(record_format.decode(first_line + file.read()))


class Folder:
    def __init__(self, path: Path, *, is_default: bool = False) -> None:
        self.path, self.is_default = path, is_default

    def file_of(self, run: str, number: int = 1) -> Path:
        return self.path / (f"{_stem(run)}.json" if number == 1 else f"{_stem(run)}.{number}.json")

    def files_of(self, run: str) -> RunFiles:
        """For a writer, which can't afford to list a large folder. Raises OSError."""
        records, free, skipped, gap = {}, [], [], 0
        paths = (self.file_of(run, number) for number in itertools.count(1))
        while gap < _GAP:
            path, gap = next(paths), gap + 1
            try:
                records[path] = read_record(path)
            except FileNotFoundError:
                if not os.path.lexists(_draft_of(path)):
                    free.append(path)
                    continue
            except (RecordError, PermissionError) as error:
                os.lstat(path)  # This raises if it is the folder that can't be read.
                skipped.append(_word_problem(path, error))
            gap = 0
        return RunFiles(records, free[0], skipped)

    def find(self, run: str) -> tuple[Record | None, list[str]]:
        """The run's whole record, even from renamed files, and the files that can't be read."""
        entries, stem, skipped = self.entries(), _stem(run), list[str]()
        # A file that has the name of another run's is read only as a last resort.
        likely = [e for e in entries if e.name.startswith(stem) or not OWN_FILE.fullmatch(e.name)]
        files = _heads_by_run(likely, skipped).get(run) or _heads_by_run(entries, []).get(run)
        return _read_whole(files or (), skipped), skipped

    def listing(self, with_findings: int = 0) -> Listing:
        """Raises OSError. For the newest `with_findings`, an older format is read whole."""
        heads, skipped = list[Record](), list[str]()
        runs = sorted(
            _heads_by_run(self.entries(), skipped).values(),
            key=lambda files: -max(head["updated_at"] for head in files.values()),
        )
        for place, files in enumerate(runs):
            first, *others = files.values()
            if not others and (place >= with_findings or "standing" in first):
                heads.append(first)
            elif record := _read_whole(files, skipped):
                heads.append(record_format.head_of(record))
        return Listing(heads, skipped)

    def replace(self, path: Path, old: Record | None, new: Record | None) -> bool:
        """Puts `new` in the place of `old`, where None is no file. Raises OSError.

        False if the file is no longer `old`, or another writer is at it. The draft is the lock:
        only one writer can create it, and renaming it both commits and unlocks. Nobody waits.
        """
        self.path.mkdir(0o700 if self.is_default else 0o777, parents=True, exist_ok=True)
        draft = _draft_of(path)
        try:
            file = draft.open("xb")
        except FileExistsError:
            return False
        with contextlib.ExitStack() as unlock:
            unlock.callback(draft.unlink, missing_ok=True)
            with file:
                if not _is_still(path, old):
                    return False
                if new is None:
                    path.unlink()
                    return True
                file.write(record_format.encode(new))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            unlock.pop_all()
        return True

    def entries(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self.path) as entries:
                return list(entries)
        except FileNotFoundError:
            return []


def _stem(run: str) -> str:
    digest = hashlib.sha256(run.encode(errors="replace")).hexdigest()[:16]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', run).strip('-')[:60] or 'run'}-{digest}"


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.part")


def _is_still(path: Path, old: Record | None) -> bool:
    try:
        head = read_head(path)
    except FileNotFoundError:
        return old is None
    except RecordError:
        return False
    return old is not None and all(head.get(n) == old.get(n) for n in ("revision", "updated_at"))


def _heads_by_run(
    entries: Iterable[os.DirEntry[str]], skipped: list[str]
) -> dict[str, dict[str, Record]]:
    paths = (e.path for e in entries if e.name.endswith(".json") and not e.name.startswith("."))
    runs: dict[str, dict[str, Record]] = defaultdict(dict)
    for path, head in _read_each(paths, read_head, skipped):
        runs[head["run"]][path] = head
    return runs


def _read_whole(paths: Iterable[str], skipped: list[str]) -> Record | None:
    records = [record for _, record in _read_each(sorted(paths), read_record, skipped)]
    return combine(records) if records else None


def _read_each(
    paths: Iterable[str], read: Callable[[str], Record], skipped: list[str]
) -> Iterator[tuple[str, Record]]:
    for path in paths:
        try:
            yield path, read(path)
        except FileNotFoundError:
            continue  # It has just been pruned.
        except (RecordError, OSError) as error:
            skipped.append(_word_problem(path, error))


def _word_problem(path: Path | str, error: RecordError | OSError) -> str:
    cause = f"can't be read: {error.strerror}" if isinstance(error, OSError) else error
    return f"{path} {cause}"


def _open(path: Path | str) -> BinaryIO:
    """Opening a named pipe must not wait for a writer."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
        os.close(descriptor)
        raise RecordError(f"is not a record: it is no file of under {_MAX_FILE_BYTES >> 20} MB")
    return open(descriptor, "rb", buffering=4096)
