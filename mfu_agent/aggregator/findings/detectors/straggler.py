"""Finds the ranks whose timed module runs slower than their peers', at any clock."""

from __future__ import annotations

from collections.abc import Container
from statistics import median_low

from mfu_agent.aggregator.findings.detectors.throttle import Slow
from mfu_agent.aggregator.findings.finding import Latch, Scene
from mfu_agent.aggregator.settings import Settings

_WARM_SAMPLES = 3
_CONFIRMING_SAMPLES = 2
_HYSTERESIS = 0.75


class StragglerDetector:
    def __init__(self, settings: Settings) -> None:
        self.latch: Latch[int, Slow] = Latch(0.0, settings.clear_seconds)
        self._gap = settings.straggler_gap
        self._suspects: dict[int, int] = {}  # The sample at which each first looked slow.

    def find(self, scene: Scene, throttled: Container[int]) -> dict[int, Slow]:
        seen, suspects = {}, {}
        for peers in scene.census.peers if scene.lead.activity.timer_samples else ():
            timed = [
                (rank, rank.activity.timer_seconds_per_work)
                for rank in peers
                if rank.activity.timer_samples >= _WARM_SAMPLES
            ]
            usual = median_low([time for _, time in timed]) if len(timed) > 1 else 0.0
            if not usual:
                continue
            usual_clock = median_low([rank.tensor_clock_hz for rank, _ in timed])
            for rank, time in timed:
                gap = self._gap * (_HYSTERESIS if rank.number in self.latch.held else 1.0)
                if time <= usual * (1 + gap) or rank.number in throttled:
                    continue
                # What a lower clock explains is no straggling: waiting peers clock higher.
                clock_share = rank.tensor_clock_hz / usual_clock if usual_clock else 1.0
                if time * min(clock_share or 1.0, 1.0) <= usual * (1 + gap / 2):
                    continue
                samples = rank.activity.timer_samples
                suspects[rank.number] = since = self._suspects.get(rank.number, samples)
                if samples - since >= _CONFIRMING_SAMPLES:
                    text = f"takes {time / usual:.2f} times as long as its peers for the same work"
                    seen[rank.number] = Slow(rank, "slow_compute", text)
        self._suspects = suspects
        return self.latch.update(seen, scene.now)
