"""A run's headline figures over time, in bounded memory, for the status page."""

from __future__ import annotations

from mfu_agent.aggregator.accounting.figures.ratios import MFUS

SERIES = (*MFUS, "tokens_per_second")
MAX_POINTS = 360
_WIDEST_SECONDS = 240.0
_SPAN_SECONDS = MAX_POINTS * _WIDEST_SECONDS

Point = tuple[float, tuple[float | None, ...]]  # A time, and the values of SERIES.


class History:
    """A full history drops every other point. Once it spans a day, it drops the oldest."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._spacing_seconds = 0.9

    def restore(self, points: list[Point], now: float, longest_gap_seconds: float) -> None:
        """Puts recorded points in front, unless they are from long ago."""
        first = self.points[0][0] if self.points else now
        earlier = [point for point in points if first - _SPAN_SECONDS < point[0] < first - 0.5]
        if earlier and first - earlier[-1][0] <= longest_gap_seconds:
            while len(earlier) > MAX_POINTS - 1:
                earlier = earlier[::2]
            spacing = (earlier[-1][0] - earlier[0][0]) / MAX_POINTS
            self._spacing_seconds = max(self._spacing_seconds, spacing)
            self.points = (earlier + self.points)[-MAX_POINTS:]

    def forget_since(self, when: float) -> None:
        self.points = [point for point in self.points if point[0] < when]

    def add(self, now: float, values: tuple[float | None, ...], *, is_idle: bool = False) -> None:
        """While no step comes, each line that has been drawn is at 0."""
        if self.points and now - self.points[-1][0] < self._spacing_seconds:
            return
        if len(self.points) >= MAX_POINTS:
            if self._spacing_seconds * 2 <= _WIDEST_SECONDS:
                self.points, self._spacing_seconds = self.points[::2], self._spacing_seconds * 2
            else:
                del self.points[0]
        if is_idle and self.points:
            values = tuple(None if value is None else 0.0 for value in self.points[-1][1])
        self.points.append((now, values))
