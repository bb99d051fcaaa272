"""Counts how often the host's InfiniBand ports go down during the run."""

from __future__ import annotations

from pathlib import Path

from mfu_agent.agent.hardware_log import HardwareLog
from mfu_agent.agent.host.job import clean
from mfu_agent.agent.host.usage import read_text


class PortWatch:
    def __init__(self, log: HardwareLog, sysfs: str = "/sys") -> None:
        self._log, self._devices = log, Path(sysfs, "class/infiniband")
        self._counts: dict[str, int] = {}

    def read(self, now: float) -> None:
        """A counter is a query to the adapter's firmware, so this may block."""
        for port in sorted(self._devices.glob("*/ports/*")):
            name = clean(f"{port.parent.parent.name}:{port.name}")
            # A port that was never up carries nothing of this run.
            if name not in self._counts and "ACTIVE" not in read_text(port / "state"):
                continue
            if (text := read_text(port / "counters/link_downed").strip()).isdigit():
                before, self._counts[name] = self._counts.get(name, int(text)), int(text)
                if int(text) > before:
                    self._log.add("ib_flap", int(text) - before, now, name)
