"""Reads from /proc how much CPU and I/O a trainer and its child processes have used."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

_MAX_DESCENDANTS = 256
_STATE, _OWN_TICKS, _REAPED_TICKS, _RESIDENT_PAGES = 0, slice(11, 13), slice(13, 15), 21
_IO_COUNTERS = ("rchar:", "wchar:", "read_bytes:", "write_bytes:")


class Usage(NamedTuple):
    """Of a process or a thread. All is zero where /proc does not say."""

    state: str = ""  # As `ps` writes it.
    cpu_seconds: float = 0.0
    reaped_cpu_seconds: float = 0.0  # Of children that have ended, such as a compiler.
    io_bytes: int = 0
    resident_pages: int = 0


class FamilyUsage(NamedTuple):
    thread: Usage  # The one that reports steps.
    process: Usage
    descendants: dict[int, Usage]  # Without the agent and its own children.


def read_family(pid: int, thread_id: int) -> FamilyUsage:
    descendants: dict[int, Usage] = {}
    waiting = list_children(pid)
    while waiting and len(descendants) < _MAX_DESCENDANTS:
        if (child := waiting.pop(0)) != os.getpid():
            descendants[child] = _read_usage(f"/proc/{child}")
            waiting += list_children(child)
    thread = _read_usage(f"/proc/{pid}/task/{thread_id or pid}")
    return FamilyUsage(thread, _read_usage(f"/proc/{pid}"), descendants)


def list_children(pid: int) -> list[int]:
    try:
        lists = list(Path(f"/proc/{pid}/task").glob("*/children"))
    except OSError:
        return []
    return [int(child) for file in lists for child in read_text(file).split()]


def read_text(path: str | Path) -> str:
    """Empty if the file can't be read."""
    try:
        file = os.open(path, os.O_RDONLY)  # `open` would make three more system calls.
        try:
            return b"".join(iter(lambda: os.read(file, 4096), b"")).decode(errors="replace")
        finally:
            os.close(file)
    except OSError:
        return ""


def _read_usage(folder: str) -> Usage:
    fields = read_text(f"{folder}/stat").rpartition(")")[2].split()
    if len(fields) <= _RESIDENT_PAGES:
        return Usage()
    words, hertz = read_text(f"{folder}/io").split(), os.sysconf("SC_CLK_TCK")
    counters = dict(zip(words[::2], words[1::2], strict=False))
    return Usage(
        fields[_STATE],
        sum(map(int, fields[_OWN_TICKS])) / hertz,
        sum(map(int, fields[_REAPED_TICKS])) / hertz,
        sum(int(counters.get(name, 0)) for name in _IO_COUNTERS),
        int(fields[_RESIDENT_PAGES]),
    )
