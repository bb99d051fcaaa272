"""Finds and reads the dumps of PyTorch's flight recorder, which are pickles or JSON."""

from __future__ import annotations

import io
import json
import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from mfu_agent.profiles.dumps.blame import find_blame
from mfu_agent.profiles.dumps.message import ADVICE, describe_faults
from mfu_agent.profiles.dumps.progress import Progress, summarise
from mfu_agent.wording.numbers import count, name_ranks

KEPT_DUMP_PREFIX = "earlier-"  # Of the copy that the agent makes before it asks for a new dump.
_RANK = re.compile(r"(\d+)\D*$")
_MARKS = (b"pg_config", b"pg_status", b"collective_seq_id")
_FIRST_BYTES = 2**15
_NO_HANG = (
    "No rank has an unfinished collective, so these dumps show no hang in one. The ranks may all "
    "have waited for something else, such as the storage."
)


class DumpError(ValueError):
    """The message names the file, and what is wrong with it."""


class _DataUnpickler(pickle.Unpickler):
    """A pickle can run only what it can name."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and a dump holds only data")


def read_dump(path: Path) -> Progress:
    """Raises DumpError."""
    try:
        data = path.read_bytes()
        is_pickle = data.startswith(pickle.PROTO)
        return summarise(_DataUnpickler(io.BytesIO(data)).load() if is_pickle else json.loads(data))
    except OSError as error:
        raise DumpError(f"{path} can't be read: {error.strerror}.") from None
    except (pickle.UnpicklingError, EOFError, json.JSONDecodeError) as error:
        raise DumpError(f"{path} is no whole dump of the flight recorder: {error}.") from None
    except Exception:  # A damaged pickle can raise anything.
        raise DumpError(
            f"{path} is no dump of the flight recorder of torch 2.6 or later."
        ) from None


def find_dumps(paths: Sequence[Path]) -> list[Path]:
    """Of a folder, only the files that look like dumps. Empty if there is none."""
    found = [
        file
        for path in paths
        for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
        if _looks_like_dump(file, is_named=file == path)
    ]
    return list({file.resolve(): file for file in found}.values())


def _looks_like_dump(path: Path, is_named: bool) -> bool:
    try:
        if not path.is_file() or (path.name.startswith(KEPT_DUMP_PREFIX) and not is_named):
            return False
        with open(path, "rb") as file:
            start = file.read(_FIRST_BYTES)
    except OSError:
        return False
    is_pickle = start.startswith(pickle.PROTO)
    is_data = is_pickle or b"{" in start[:8]
    is_trace = b"schemaVersion" in start or b"traceEvents" in start  # It has a `pg_config` too.
    text = start.replace(b"\0", b"")
    return is_data and not is_trace and ((is_pickle and is_named) or any(m in text for m in _MARKS))


def explain_dumps(files: Sequence[Path]) -> dict[str, Any]:
    """Raises DumpError. Among several, a damaged dump counts as none: its rank may have died."""
    by_rank: dict[int, Path] = {}
    dumps, notes = {}, []
    for file in files:
        try:
            progress = read_dump(file)
        except DumpError as error:
            notes.append(str(error))
            continue
        if (rank := _find_rank(file)) in by_rank:
            raise DumpError(
                f"{by_rank[rank]} and {file} are both of rank {rank}. Give the dumps of one hang."
            )
        by_rank[rank], dumps[rank] = file, progress
    if not dumps:
        raise DumpError(notes[0])
    groups = {group.key: group for own in dumps.values() for group in own.groups.values()}
    world = set(range(max(dumps))).union(dumps, *(group.members for group in groups.values()))
    blame = find_blame(dumps, world)
    sentences = [describe_faults(blame.faults) or _NO_HANG]
    if blame.waiting:
        sentences.append(f"That holds up {count(len(blame.waiting), 'other rank')}.")
    if unseen := blame.without_dump.difference(blame.ranks):
        sentences.append(f"There is no dump from {name_ranks(unseen)}, which may be at fault too.")
    advice = " ".join(dict.fromkeys(ADVICE[fault.kind] for fault in blame.faults))
    hang = {"ranks": blame.ranks, "message": " ".join(sentences), "advice": advice}
    return {"hang": hang, "dumps": len(dumps), "world_size": len(world), "notes": notes}


def _find_rank(file: Path) -> int:
    if found := _RANK.search(file.name) or _RANK.search(file.parent.name):
        return int(found[1])
    raise DumpError(f"The name of {file} does not end in its rank, as torch's names do.")
