"""Follows how fast a run steps, to tell what is usual and what a fault costs."""

from __future__ import annotations

from collections import deque
from statistics import median
from typing import NamedTuple

from mfu_agent.aggregator.figures.sums import Sums
from mfu_agent.aggregator.findings.finding import Scene
from mfu_agent.aggregator.state.rank import Rank

_KEPT = 90
_COMPARED = 30
_ONSET_SECONDS = 6.0  # A slow clock is noticed about this long after it began.


class Stretch(NamedTuple):
    """The lead rank's steps between two reviews, and all ranks' FLOPs on the 16-bit basis."""

    steps: float = 0.0
    step_seconds: float = 0.0
    wall_seconds: float = 0.0
    tokens: float = 0.0
    used_flops: float = 0.0
    available_flops: float = 0.0


class Pace:
    def __init__(self) -> None:
        self._lead: Rank | None = None
        self._own, self._all = Sums(), Sums()
        self._recent: deque[tuple[float, float]] = deque(maxlen=_KEPT)  # time, speed
        self._step_seconds: deque[float] = deque(maxlen=_COMPARED)

    def follow(self, scene: Scene) -> Stretch:
        """Returns what happened since the last call."""
        if scene.lead is not self._lead:
            self._lead, self._own, self._all = scene.lead, scene.lead.sums, scene.sums
        own, together = scene.lead.sums.since(self._own), scene.sums.since(self._all)
        self._own, self._all = scene.lead.sums, scene.sums
        steps = own.steps if own.step_seconds else 0.0
        if steps:
            # Tokens a second, so that a batch-size schedule costs nothing.
            speed = (own.timed_tokens or steps) / own.step_seconds
            ended = scene.lead.heard_at - scene.lead.activity.step_age_seconds
            self._recent.append((ended, speed))
            self._step_seconds.append(own.step_seconds / steps)
        return Stretch(
            steps, own.step_seconds, own.wall_seconds, own.timed_tokens, *together.pair("bf16")
        )

    def usual_step_seconds(self) -> float:
        if self._step_seconds:
            return median(self._step_seconds)
        return self._own.step_seconds / max(self._own.steps, 1)

    def speed_before(self, noticed: float) -> float | None:
        margin = max(_ONSET_SECONDS, 2 * self.usual_step_seconds())
        speeds = [speed for time, speed in self._recent if time < noticed - margin]
        return median(speeds[-_COMPARED:]) if len(speeds) >= 2 else None

    def cost(self, speed_before: float | None, noticed: float) -> float | None:
        """The share of the earlier speed that has been lost since a fault was noticed."""
        speeds = [speed for time, speed in self._recent if time >= noticed - 2]
        if not speed_before or not speeds:
            return None
        return max(1 - median(speeds[-_COMPARED:]) / speed_before, 0.0)
