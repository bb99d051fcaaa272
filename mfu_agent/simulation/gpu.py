"""A simulated H100 that can overheat, for the demo."""

from __future__ import annotations

import random
import time

from mfu_agent.agent.gpu.backend import GpuActivity, GpuHealth, GpuHint, GpuInfo
from mfu_agent.simulation import workload

_HOT_HZ, _HOT_REASONS = 1110e6, 0x48


class SimulatedGpu:
    def __init__(self, rank: int) -> None:
        self.info = GpuInfo(workload.uuid(rank), workload.GPU_NAME)
        self.hot = False
        self._rng = random.Random(rank)
        self._healthy_hz = 1690e6 * self._rng.uniform(0.985, 1.015)
        self._began = self._activity_read_at = time.monotonic()
        self.busy_ratio = 1.0  # The share of the time for which it works, and does not wait.

    def open(self, hint: GpuHint) -> SimulatedGpu:
        return self

    @property
    def clock_hz(self) -> float:
        return _HOT_HZ if self.hot else self._healthy_hz

    def read_clock(self) -> tuple[float, int]:
        return self.clock_hz + self._rng.choice((-15e6, 0, 15e6)), _HOT_REASONS if self.hot else 0x4

    def read_signals(self) -> dict[str, float]:
        return {
            "power_watts": (470 if self.hot else 690) + self._rng.uniform(-8, 8),
            "power_limit_watts": 700,
            "default_power_limit_watts": 700,
            "temperature_celsius": (91 if self.hot else 66) + self._rng.randint(-1, 1),
            "energy_joules": 690 * (time.monotonic() - self._began),
        }

    def read_activity(self) -> GpuActivity | None:
        start, self._activity_read_at = self._activity_read_at, time.monotonic()
        signals = {name: value * self.busy_ratio for name, value in workload.ACTIVITY.items()}
        return GpuActivity(start, self._activity_read_at, signals)

    def read_health(self) -> GpuHealth:
        return GpuHealth()
