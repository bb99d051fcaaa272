"""Tells memory that climbs steadily toward its limit from a cache that fills and levels off."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import pairwise

from mfu_agent.wire import pb

_RESOLUTION = 0.001  # Of the limit.
_LEAST_RATIO, _LEAST_SECONDS = 0.02, 10.0  # A smaller or shorter climb may be noise.
_HORIZON_SECONDS = 24 * 3600.0
# Each quarter of a steady climb takes a quarter of its time. One that levels off ends slowly.
_LONGEST_QUARTER, _MOST_SLOWING = 0.5, 1.5


class Climb:
    """Follows one pool's highest use, since a peak is what meets the limit."""

    def __init__(self, pool: str) -> None:
        self._pool = pool
        self._peaks: list[float] = []
        self._times: list[float] = []  # When each peak was first reached.

    def add(self, used_bytes: float, limit_bytes: float, now: float) -> pb.MemoryGrowth | None:
        """A cache looks like a leak while it fills, so a climb counts once it has taken half of
        the room that there was. That leaves as much time to act as the climb has lasted.
        """
        peaks, times = self._peaks, self._times
        if not peaks or used_bytes > peaks[-1] + _RESOLUTION * limit_bytes:
            peaks.append(used_bytes)
            times.append(now)
        room = max(limit_bytes - peaks[-1], 0.0)
        lately = peaks[-1] - peaks[max(bisect_right(times, now - _LEAST_SECONDS) - 1, 0)]
        growth = max(room, _LEAST_RATIO * limit_bytes, lately)
        while peaks[-1] - growth >= peaks[0]:
            if seconds := self._time_if_steady(growth, now):
                if room / growth * seconds > _HORIZON_SECONDS:
                    return None
                return pb.MemoryGrowth(
                    pool=self._pool,
                    used_bytes=peaks[-1],
                    limit_bytes=limit_bytes,
                    grown_bytes=growth,
                    seconds=seconds,
                )
            growth *= 1.5  # A climb in large steps is steady only over many of them.
        return None

    def _time_if_steady(self, growth: float, now: float) -> float:
        """How long the last `growth` took. 0 if it came in jumps, or is slowing down."""
        reached = [self._reached_at(self._peaks[-1] - growth * part / 4) for part in (4, 3, 2, 1)]
        quarters = [end - start for start, end in pairwise([*reached, now])]
        seconds = sum(quarters)
        has_jumped = seconds < _LEAST_SECONDS or max(quarters) > _LONGEST_QUARTER * seconds
        is_slowing = quarters[-1] > _MOST_SLOWING * (quarters[0] + quarters[1]) / 2
        return 0.0 if has_jumped or is_slowing else seconds

    def _reached_at(self, level: float) -> float:
        """A pool that grows in small steps is taken to have grown evenly between them."""
        peaks, times = self._peaks, self._times
        after = max(bisect_left(peaks, level), 1)
        share = (level - peaks[after - 1]) / (peaks[after] - peaks[after - 1])
        return times[after] - (1 - share) * min(times[after] - times[after - 1], _LEAST_SECONDS / 4)
