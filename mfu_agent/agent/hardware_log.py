"""Keeps what the hardware has reported during the run, for every later report."""

from __future__ import annotations

import threading

from mfu_agent.limits import MAX_HARDWARE_EVENTS
from mfu_agent.wire import pb


class HardwareLog:
    """Any thread may use it. When it is full, a new event takes the place of the oldest."""

    def __init__(self) -> None:
        self._events: dict[tuple[str, str], tuple[int, float]] = {}  # The value, and its time.
        self._lock = threading.Lock()

    def add(self, kind: str, rise: int, now: float, subject: str = "") -> None:
        """Adds to a count."""
        self.put(kind, self._events.get((kind, subject), (0, now))[0] + rise, now, subject)

    def put(self, kind: str, value: int, now: float, subject: str = "") -> None:
        with self._lock:
            self._events[kind, subject] = (min(value, 2**63), now)
            if len(self._events) > MAX_HARDWARE_EVENTS:
                del self._events[min(self._events, key=lambda key: self._events[key][1])]

    def clear(self, *kinds: str) -> None:
        with self._lock:
            self._events = {key: each for key, each in self._events.items() if key[0] not in kinds}

    def describe(self, now: float) -> list[pb.HardwareEvent]:
        with self._lock:
            return [
                pb.HardwareEvent(kind=kind, value=value, subject=name, age_seconds=max(now - at, 0))
                for (kind, name), (value, at) in self._events.items()
            ]
