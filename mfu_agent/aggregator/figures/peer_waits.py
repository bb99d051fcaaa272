"""Finds the time that a rank's steps spent waiting for another rank's time outside steps.

Ranks meet in every step, so one rank's loader or checkpoint lengthens its peers' steps. A rank
has waited for as long as another rank's gap was longer than its own, but no longer than its step
exceeds the shortest one. Both must hold, so jitter in where steps end is not taken for waiting.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from mfu_agent.aggregator.figures.reported_steps import ReportedSteps, StepTime
from mfu_agent.aggregator.state.rank import Rank

_MAX_KEPT_STEPS = 8192


@dataclass(slots=True)
class Extremes:
    """Of one step, over the ranks that have reported it."""

    shortest_seconds: float = math.inf
    longest_gap_seconds: float = -math.inf
    longest_phase_seconds: dict[str, float] = field(default_factory=dict)

    def include(self, time: StepTime) -> None:
        if time.seconds < self.shortest_seconds:
            self.shortest_seconds = time.seconds
        if time.gap_seconds > self.longest_gap_seconds:
            self.longest_gap_seconds = time.gap_seconds
        for name, seconds in time.phase_seconds.items():
            if seconds > self.longest_phase_seconds.get(name, 0.0):
                self.longest_phase_seconds[name] = seconds


class PeerWaits:
    def __init__(self) -> None:
        self._steps: dict[int, Extremes] = {}
        self._means: dict[Rank, StepTime] = {}  # Of each rank's last report, while means are used.
        self._mean_extremes: Extremes | None = None
        self._unlisted_step = 0  # The newest of a report that did not list all its steps.
        self._last_outside: dict[Rank, float] = {}  # Each rank's gap and wait in its last step.

    def add(self, steps: ReportedSteps) -> None:
        if steps.has_unlisted and steps.rank.identity.world_size > 1:
            self._unlisted_step = max(self._unlisted_step, steps.last)
        if self.needs_means(steps):
            self._means[steps.rank], self._mean_extremes = steps.mean(), None
        for time in steps.times:
            if time.number is not None:
                if time.number not in self._steps:
                    self._steps[time.number] = Extremes()
                self._steps[time.number].include(time)

    def needs_means(self, steps: ReportedSteps) -> bool:
        """Whether some rank may not have listed these steps, so that only means can be compared."""
        return bool(steps.times) and steps.first <= self._unlisted_step

    def extremes(self, number: int | None) -> Extremes:
        """Of the step with that number, or of the ranks' means."""
        if number is not None:
            return self._steps.get(number) or Extremes()
        if self._mean_extremes is None:
            self._mean_extremes = Extremes()
            for mean in self._means.values():
                self._mean_extremes.include(mean)
        return self._mean_extremes

    def waits(self, steps: ReportedSteps) -> list[float]:
        """The wait inside each of `steps.times`. A rank's reports must be given in order."""
        waits, outside = [], self._last_outside.get(steps.rank, 0.0)
        for time in steps.times:
            extremes = self.extremes(time.number)
            owed = extremes.longest_gap_seconds - time.gap_seconds
            if time.number == 1:
                owed = math.inf  # The first step waits for the start-up of the slowest rank.
            elif time.number is not None:
                # A rank that pauses just before it reports a step holds up its peers' next step.
                earlier_gap = self.extremes(time.number - 1).longest_gap_seconds
                owed += max(earlier_gap - outside, 0.0)
            waits.append(max(min(owed, time.seconds - extremes.shortest_seconds), 0.0))
            outside = time.gap_seconds + waits[-1]
        self._last_outside[steps.rank] = outside
        return waits

    def forget_before(self, number: int) -> None:
        if number > self._unlisted_step + 1:
            self._means, self._mean_extremes = {}, None
        kept = [item for item in self._steps.items() if item[0] >= number - 1]
        self._steps = dict(kept[-_MAX_KEPT_STEPS:])
