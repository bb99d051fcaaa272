"""Follows how fast a run steps, to tell what is usual and what a fault costs."""

from __future__ import annotations

from collections import deque
from statistics import median
from typing import NamedTuple

from mfu_agent.aggregator.figures.sums import Sums
from mfu_agent.aggregator.state.rank import Rank

_KEPT_SPEEDS = 90
_COMPARED_SPEEDS = 30
_ONSET_SECONDS = 6.0  # A slow clock is noticed about this long after it began.


class Progress(NamedTuple):
    """The lead rank's steps between two reviews, and all ranks' FLOPs on the 16-bit basis."""

    steps: float = 0.0
    step_seconds: float = 0.0
    wall_seconds: float = 0.0
    used_flops: float = 0.0
    available_flops: float = 0.0


class StepSpeed:
    def __init__(self) -> None:
        self.progress = Progress()  # Since the review before.
        self._lead: Rank | None = None
        self._lead_sums, self._all_sums = Sums(), Sums()
        self._recent: deque[tuple[float, float]] = deque(maxlen=_KEPT_SPEEDS)  # time, speed
        self._step_seconds: deque[float] = deque(maxlen=_COMPARED_SPEEDS)

    def follow(self, lead: Rank, all_sums: Sums) -> None:
        if lead is not self._lead:
            self._lead, self._lead_sums, self._all_sums = lead, lead.sums, all_sums
        own = lead.sums.since(self._lead_sums)
        used, available = all_sums.since(self._all_sums).pair("bf16")
        self._lead_sums, self._all_sums = lead.sums, all_sums
        steps = own.steps if own.step_seconds else 0.0
        if steps:
            # Speed is in tokens a second, so that a growing batch does not look like a slowdown.
            speed = (own.timed_tokens or steps) / own.step_seconds
            self._recent.append((lead.heard_at - lead.activity.step_age_seconds, speed))
            self._step_seconds.append(own.step_seconds / steps)
        self.progress = Progress(steps, own.step_seconds, own.wall_seconds, used, available)

    def usual_step_seconds(self) -> float:
        if self._step_seconds:
            return median(self._step_seconds)
        return self._lead_sums.step_seconds / max(self._lead_sums.steps, 1)

    def before(self, noticed: float) -> float | None:
        """The speed before a fault that was noticed at this time began."""
        margin = max(_ONSET_SECONDS, 2 * self.usual_step_seconds())
        speeds = [speed for time, speed in self._recent if time < noticed - margin]
        return median(speeds[-_COMPARED_SPEEDS:]) if len(speeds) >= 2 else None

    def lost_since(self, noticed: float, speed_before: float | None) -> float | None:
        """The share of the earlier speed that has been lost since a fault was noticed."""
        speeds = [speed for time, speed in self._recent if time >= noticed - 2]
        if not speed_before or not speeds:
            return None
        return max(1 - median(speeds[-_COMPARED_SPEEDS:]) / speed_before, 0.0)
