"""Follows the trainer's memory, the limits that it can meet, and out-of-memory kills."""

from __future__ import annotations

import math
import os
import re
from collections import deque
from pathlib import Path
from typing import NamedTuple

from mfu_agent.agent.host.usage import read_family, read_text

_DYING_SECONDS = 30.0  # A large process takes a while to die of a kill, or to miss a worker.
_COUNTING_SECONDS = 10.0  # Kills are counted only to date them, until the trainer dies.
_NO_LIMIT_BYTES = 2**62  # cgroup v1 writes "no limit" as a huge number.
_KEPT_READINGS = 10
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Of each thousandth by which the host's memory grows, this rank must have taken its part.
_HOST_STEP_RATIO, _OWN_RATIO = 0.001, 0.05


class _Cgroup(NamedTuple):
    events: str = ""  # The file that counts kills.
    usage: str = ""  # That of the cgroup, of the trainer's and those above, with the lowest limit.
    limit_bytes: int = 0


class MemoryWatch:
    def __init__(self, pid: int, proc: str = "/proc", cgroups: str = "/sys/fs/cgroup") -> None:
        self._pid, self._proc = pid, proc
        self._cgroup = _find_cgroup(read_text(f"{proc}/{pid}/cgroup"), Path(cgroups))
        self.limit_bytes = self._cgroup.limit_bytes  # 0 if there is none.
        self._kills = self._count_kills()
        self._killed_at = self._counted_at = -math.inf
        self._resident_pages: deque[int] = deque([0], maxlen=_KEPT_READINGS)
        self._mapped_pages = 0
        self._host_bytes = self._family_bytes = self._blamed_host_bytes = 0

    def read(self, now: float) -> None:
        if now - self._counted_at > _COUNTING_SECONDS:
            self._follow_kills(now)
        pages = [int(word) for word in read_text(f"{self._proc}/{self._pid}/statm").split()[:2]]
        if len(pages) == 2 and pages[1]:
            self._mapped_pages = pages[0]
            self._resident_pages.append(pages[1])

    def read_pools(self) -> dict[str, tuple[float, float]]:
        """Each one's use and limit, or 0. The page cache, which the kernel frees, is no use."""
        limits = read_text(f"{self._proc}/{self._pid}/limits")
        usage = read_text(self._cgroup.usage)
        held = (_find(f"(?:total_)?{name}", usage) for name in ("(?:anon|rss)", "shmem"))
        return {
            "address_space": (self._mapped_pages * _PAGE_BYTES, _find("Max address space", limits)),
            "cgroup": (sum(held), self.limit_bytes),
            "host": self._read_host(),
        }

    def has_seen_kill(self, now: float) -> bool:
        self._follow_kills(now)
        return now - self._killed_at < _DYING_SECONDS

    def resident_bytes(self) -> int:
        """The most of the last readings, since a dying process frees its memory."""
        return max(self._resident_pages) * _PAGE_BYTES

    def _read_host(self) -> tuple[float, float]:
        """The use stands still while only other jobs add to it."""
        text = read_text(f"{self._proc}/meminfo")
        total = 1024 * _find("MemTotal:", text)
        used = total - 1024 * _find("MemAvailable:", text)
        if (growth := used - self._host_bytes) > _HOST_STEP_RATIO * total:
            children = read_family(self._pid, 0).descendants.values()
            pages = self._resident_pages[-1] + sum(child.resident_pages for child in children)
            own_growth = pages * _PAGE_BYTES - self._family_bytes
            if own_growth > _OWN_RATIO * growth or not self._host_bytes:
                self._blamed_host_bytes = used
            self._host_bytes, self._family_bytes = used, pages * _PAGE_BYTES
        return self._blamed_host_bytes, total

    def _follow_kills(self, now: float) -> None:
        self._counted_at = now
        if (kills := self._count_kills()) > self._kills:
            self._kills, self._killed_at = kills, now

    def _count_kills(self) -> int:
        return _find("oom_kill", read_text(self._cgroup.events))


def _find(name: str, text: str) -> int:
    """The number after the last line's name. cgroup v1 lists a subtree's totals after its own."""
    return int((re.findall(rf"^{name} +(\d+)", text, re.MULTILINE) or [0])[-1])


def _find_cgroup(memberships: str, root: Path) -> _Cgroup:
    """In cgroup v1 or v2. Slurm and Kubernetes may set the limit above the trainer's own."""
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
        if folders := [
            mount / one for one in (own, *own.parents) if read_text(mount / one / events)
        ]:
            texts = {folder: read_text(folder / limit).strip() for folder in folders}
            limits = {folder: int(text) for folder, text in texts.items() if text.isdigit()}
            tightest = min(limits, key=limits.__getitem__, default=None)
            if tightest is None or limits[tightest] >= _NO_LIMIT_BYTES:
                return _Cgroup(str(folders[0] / events))
            return _Cgroup(
                str(folders[0] / events), str(tightest / "memory.stat"), limits[tightest]
            )
    return _Cgroup()
