"""Finds the one trace of each rank among files and folders, from the first events of each."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mfu_agent.profiles.reading import trace_file
from mfu_agent.profiles.reading.trace import GPU_CATEGORIES
from mfu_agent.profiles.reading.trace_file import NoTraceError, TraceError

_NSIGHT_SUFFIXES = (".nsys-rep", ".qdrep", ".qdstrm", ".ncu-rep", ".sqlite")
_NSIGHT_MARKS = (b"NVIDIA Tegra Profiler", b"SQLite format", b"NVR\x00")
_RANK = re.compile(r"(?:rank|worker)[-_]?(\d+)", re.IGNORECASE)
_FIRST_BYTES = 2**15
_TOGETHER_SECONDS = 300.0  # The ranks of a capture begin this close, with their clocks' errors.


class TraceFile(NamedTuple):
    path: Path
    rank: int | None  # None until all the files have been seen, if neither it nor its name tells.
    world_size: int | None
    gpu_name: str
    process: object
    began_at: float  # In seconds.


class Capture(NamedTuple):
    files: list[TraceFile]  # By rank.
    notes: list[str]


def find_capture(paths: Sequence[Path]) -> Capture:
    """Raises TraceError. Of several captures of one job, it is the latest."""
    files = list(
        {os.path.realpath(one.path): one for path in paths for one in _find(path)}.values()
    )
    for other in files:
        for what, name in (("GPUs", "gpu_name"), ("numbers of ranks", "world_size")):
            values = getattr(files[0], name), getattr(other, name)
            if all(values) and values[0] != values[1]:
                raise _two_jobs(files[0], other, f"other {what}, {values[0]} and {values[1]}")
    notes = []
    processes = list(dict.fromkeys(one.process for one in files))
    if any(one.rank is None for one in files):
        files = [one._replace(rank=processes.index(one.process)) for one in files]
        if len(processes) > 1:
            notes.append("The files name no ranks, so they are numbered in order.")
    by_rank = defaultdict(list)
    for one in sorted(files, key=lambda one: (one.rank, one.began_at)):
        by_rank[one.rank].append(one)
    for *earlier, latest in by_rank.values():
        for one in earlier:
            if not _is_same_process(one, latest):
                raise _two_jobs(one, latest, f"the same rank, {one.rank}")
    chosen = [own[-1] for own in by_rank.values()]
    first, *_, last = sorted(chosen * 2, key=lambda one: one.began_at)
    if (apart := last.began_at - first.began_at) > _TOGETHER_SECONDS:
        raise _two_jobs(first, last, f"beginnings {apart:,.0f} s apart")
    if (count := max(len({one.began_at for one in own}) for own in by_rank.values())) > 1:
        notes.append(f"Of {count} captures this is the latest, with {chosen[0].path}.")
    return Capture(chosen, notes)


def _is_same_process(one: TraceFile, other: TraceFile) -> bool:
    """Containers give many jobs one process id, but a job's captures differ only in numbers."""
    names = {re.sub(r"\d+|\.gz$", "", str(each.path)) for each in (one, other)}
    return one.process == other.process and (len(names) == 1 or one.began_at == other.began_at)


def _two_jobs(one: TraceFile, other: TraceFile, difference: str) -> TraceError:
    return TraceError(
        f"{one.path} and {other.path} are from two different jobs: they have {difference}. Give "
        "the files of one job. To compare two, give the other with --against."
    )


def _find(path: Path) -> Iterator[TraceFile]:
    if not path.is_dir():
        yield _peek(path)
        return
    found, inside = False, sorted(path.rglob("*"))
    for file in inside:
        if file.name.endswith((".json", ".json.gz")) and file.is_file():
            try:
                yield _peek(file)
                found = True
            except NoTraceError:
                pass
    if not found:
        reports = [file for file in inside if file.name.endswith(_NSIGHT_SUFFIXES)]
        message = f"{path} holds no trace of torch.profiler, which ends in .json or .json.gz."
        raise _nsight(reports[0]) if reports else NoTraceError(message)


def _peek(path: Path) -> TraceFile:
    _check_ends(path)
    piece = next(trace_file.read_pieces(path, _FIRST_BYTES))
    events = [event for event in piece.events if event.ph == "X" and event.cat != "Trace"]
    on_host = (event.pid for event in events if event.cat.lower() not in GPU_CATEGORIES)
    distribution = piece.distribution or trace_file.Distribution()
    named = _RANK.findall(path.name) or _RANK.findall(path.parent.name)
    return TraceFile(
        path,
        int(named[-1]) if named and distribution.rank is None else distribution.rank,
        distribution.world_size,
        piece.gpus[0].name if piece.gpus else "",
        next(on_host, None),
        piece.base_nanoseconds / 1e9 + min((event.ts for event in events), default=0.0) / 1e6,
    )


def _check_ends(path: Path) -> None:
    """What the first and last bytes tell, before a long read would."""
    try:
        if not path.is_file():
            path.stat()
            raise TraceError(f"{path} is no regular file: save the trace to one.")
        with open(path, "rb") as file:
            start, size = file.read(4096), file.seek(0, os.SEEK_END)
            file.seek(max(size - 256, 0))
            end = file.read()
    except OSError as error:
        raise TraceError(f"{path} can't be read: {error.strerror}.") from None
    if path.name.endswith(_NSIGHT_SUFFIXES) or start.startswith(_NSIGHT_MARKS):
        raise _nsight(path)
    if not size:
        raise TraceError(f"{path} is empty. The job may have ended before it wrote the trace.")
    if b'"schemaVersion"' in start or b'"traceEvents"' in start:
        if size > trace_file.MAX_GIGABYTES * 10**9:
            raise trace_file.too_large(path)
        if not end.rstrip().endswith(b"}"):
            raise trace_file.cut_off(path)


def _nsight(path: Path) -> TraceError:
    return TraceError(
        f"{path} is a report of NVIDIA Nsight, which can't be read here: record the job with "
        "torch.profiler."
    )
