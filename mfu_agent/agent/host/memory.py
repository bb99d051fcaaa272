"""Follows the trainer's memory, and its cgroup's count of out-of-memory kills."""

from __future__ import annotations

import math
import os
import re
from collections import deque
from pathlib import Path

from mfu_agent.agent.host.usage import read_text

_DYING_SECONDS = 30.0  # A large process takes a while to die of a kill, or to miss a worker.
_COUNTING_SECONDS = 10.0  # Kills are counted only to date them, until the trainer dies.
_NO_LIMIT_BYTES = 2**62  # cgroup v1 writes "no limit" as a huge number.
_KEPT_READINGS = 10


class MemoryWatch:
    def __init__(self, pid: int, proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> None:
        self._statm = f"{proc}/{pid}/statm"
        self._events, self._limit = _find_files(read_text(f"{proc}/{pid}/cgroup"), Path(cgroups))
        self._kills = self._count_kills()
        self._killed_at = self._counted_at = -math.inf
        self._resident_pages: deque[int] = deque([0], maxlen=_KEPT_READINGS)

    def read(self, now: float) -> None:
        if now - self._counted_at > _COUNTING_SECONDS:
            self._follow_kills(now)
        pages = read_text(self._statm).split()[1:2]
        if pages and pages != ["0"]:
            self._resident_pages.append(int(pages[0]))

    def has_seen_kill(self, now: float) -> bool:
        self._follow_kills(now)
        return now - self._killed_at < _DYING_SECONDS

    def resident_bytes(self) -> int:
        """The most of the last readings, since a dying process frees its memory."""
        return max(self._resident_pages) * os.sysconf("SC_PAGE_SIZE")

    def limit_bytes(self) -> int:
        """0 if the trainer's own cgroup sets none."""
        text = read_text(self._limit).strip()
        return int(text) if text.isdigit() and int(text) < _NO_LIMIT_BYTES else 0

    def _follow_kills(self, now: float) -> None:
        self._counted_at = now
        if (kills := self._count_kills()) > self._kills:
            self._kills, self._killed_at = kills, now

    def _count_kills(self) -> int:
        found = re.search(r"^oom_kill (\d+)", read_text(self._events), re.MULTILINE)
        return int(found[1]) if found else 0


def _find_files(memberships: str, root: Path) -> tuple[str, str]:
    """The files of the kills and of the limit, in cgroup v1 or v2. Empty if there are none."""
    for line in memberships.splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if "memory" in controllers.split(","):
            mount, events, limit = root / "memory", "memory.oom_control", "memory.limit_in_bytes"
        elif not controllers:
            mount, events, limit = root, "memory.events", "memory.max"
        else:
            continue
        # A container may have its own cgroup mounted as the root, and a leaf may lack the files.
        own = Path(path.strip("/"))
        for folder in (own, *own.parents):
            if read_text(mount / folder / events):
                return str(mount / folder / events), str(mount / folder / limit)
    return "", ""
