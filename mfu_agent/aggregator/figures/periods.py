"""Picks the period that an attempt's figures cover: the recent window, or the whole attempt."""

from __future__ import annotations

import math
from collections import deque
from operator import add
from typing import Generic, TypeVar

from mfu_agent.aggregator.figures.ratios import Timeline
from mfu_agent.aggregator.figures.sums import Sums, read_sums
from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.wire import pb

T = TypeVar("T")


class Window(Generic[T]):
    """Earlier values of something cumulative, to subtract from its value now."""

    def __init__(self, first: T) -> None:
        self._times, self._values = deque([-math.inf]), deque([first])

    def slide(self, now: float, value: T, start: float, keep_from: float) -> T:
        """Adds the value now, and returns the value at `start`.

        `start` stands still while no step arrives, and then jumps to `keep_from` or later.
        The values in between are forgotten, so that an idle run takes bounded memory.
        """
        times, values = self._times, self._values
        if now - times[-1] >= 0.5 and value != values[-1]:
            times.append(now)
            values.append(value)
        while len(times) > 1 and times[1] <= start:
            del times[0], values[0]
        while len(times) > 2 and times[2] <= keep_from:
            del times[1], values[1]
        return values[0]


class Periods:
    def __init__(self, window_seconds: float, lead: Rank, now: float) -> None:
        self.sums = Sums()  # All ranks together, since this aggregator has known them.
        self.recent = Sums()  # All ranks together, over the window.
        self._acknowledged = Sums()  # By earlier aggregators.
        self._window_seconds, self._window = window_seconds, Window(Sums())
        self._steps_arrived_at = now
        self.restart_timeline(lead.offset)

    def resume(self, rank: Rank) -> None:
        self._acknowledged = Sums._make(map(add, self._acknowledged, read_sums(rank.offset)))

    def add(self, added: Sums, now: float) -> None:
        self.sums = Sums._make(map(add, self.sums, added))
        if added.steps:
            self._steps_arrived_at = now

    def restart_timeline(self, lead_totals: pb.Totals) -> None:
        self._lead_at_step, self._lead_window = lead_totals, Window(lead_totals)

    def whole(self, lead: Rank) -> tuple[Sums, Timeline]:
        sums = Sums._make(map(add, self.sums, self._acknowledged))
        return sums, Timeline.between(pb.Totals(), lead.totals)

    def slide(self, lead: Rank, interval_seconds: float, now: float) -> tuple[Sums, Timeline]:
        """Moves the window on to `now`, and returns what it covers."""
        if lead.totals.steps != self._lead_at_step.steps:
            self._lead_at_step = lead.totals
        # The window always covers the last step, whose reports arrive over this many seconds.
        spread = 2 * interval_seconds + 1
        start = min(now - self._window_seconds, self._steps_arrived_at - spread)
        keep_from = now - max(self._window_seconds, spread)
        self.recent = self.sums.since(self._window.slide(now, self.sums, start, keep_from))
        then = self._lead_window.slide(now, self._lead_at_step, start, keep_from)
        timeline = Timeline.between(then, self._lead_at_step)
        pause_seconds = lead.totals.wall_seconds - self._lead_at_step.wall_seconds
        # A shorter pause may be the phases of a step in progress, whose own time is not in yet.
        if pause_seconds > 1.5 * timeline.wall_seconds / max(timeline.steps, 1):
            timeline = Timeline.between(then, lead.totals)
        return self.recent, timeline
