"""Decides when an agent reports: at the aggregator's interval, or sooner when its GPU slows."""

from __future__ import annotations

import math
import random

from mfu_agent.wire import pb
from mfu_agent.wire.vocabulary import HARDWARE_REASONS

_ALARM_FALL = 0.07
_ALARM_SECONDS = 12.0
_ALARM_INTERVAL_SECONDS = 2.0
_ALARM_REST_SECONDS = 30.0


class ReportSchedule:
    """A large fleet reports every few seconds, and a throttled GPU must not wait for that."""

    def __init__(self, rng: random.Random | None = None) -> None:
        self._offset_ratio = (rng or random.Random()).random()
        self._sent = self._alarmed = -math.inf
        self._interval_seconds = 1.0
        self._next = -math.inf
        self._clock_hz, self._reasons, self._lost = 0.0, 0, False

    def is_due(self, now: float, interval_seconds: float, gpu: pb.GpuReading) -> bool:
        """Asked about once a second. True counts as a report sent."""
        if interval_seconds != self._interval_seconds:
            # Ranks that started together would otherwise report together.
            self._interval_seconds = interval_seconds
            self._next = min(self._next, now) + interval_seconds * self._offset_ratio
        fell = 0 < gpu.step_clock_hertz < self._clock_hz * (1 - _ALARM_FALL)
        worse = (
            fell or gpu.step_reasons & ~self._reasons & HARDWARE_REASONS or gpu.lost > self._lost
        )
        if worse and now - self._alarmed > _ALARM_REST_SECONDS:
            self._alarmed = now
        alarm = now - self._alarmed < _ALARM_SECONDS and now - self._sent >= _ALARM_INTERVAL_SECONDS
        if interval_seconds > 1 and now < self._next and not alarm:
            return False
        self._sent, self._next = now, now + interval_seconds - 0.5
        self._clock_hz, self._reasons, self._lost = gpu.step_clock_hertz, gpu.step_reasons, gpu.lost
        return True
