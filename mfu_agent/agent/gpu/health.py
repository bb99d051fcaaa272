"""Turns a GPU's error counters into events. What it counted before the run does not count."""

from __future__ import annotations

from collections import deque

from mfu_agent.agent.gpu.backend import GpuHealth
from mfu_agent.agent.hardware_log import HardwareLog

# A sound NVLink replays a packet now and then. Errors count once they are many, or keep coming.
_NVLINK_ERRORS, _NVLINK_RISES, _NVLINK_SECONDS = 100, 3, 600.0
_IDLE_RATIO, _FULL_RATIO, _MEMORY_IDLE_RATIO = 0.1, 0.9, 0.03
_KINDS = ("xid", "ecc", "row_remap", "recovery_action", "nvlink_errors")
_PCIE_KINDS = ("pcie_narrowed", "pcie_narrow")


def describe_gpu_state(health: GpuHealth) -> str:
    """A collective's kernel that waits for a peer keeps the GPU busy, and its memory idle."""
    if health.busy_ratio is None or health.memory_busy_ratio is None:
        return ""
    if health.busy_ratio < _IDLE_RATIO:
        return "idle"
    is_waiting = health.busy_ratio > _FULL_RATIO and health.memory_busy_ratio < _MEMORY_IDLE_RATIO
    return "waiting" if is_waiting else "working"


class HealthWatch:
    def __init__(self, log: HardwareLog) -> None:
        self._log = log
        self._uuid = ""
        self._counters: dict[str, int] = {}
        self._nvlink_rises: deque[tuple[float, int]] = deque(maxlen=_NVLINK_ERRORS)
        self._most_lanes = self._lanes = 0

    def take(self, uuid: str, health: GpuHealth, is_stepping: bool, now: float) -> None:
        if uuid != self._uuid:  # What was seen so far was another GPU's.
            self._uuid, self._counters, self._most_lanes, self._lanes = uuid, {}, 0, 0
            self._nvlink_rises.clear()
            self._log.clear(*_KINDS, *_PCIE_KINDS)
        for xid in health.xids:
            self._log.put("xid", xid, now, str(xid))
        for name, count in health.counters.items():
            before, self._counters[name] = self._counters.get(name, count), count
            if name == "recovery_action" and count not in (0, before):
                self._log.put(name, count, now)
            elif name != "recovery_action" and count > before:
                self._take_rise(name, count - before, now)
        if is_stepping and health.pcie_lanes:  # An idle GPU may narrow its link to save power.
            self._take_width(health.pcie_lanes, health.max_pcie_lanes, now)

    def _take_rise(self, name: str, rise: int, now: float) -> None:
        if name == "nvlink_retries":
            self._nvlink_rises.append((now, rise))
            recent = [count for at, count in self._nvlink_rises if now - at < _NVLINK_SECONDS]
            if sum(recent) >= _NVLINK_ERRORS or len(recent) >= _NVLINK_RISES:
                self._log.add("nvlink_errors", sum(recent), now)
                self._nvlink_rises.clear()
        else:
            self._log.add("nvlink_errors" if name == "nvlink_recoveries" else name, rise, now)

    def _take_width(self, lanes: int, possible_lanes: int, now: float) -> None:
        is_steady, self._lanes = lanes == self._lanes, lanes
        self._most_lanes = max(self._most_lanes, lanes)
        if is_steady:
            self._log.clear(*_PCIE_KINDS)
            if lanes < self._most_lanes:
                self._log.put("pcie_narrowed", lanes, now, str(self._most_lanes))
            elif lanes < possible_lanes:
                self._log.put("pcie_narrow", lanes, now, str(possible_lanes))
